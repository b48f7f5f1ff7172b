"""A hash of what code does. Comments, docstrings, layout and the Python version leave it alone."""

import ast
import functools
import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from pagelocked.errors import PagelockedError

_CPP_TOKEN = re.compile(
    r"""
    //[^\n]* | /\*.*?\*/ | \\\n
    | ( "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*' | \w+ | \+\+ | -- | && | \|\| | \S )
    """,
    re.VERBOSE | re.DOTALL,
)


def fingerprint_file(path: Path) -> str:
    try:
        source = path.read_text(encoding="utf-8-sig")
        return fingerprint_python(source) if path.suffix == ".py" else fingerprint_cpp(source)
    except (SyntaxError, ValueError) as error:
        raise PagelockedError(f"{path.name} cannot be parsed: {error}") from error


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
