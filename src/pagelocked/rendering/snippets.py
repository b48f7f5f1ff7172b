"""The parts of a snippet's page that come from its file and the records."""

from pagelocked.checking.book import Book, Source
from pagelocked.checking.snippets import Snippet
from pagelocked.rendering import markup, sections
from pagelocked.rendering.markup import text

VERSIONS = ("driver", "python", "numpy", "cuda-bindings", "numba-cuda", "cupy", "torch")


def verifiers(snippet: Snippet, book: Book) -> list[Source]:
    return [source for source in book.sources if snippet.is_verified(source.record)]


def chips(snippet: Snippet, book: Book) -> str:
    found = []
    for source in book.sources:
        tested = snippet.verification(source.record)
        if tested and tested.outcome != "skipped":
            kind, words = ("holds", "verified") if tested.outcome == "passed" else ("failed",) * 2
            found.append(f'<span class="chip {kind}">{words} on {text(source.label)}</span>')
    return markup.Safe(" ".join(found) or '<span class="chip">not verified</span>')


def badge(snippet: Snippet, book: Book) -> str:
    """What goes between the title and the text."""
    if not verifiers(snippet, book):
        body = "<p>No GPU has tested this file as it stands.</p>"
        return markup.box("warning", "Not verified yet", body)
    name = snippet.file.name
    download = f'[Download {text(name)}]({name}){{ download="{name}" }}'
    return markup.block(
        f"{chips(snippet, book)} · [Versions](#verified-on) · {download}\n{{ .byline }}"
    )


def verified_on(snippet: Snippet, book: Book) -> str:
    tested = {
        source.label: source.record.snippets[snippet.file.stem]
        for source in verifiers(snippet, book)
    }
    if not tested:
        return "No machine yet."
    rows = [["GPU tests passed", *(each.date for each in tested.values())]]
    rows += [
        [name, *(each.versions.get(name, "") for each in tested.values())] for name in VERSIONS
    ]
    return markup.table(["Machine", *tested], [row for row in rows if any(row[1:])])


def listing(snippet: Snippet) -> str:
    name = f"snippets/{snippet.file.name}"
    return markup.block(sections.listing("python", name, snippet.fingerprint))
