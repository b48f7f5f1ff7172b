"""A hash of what code does. Comments, docstrings, layout and the Python version leave it alone."""

import ast
import functools
import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from pagelocked.errors import PagelockedError
from pagelocked.sources.c_halves import C_LITERAL, c_halves_of, logical_lines

_CPP_TOKEN = re.compile(
    r"""
    //[^\n]* | /\*.*?\*/ | \\\n
    | ( "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*' | \w+ | \+\+ | -- | && | \|\| | \S )
    """,
    re.VERBOSE | re.DOTALL,
)
_C_TOKEN = re.compile(
    rf"""
    \w*(?:{C_LITERAL}) | \.?\d(?:[eEpP][+-]|[\w.])* | \w+
    | \.\.\. | -> | \+\+ | -- | && | \|\| | \#\# | <<=? | >>=? | [-+*/%&|^<>=!]= | \S
    """,
    re.VERBOSE,
)
_MACRO_WITH_PARAMETERS = re.compile(r"\s*#\s*define\s+\w+\(")


def fingerprint_file(path: Path) -> str:
    """It covers the C half of a snippet, and those that a twin includes."""
    by_suffix = {".py": fingerprint_python, ".c": fingerprint_c}
    try:
        own = by_suffix.get(path.suffix, fingerprint_cpp)(path.read_text(encoding="utf-8-sig"))
    except (SyntaxError, ValueError) as error:
        raise PagelockedError(f"{path.name} cannot be parsed: {error}") from error
    return including(own, c_halves_of(path))


@functools.lru_cache(256)  # every record and every importer asks again
def fingerprint_python(source: str) -> str:
    """The `__main__` footer is left out: the runner calls `measure()` without it."""
    module = ast.parse(source)
    if module.body and _is_footer(module.body[-1]):
        module.body.pop()
    return _digest(_spell(module))


def including(own: str, imported: Sequence[Path]) -> str:
    """One fingerprint for a piece of code and the files that it imports."""
    return _digest(" ".join([own, *map(fingerprint_file, imported)])) if imported else own


def fingerprint_cpp(source: str) -> str:
    return _digest(" ".join(token for token in _CPP_TOKEN.findall(source) if token))


@functools.lru_cache(16)
def fingerprint_c(source: str) -> str:
    """Unlike a twin's, which records already hold, it keeps the layout that has a meaning."""
    tokens = []
    for line in logical_lines(source):
        tokens += _C_TOKEN.findall(line)
        if line.lstrip().startswith("#"):
            # `#define F(x)` and `#define F (x)` have the same tokens.
            tokens.append("()\n" if _MACRO_WITH_PARAMETERS.match(line) else "\n")
    return _digest(" ".join(tokens))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _is_footer(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"


def _spell(node: object) -> str:
    # Not ast.dump: new Python versions add fields, which are empty in code that predates them.
    if isinstance(node, ast.Constant):
        return f"Constant({node.value!a})"
    if isinstance(node, list):
        return f"[{','.join(map(_spell, node))}]"
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = []
    for name, value in sorted(ast.iter_fields(node)):
        if isinstance(value, list):
            value = [child for child in value if not _is_filler(child, node)]
        if value is not None and value != []:
            fields.append(f"{name}={_spell(value)}")
    return f"{type(node).__name__}({','.join(fields)})"


def _is_filler(node: object, parent: ast.AST) -> bool:
    """A docstring, or one of the empty pieces that Python 3.12 puts into f-strings."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return isinstance(node.value.value, str)
    return isinstance(parent, ast.JoinedStr) and isinstance(node, ast.Constant) and not node.value
