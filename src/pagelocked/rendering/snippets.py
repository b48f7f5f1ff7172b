"""The parts of a snippet's page that come from its file and the records."""

from pagelocked.checking.book import Book, Source
from pagelocked.checking.snippets import Snippet
from pagelocked.rendering import listings, markup
from pagelocked.rendering.markup import text

VERSIONS = ("driver", "python", "numpy", "cuda-bindings", "numba-cuda", "cupy", "torch")


def verifiers(snippet: Snippet, book: Book) -> list[Source]:
    return [source for source in book.sources if snippet.is_verified(source.record)]


def chips(snippet: Snippet, book: Book) -> str:
    found = []
    for outcome, kind, words in [("passed", "holds", "verified"), ("failed", "failed", "failed")]:
        labels = [
            source.label
            for source in book.sources
            if (tested := snippet.verification(source.record)) and tested.outcome == outcome
        ]
        labels = labels if len(labels) <= markup.FEW else [f"{len(labels)} machines"]
        found += [f'<span class="chip {kind}">{words} on {text(label)}</span>' for label in labels]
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
    rows = {"GPU tests passed": [str(each.date) for each in tested.values()]}
    rows |= {name: [each.versions.get(name, "") for each in tested.values()] for name in VERSIONS}
    return markup.by_machine("Machine", [*tested], {k: row for k, row in rows.items() if any(row)})


def listing(snippet: Snippet) -> str:
    name = f"snippets/{snippet.file.name}"
    return markup.block(listings.listing("python", name, snippet.fingerprint))
