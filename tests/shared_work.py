"""Spares the many builds in one process from repeating work that has the same result each time."""

import functools

import jinja2
from pymdownx import highlight

from pagelocked.rendering.evidence import charts

list_templates = jinja2.FileSystemLoader.list_templates


def remember(owner, name, key):
    """Calls whose arguments give equal keys share one result."""
    compute, results = getattr(owner, name), {}

    def remembered(*arguments, **options):
        if (known := key(*arguments, **options)) not in results:
            results[known] = compute(*arguments, **options)
        return results[known]

    setattr(owner, name, remembered)


def template_key(environment, source, name=None, filename=None):
    """Without its folder, which is new in each test."""
    return type(environment), environment.comment_start_string, source, name


def listing_key(code, lexer, formatter):
    return code, type(lexer), repr(lexer.options), type(formatter), repr(formatter.options)


def chart_key(*arguments):
    return tuple(
        (each.title, each.log, each.label.__code__) if type(each) is charts.Scale else repr(each)
        for each in arguments
    )


@functools.cache
def theme_files(folder):
    """Without Material's thousands of icons, which MkDocs would list only to leave them out."""
    names = list_templates(jinja2.FileSystemLoader(folder))
    return [name for name in names if not name.startswith(".icons/")]


def share():
    remember(jinja2.Environment, "compile", template_key)
    remember(highlight, "highlight", listing_key)
    remember(charts, "lines", chart_key)
    remember(charts, "bars", chart_key)
    jinja2.FileSystemLoader.list_templates = lambda loader: sorted(
        {name for folder in loader.searchpath for name in theme_files(folder)}
    )
