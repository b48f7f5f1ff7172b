"""Reading and writing record files."""

import contextlib
import json
import os
import re
import reprlib
import shutil
from collections import Counter
from pathlib import Path
from typing import Any, cast

import msgspec

from pagelocked import units
from pagelocked.errors import PagelockedError
from pagelocked.project import page_of
from pagelocked.record import FORMAT, Measurement, Record, Verification

# A full record is about 1 MiB and 9 levels deep; reindented and in UTF-16, about 7 MiB.
MOST_BYTES, MOST_LEVELS = 32 * units.MiB, 32


def load(path: Path) -> Record:
    raw = _parse(path)
    if not isinstance(raw, dict) or "format" not in raw:
        raise PagelockedError(f"{path} is not a record: it has no `format` field.")
    if type(raw["format"]) is not int or raw["format"] < 1:
        found = reprlib.repr(raw["format"])
        raise PagelockedError(f"{path} is not a record: its `format` is {found}.")
    if raw["format"] > FORMAT:
        raise PagelockedError(
            f"{path} has `format` {reprlib.repr(raw['format'])}, and this version reads format "
            f"{FORMAT}: upgrade pagelocked."
        )
    # msgspec's own errors leave out a dictionary's keys.
    for part, shape in dict(
        examples=Measurement, tests=Verification, snippets=Verification
    ).items():
        for name, entry in raw[part].items() if isinstance(raw.get(part), dict) else ():
            page = f", result for {page_of(name[:80])}" if part == "examples" else ""
            _convert(entry, shape, f"{path}{page}", f"$.{part}[{name[:80]!r}]")
    record: Record = _convert(raw, Record, str(path), "$")
    return record


def _parse(path: Path) -> object:
    too_deep = PagelockedError(f"{path} is not a record: it nests over {MOST_LEVELS} levels deep.")
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise PagelockedError(f"{path} is not a record: it is over {units.size(MOST_BYTES)}.")
        # The standard parser knows UTF-16, and lets NaN through for validation to say where it is.
        raw: object = json.loads(content, object_pairs_hook=_without_repeats)
    except OSError as error:
        raise PagelockedError(f"{path} cannot be read: {error.strerror}.") from error
    except RecursionError as error:
        raise too_deep from error
    except UnicodeDecodeError as error:
        cause = f"it is not {error.encoding.upper()} text, or is cut short, at byte {error.start}"
        raise PagelockedError(f"{path} is not a record: {cause}.") from error
    except ValueError as error:
        raise PagelockedError(f"{path} is not a record: its JSON is broken ({error}).") from error
    if _levels(raw) > MOST_LEVELS:
        raise too_deep
    try:
        json.dumps(raw, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:  # half of a surrogate pair, which could not be saved again
        near = error.object[max(0, error.start - 30) : error.end]
        raise PagelockedError(f"{path}: a text is not valid Unicode, at {near!a}.") from error
    return raw


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """A bad merge repeats a key, and the parser would keep only the last."""
    if len(fields := dict(pairs)) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the field {reprlib.repr(name)} appears twice")
    return fields


def _levels(raw: object) -> int:
    depth, level = 0, [raw]
    while level := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [
            child
            for each in cast(list[Any], level)
            for child in (each.values() if isinstance(each, dict) else each)
        ]
    return depth


def _convert(raw: object, shape: type, where: str, root: str) -> Any:
    try:
        return msgspec.convert(raw, shape)
    except msgspec.ValidationError as error:
        cause, _, field = str(error).rpartition(" - at ")
        cause, field = (cause, field.replace("$", root, 1)) if cause else (field, f"`{root}`")
        if re.match(r"Expected `float` [<>]", cause):
            kind = (
                "a time is non-finite, not positive or"
                if "seconds" in field
                else "a number is non-finite or"
            )
            cause = f"{kind} out of range: {cause}"
        raise PagelockedError(f"{where}: {cause[:200]}, at {field}") from error


def schema() -> str:
    """The format as a JSON Schema, which `docs/record.schema.json` holds."""
    document = msgspec.json.schema(Record)
    document["$defs"]["Record"]["properties"]["format"] = {"const": FORMAT}
    header = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(header | document, indent=1) + "\n"


def encode(record: Record) -> bytes:
    text = msgspec.json.format(
        msgspec.json.encode(record, order="deterministic"), indent=1
    ).decode()
    # A timing on one line keeps a record small and its diffs readable.
    timing = re.compile(r'\{\n +"series": .*?\n +\]\n +\}', re.DOTALL)
    return (timing.sub(lambda match: re.sub(r"\n +", " ", match[0]), text) + "\n").encode()


def save(record: Record, path: Path) -> None:
    """Whatever happens, the file holds either the old record or the new one, whole."""
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(encode(record))
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise PagelockedError(f"{path} cannot be written: {error.strerror}.") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
