"""The module that mkdocs-macros loads: it audits the book, and fills in each page's numbers."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jinja2 import StrictUndefined, Undefined
from jinja2.sandbox import SandboxedEnvironment
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError

from pagelocked import units
from pagelocked.checking.audit import Severity, audit_pages, audit_record
from pagelocked.checking.book import Book
from pagelocked.checking.claims import EVALUATION_ERRORS
from pagelocked.errors import PagelockedError
from pagelocked.project import Project
from pagelocked.rendering import listings, markup
from pagelocked.rendering.pages import Pages, log
from pagelocked.terminal import printable


def yes_no(value: bool) -> str:
    if not isinstance(value, bool):
        raise PagelockedError(f"{value!r} is neither true nor false")
    return "yes" if value else "no"


FILTERS: list[Callable[..., str]] = [
    *(units.number, units.count, units.gbps, units.duration, units.size, units.times),
    *(units.percent, yes_no),
]


def define_env(env: Any) -> None:
    book = open_book(env.conf)
    findings = list(audit_pages(book))
    findings += [each for s in book.sources if s.shipped for each in audit_record(book, s)]
    for finding in findings:
        if finding.severity is Severity.ERROR:
            log.warning("%s", printable(str(finding)))  # a warning fails the strict build
    env.pages = Pages(book, _jinja(), env.conf.nav or [])


def on_post_page_macros(env: Any) -> None:
    """Renders here, with an environment of our own: it escapes every value that a page prints,
    and its errors are one line that names the page."""
    pages: Pages = env.pages
    page = env.page.file.src_uri
    if not page.endswith(".md"):
        return
    try:
        markdown = listings.note_where_blocks_ran(env.markdown, page, pages.book)
        markdown = pages.jinja.from_string(markdown).render(pages.names(page))
        for included in re.findall(r'--8<-- "([^":]+)', markdown):
            if not (pages.book.project.root / included).is_file():
                raise PagelockedError(f"the included file {included} is missing")
        if heading := pages.heading(page):
            markdown = re.sub(r"(?m)^# .+", lambda title: title[0] + heading, markdown, count=1)
    except EVALUATION_ERRORS as error:
        raise PluginError(f"{page}: {printable(str(error))}") from error
    env.markdown = markdown


def open_book(config: MkDocsConfig) -> Book:
    project = Project(Path(config.config_file_path).resolve().parent)
    try:
        return Book(project, [Path(path) for path in config.extra.get("records", [])])
    except PagelockedError as error:
        raise PluginError(printable(str(error))) from error


def _jinja() -> SandboxedEnvironment:
    jinja = SandboxedEnvironment(
        undefined=StrictUndefined,
        finalize=_escape,
        comment_start_string="{##",  # leaves {#anchor} to Markdown
        comment_end_string="##}",
    )
    jinja.filters.update({format.__name__: _sparing_placeholders(format) for format in FILTERS})
    jinja.globals["code"] = markup.code
    return jinja


def _escape(value: object) -> str:
    if isinstance(value, float):
        raise PagelockedError(f"the number {value} needs a unit: add a filter such as `| number`")
    if value is None:
        raise PagelockedError("a value is missing")
    return markup.text(value)


def _sparing_placeholders(format: Callable[..., str]) -> Callable[..., object]:
    @functools.wraps(format)
    def apply(value: object, *arguments: object) -> object:
        return value if isinstance(value, Undefined) else format(value, *arguments)

    return apply
