"""A snippet may have a C half, a file of the same stem beside it, which a twin may use too."""

import re
from pathlib import Path

from pagelocked.errors import PagelockedError

C_LITERAL = r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'"""
_LITERAL_OR_COMMENT = re.compile(rf"({C_LITERAL})|//[^\n]*|/\*.*?\*/", re.DOTALL)
_INCLUDE = re.compile(r'\s*#\s*include\s*"(\w+\.c)"')


def c_halves_of(file: Path) -> list[Path]:
    """A Python file's own half, or those that a twin includes."""
    if file.suffix == ".py":
        return [half] if (half := file.with_suffix(".c")).is_file() else []
    if file.suffix != ".cu":
        return []
    includes = map(_INCLUDE.match, logical_lines(file.read_text("utf-8-sig", "replace")))
    halves = sorted({file.parents[2] / "snippets" / found[1] for found in includes if found})
    for half in halves:
        if not half.is_file():
            raise PagelockedError(f"{file.name} includes snippets/{half.name}, which is missing.")
    return halves


def with_c_half(snippet: Path) -> list[Path]:
    return [snippet, *c_halves_of(snippet)]


def logical_lines(source: str) -> list[str]:
    """As the preprocessor sees them: continued lines are joined, and then comments dropped."""
    joined = re.sub(r"\\[ \t]*\r?\n", "", source)
    return _LITERAL_OR_COMMENT.sub(lambda match: match[1] or " ", joined).split("\n")
