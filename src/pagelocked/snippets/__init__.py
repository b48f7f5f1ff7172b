"""The files in `snippets/`, importable from here as well as copied."""

from pathlib import Path

_package = Path(__file__).resolve().parents[1]
_installed = _package / "book/snippets"
__path__.append(str(_installed if _installed.is_dir() else _package.parents[1] / "snippets"))
