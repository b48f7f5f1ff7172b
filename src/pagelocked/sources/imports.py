"""Which of the book's own files a piece of Python imports."""

import ast
import functools
from collections.abc import Sequence
from pathlib import Path

from pagelocked.errors import PagelockedError


def files_imported_by(path: Path, folders: Sequence[Path]) -> list[Path]:
    return imported_files(path.read_bytes(), path.name, folders)


def imported_files(source: str | bytes, title: str, folders: Sequence[Path]) -> list[Path]:
    """Directly or through one another, sorted by name."""
    found: dict[str, Path] = {}
    waiting = set(imported_names(source, title))
    while waiting:
        name = waiting.pop()
        for path in (folder / f"{name}.py" for folder in folders):
            if name not in found and path.is_file():
                found[name] = path
                waiting |= imported_names(path.read_bytes(), path.name)
    return [found[name] for name in sorted(found)]


@functools.lru_cache(256)
def imported_names(source: str | bytes, title: str) -> frozenset[str]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise PagelockedError(f"{title} cannot be parsed: {error}") from error
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {f"{node.module}", *(f"{node.module}.{alias.name}" for alias in node.names)}
    # A module of this package counts by its last name, as a copy of its file would.
    return frozenset(n.rpartition(".")[2] if n.startswith("pagelocked.") else n for n in names)
