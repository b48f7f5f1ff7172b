"""Code on a page: scripts with their downloads, and where each short block ran."""

import re

from pagelocked.checking.book import Book, Source
from pagelocked.checking.questions import Question
from pagelocked.fingerprint import fingerprint_file
from pagelocked.project import snippet_page
from pagelocked.rendering import markup
from pagelocked.rendering.markup import text
from pagelocked.verifiable import GPU_BLOCK, block_id, unverified


def script(question: Question) -> str:
    example = question.example
    python = listing("python", f"examples/{example.script.name}", example.fingerprint)
    if beside := [f"[{text(path.name)}](../{snippet_page(path)})" for path in example.snippets]:
        python = f"It needs {' and '.join(beside)} in the same folder.\n\n{python}"
    if not example.twin:
        return markup.block(python)
    twin = listing("cuda", f"examples/cuda/{example.twin.name}", fingerprint_file(example.twin))
    return markup.tabs([("Python", python), ("CUDA C++", twin)])


def listing(syntax: str, path: str, fingerprint: str) -> str:
    name = path.rpartition("/")[2]
    return (
        f'```{{ .{syntax} .script title="{name}" }}\n--8<-- "{path}"\n```\n\n'
        f'[Download {text(name)}](../{path}){{ download="{name}" }} · '
        f"fingerprint `{fingerprint}`\n{{ .byline }}"
    )


def note_where_blocks_ran(markdown: str, page: str, book: Book) -> str:
    def passed(source: Source, name: str) -> bool:
        return not unverified({name: book.verifiable[name]}, source.record)

    def annotate(block: re.Match[str]) -> str:
        name = block_id(f"docs/{page}", block["code"])
        labels = [source.label for source in book.sources if passed(source, name)]
        note = f"This code ran on: {markup.some_of(labels)}." if labels else "Not yet run on a GPU."
        return f"{block[0]}\n\n{block['indent']}{note}\n{block['indent']}{{ .byline }}"

    return GPU_BLOCK.sub(annotate, markdown)
