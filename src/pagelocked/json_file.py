"""Reading a JSON file that someone else saved, within limits."""

import json
import reprlib
from collections import Counter
from pathlib import Path
from typing import Any, cast

from pagelocked import units
from pagelocked.errors import PagelockedError

# A full record is about 1 MiB and 9 levels deep; reindented and in UTF-16, about 7 MiB.
MOST_BYTES, MOST_LEVELS = 32 * units.MiB, 32


def parse(path: Path) -> object:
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
