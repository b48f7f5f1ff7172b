"""The notebooks as pages of this site, and as files to download."""

import json
import os
import re
from pathlib import Path

from bs4 import BeautifulSoup, Tag

from pagelocked.checking.book import Book
from pagelocked.rendering.pages.listings import ran_on
from pagelocked.sources.gpu_checks import scripts_run_by

# How a notebook's kernel, which is another process, learns which records this build has.
RECORDS_VARIABLE = "PAGELOCKED_RECORDS"


def prepare_kernels(book: Book) -> None:
    paths = {
        "shipped": [str(path.resolve()) for path in book.project.shipped_records()],
        "given": [str(file.path.resolve()) for file in book.record_files],
    }
    os.environ[RECORDS_VARIABLE] = json.dumps(paths)
    os.environ["JUPYTER_PREFER_ENV_PATH"] = "1"  # a user's own "python3" kernel lacks Pagelocked
    # It turns on encryption, without which the kernel prints a warning in every build.
    os.environ["JUPYTER_CONFIG_PATH"] = str(Path(__file__).with_name("jupyter"))


def as_ipynb(source: Path, site_url: str) -> str:
    """Links to pages are made absolute, or plain text where the site's address is not known."""
    import jupytext

    notebook = jupytext.read(source)
    notebook.metadata = {
        "kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}
    }
    for number, cell in enumerate(notebook.cells):
        cell.id, cell.metadata = f"cell-{number}", {}  # else it differs from build to build
        if cell.cell_type == "markdown":
            link = rf"[\1]({site_url}\2)" if site_url else r"\1"
            cell.source = re.sub(r"\[([^]]+)\]\(\.\./([^)]+)\)", link, cell.source)
    return str(jupytext.writes(notebook, fmt="ipynb"))


def as_page(html: str, name: str, book: Book) -> str:
    """Keeps the cells. JupyterLab's styles are 600 kB, and its scripts call on other hosts."""
    wanted = ".jp-RenderedMarkdown, .highlight-ipynb pre, .jp-OutputArea-output"
    parts = map(_plain, BeautifulSoup(html, "html.parser").select(wanted))
    title, closing, rest = "\n".join(parts).partition("</h1>")
    return title + closing + _byline(name, book) + rest


def _plain(part: Tag) -> str:
    for anchor in part.select("a.anchor-link"):
        anchor["class"], anchor["title"] = "headerlink", "Permanent link"
    inside = part.decode_contents()
    if part.name == "pre":
        return f'<div class="highlight" data-search-exclude><pre><code>{inside}</code></pre></div>'
    return inside.replace("viewbox=", "viewBox=")  # the parser lowers an attribute's case


def _byline(name: str, book: Book) -> str:
    words = f'<a href="{name}.ipynb" download="{name}.ipynb">Download {name}.ipynb</a>'
    root, notebook = book.project.root, book.project.docs / f"notebooks/{name}.py"
    for test in sorted(root.glob("tests/gpu/test_*.py")):
        if notebook in scripts_run_by(test):
            machines = ran_on(test.relative_to(root).as_posix(), book)
            words += f" · These cells ran on: {machines}." if machines else ""
    return f'<p class="byline">{words}</p>'
