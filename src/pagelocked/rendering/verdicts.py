"""Claims with their verdicts, as pages show them."""

import re
from collections import Counter
from collections.abc import Container, Sequence

from pagelocked.checking.book import Standing
from pagelocked.checking.claims import Claim, Outcome, Verdict
from pagelocked.checking.questions import Question
from pagelocked.errors import PagelockedError
from pagelocked.rendering import markup
from pagelocked.rendering.markup import text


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
