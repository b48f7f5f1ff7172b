"""The parts of a question page that come from its claims, its script and the records."""

import re
from collections import Counter
from collections.abc import Container, Sequence

from pagelocked.checking.book import Book, Source, Standing, State
from pagelocked.checking.claims import Claim, Outcome, Verdict
from pagelocked.checking.questions import Question
from pagelocked.errors import PagelockedError
from pagelocked.fingerprint import fingerprint_file
from pagelocked.project import snippet_page
from pagelocked.rendering import machines, markup
from pagelocked.rendering.markup import text
from pagelocked.verifiable import GPU_BLOCK, block_id, unverified


def absence(standing: Standing) -> str:
    """Why this machine has no numbers to show."""
    reason = standing.result.reason if standing.result else ""
    return {
        State.MISSING: "This script has not been measured on this machine.",
        State.STALE: "An earlier version of this script was measured. Its numbers are not shown.",
        State.FAILED: f"The script failed on this machine: {text(reason)}",
        State.NOT_APPLICABLE: f"Not applicable on this machine: {text(reason)}",
        State.CURRENT: "This machine's result lacks numbers that the page uses.",
    }[standing.state]


def byline(lead: Standing | None) -> str:
    if not lead or not lead.result:
        return markup.box(
            "warning", "Not measured yet", "<p>No GPU has run this page's script as it stands.</p>"
        )
    link = machines.link(lead.source, "../")
    return markup.block(f"Numbers in the text: {link}, measured {lead.result.date}.\n{{ .byline }}")


def objections(standing: Standing, leaving_out: Container[Outcome]) -> str:
    items = "".join(
        f"<li>{text(claim.says)} <strong>{_chip_words(standing, claim).capitalize()}</strong>"
        f"{f': {text(_for_readers(verdict))}' if verdict.detail else ''}.</li>"
        for claim, verdict in standing.verdicts.items()
        if verdict.outcome not in leaving_out
    )
    return items and f"<ul>{items}</ul>"


def _for_readers(verdict: Verdict) -> str:
    """Without the hint at a misspelling, which is for a page's author."""
    return re.split(r"\. (?:Did you mean|Known:) ", verdict.detail)[0]


def reader_box(standing: Standing) -> str:
    """For a reader whose record could not lead this page."""
    body = objections(standing, [Outcome.HOLDS]) or f"<p>{absence(standing)}</p>"
    yours = " Yours are in the first tab under Evidence." if standing.figures else ""
    everything = '<a href="../your-machine.html">Everything that differs</a>'
    ending = f"<p>The answer below keeps our numbers.{yours} {everything}</p>"
    return markup.box("info", f"On your machine, {standing.source.label}", body + ending)


def claims(question: Question, standings: Sequence[Standing]) -> str:
    items, checks = [], []
    for claim in question.claims:
        items.append(f"<li>{text(claim.says)} {_chips(question, standings, claim)}</li>")
        condition = "" if claim.when == "true" else f" when <code>{text(claim.when)}</code>"
        details = "".join(
            f"<br>{text(standing.source.label)}: {text(_for_readers(verdict))}."
            for standing in standings
            if (verdict := standing.verdicts.get(claim)) and verdict.detail
        )
        checks.append(f"<li><code>{text(claim.check)}</code>{condition}{details}</li>")
    listing = markup.block(f'### What this page claims\n\n<ol class="claims">{"".join(items)}</ol>')
    return listing + markup.folded(
        "How each is checked", f"<ol data-search-exclude>{''.join(checks)}</ol>"
    )


def quote(question: Question, standings: Sequence[Standing], words: str, root: str) -> str:
    """The one claim that holds these words, for another page to rest on."""
    found = [claim for claim in question.claims if words in claim.says]
    if len(found) != 1:
        raise PagelockedError(f"{len(found)} claims of {question.page} say {words!r}, and one must")
    return quote_claim(question, standings, found[0], root)


def quote_claim(question: Question, standings: Sequence[Standing], claim: Claim, root: str) -> str:
    anchor = "#what-this-page-claims" if "claims()" in question.markdown else ""
    link = f"[Evidence]({root}{question.page}{anchor})"
    return markup.Safe(f"{text(claim.says)} {link} {_chips(question, standings, claim)}")


def _chips(question: Question, standings: Sequence[Standing], claim: Claim) -> str:
    verdicts = [(each.source.label, _chip_words(each, claim)) for each in standings]
    chips = [] if question.unmeasured else [_chip(*each) for each in _grouped(verdicts)]
    if claim.documented:
        chips.append(f'<a class="chip" href="{text(claim.documented)}">documented</a>')
    return f"<span data-search-exclude>{' '.join(chips)}</span>"


def _chip_words(standing: Standing, claim: Claim) -> str:
    if claim not in standing.verdicts:
        return standing.state.value
    outcome = standing.verdicts[claim].outcome
    yours = outcome is Outcome.DIFFERS and not standing.source.shipped
    return "differs on your machine" if yours else outcome.value


def _grouped(verdicts: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """Many machines with one verdict share a chip. The first machine keeps its own."""
    tally = Counter(words for _, words in verdicts[1:])
    shared = {words: f"{n} others" for words, n in tally.items() if n >= markup.FEW}
    rest = ((shared.get(words, label), words) for label, words in verdicts[1:])
    return [*verdicts[:1], *dict.fromkeys(rest)]


def _chip(who: str, words: str) -> str:
    return f'<span class="chip {words.split()[0]}">{text(who)}: {words}</span>'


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
