"""Printing. Text may come from a record, so it is never read as markup or as control codes."""

from collections.abc import Iterable, Sequence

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
