"""Printing. Text may come from a record, so it is never read as markup or as control codes."""

import shlex
import shutil
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

stdout = Console(soft_wrap=True, highlight=False)
stderr = Console(soft_wrap=True, highlight=False, stderr=True)


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _text(message: str, style: str = "", console: Console = stdout) -> Text:
    """Where output is redirected on Windows, its encoding may lack a character."""
    encoded = printable(message).encode(console.encoding, "replace")
    return Text(encoded.decode(console.encoding), style)


def say(message: str, style: str = "") -> None:
    stdout.print(_text(message, style))


def paragraph(message: str, style: str = "") -> None:
    stdout.print(_text(message, style), soft_wrap=False)


def heading(title: str) -> None:
    say("")
    say(title, "bold")


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    columns = (Column(_text(each), overflow="fold") for each in headings)
    grid = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        grid.add_row(*map(_text, row))
    # A file or a pipe has no edge to wrap at.
    console = stdout if stdout.is_terminal else Console(width=400, highlight=False)
    console.print(grid, soft_wrap=False)


def complain(message: str) -> None:
    stderr.print(_text(message, "red", stderr))


def command(*arguments: str) -> str:
    """A command of ours, quoted, to run as it is typed: a clone's is not on the PATH."""
    program, found = Path(sys.executable).with_name("pagelocked"), shutil.which("pagelocked")
    if found and program.exists() and program.samefile(found):
        return f"`{shlex.join(['pagelocked', *arguments])}`"
    return python_command("pagelocked", *arguments)


def python_command(module: str, *arguments: str) -> str:
    return f"`{shlex.join([short_path(Path(sys.executable)), '-m', module, *arguments])}`"


def short_path(path: Path) -> str:
    inside = path.is_relative_to(Path.cwd()) and path.parent != Path.cwd()
    return str(path.relative_to(Path.cwd()) if inside else path)
