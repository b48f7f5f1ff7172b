"""Reading and writing record files."""

import contextlib
import json
import os
import re
import reprlib
import shutil
from pathlib import Path
from typing import Any

import msgspec

from pagelocked import json_file
from pagelocked.errors import PagelockedError
from pagelocked.project import page_of
from pagelocked.record import FORMAT, Measurement, Record, Verification


def load(path: Path) -> Record:
    raw = json_file.parse(path)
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
