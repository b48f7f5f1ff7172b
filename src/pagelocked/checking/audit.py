"""What is wrong with the book. The strict build and `pagelocked check` both report this."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum

from pagelocked.checking.book import Book, Source, Standing, State
from pagelocked.checking.claims import Outcome, misspellings
from pagelocked.checking.questions import Question
from pagelocked.project import PROFILE
from pagelocked.verifiable import owner, unverified


class Severity(Enum):
    ERROR = "error"
    OUTDATED = "outdated"  # fails a release only
    NOTE = "note"


@dataclass(frozen=True)
class Finding:
    severity: Severity
    where: str
    message: str

    def __str__(self) -> str:
        return f"{self.where}: {self.message}"


def audit_pages(book: Book) -> Iterator[Finding]:
    """Does every page rest on the shipped records?"""
    for question in book.questions.values():
        for message in _page_faults(question, book.shipped_results(question.page)):
            yield Finding(Severity.ERROR, question.page, message)
    shipped = [source.record for source in book.sources if source.shipped]
    for snippet in book.snippets.values():
        if not snippet.unmeasured and not any(map(snippet.is_verified, shipped)):
            message = (
                f"no shipped record has verified snippets/{snippet.file.name} as it stands. On a "
                "GPU, run `pagelocked measure --stale --tests --out results/<machine>.json`, or "
                "mark the page `status: unmeasured`."
            )
            yield Finding(Severity.ERROR, snippet.page, message)


def _page_faults(question: Question, results: list[Standing]) -> Iterator[str]:
    if not results and not question.unmeasured:
        yield (
            f"no shipped record has a current result. On a GPU, run `pagelocked measure "
            f"{question.example.name} --out results/<machine>.json`, or mark the page "
            "`status: unmeasured`."
        )
    figures = [each.figures for each in results if each.figures]
    recorded = {name for each in figures for name in each.known() | each.twin.known()}
    for claim in question.claims:
        backed = bool(results) and not claim.documented
        for fault in misspellings(claim, recorded if backed else None):
            yield f'in the claim "{claim.says}", {fault}'
        outcomes = {each.verdicts[claim].outcome for each in results}
        if backed and outcomes == {Outcome.NOT_APPLICABLE}:
            yield (
                f'the claim "{claim.says}" applies to no shipped record. '
                "Give its source as `documented:`, or remove it."
            )


def audit_record(book: Book, source: Source) -> Iterator[Finding]:
    """What does this record contradict, and what does it lack?"""
    for page, question in book.questions.items():
        for severity, message in _standing_faults(question, book.standing(page, source)):
            yield Finding(severity, page, message)

    profile, name = source.record.profile, source.path.name
    if profile is None:
        yield Finding(Severity.OUTDATED, name, "the profile is not measured.")
    elif profile.failure:
        yield Finding(Severity.ERROR, name, f"the profile failed: {profile.failure}")
    elif not PROFILE.is_current(profile):
        message = "the profile is not today's full one: run `pagelocked measure --stale`."
        yield Finding(Severity.OUTDATED, name, message)
    faults = list(_test_faults(book, source))
    if faults and not (source.shipped or source.record.tests):  # a reader's usual record
        message = "no GPU test or code block was run. In a checkout, `measure --tests` runs them."
        faults = [Finding(Severity.OUTDATED, name, message)]
    yield from faults


def _test_faults(book: Book, source: Source) -> Iterator[Finding]:
    name = source.path.name
    for snippet in book.snippets.values():
        if not snippet.is_verified(source.record):
            why = "marked `status: unmeasured`" if snippet.unmeasured else f"not verified in {name}"
            yield Finding(Severity.OUTDATED, snippet.page, f"the snippet is {why}.")
    current = book.verifiable
    for test_id, test in source.record.tests.items():
        if test.outcome == "failed" and test.fingerprint == current.get(owner(test_id)):
            yield Finding(Severity.ERROR, test_id, f"failed in {name}: {test.reason}")
    for test_id in unverified(current, source.record):
        message = f"has not passed in {name}: run `pagelocked measure --stale --tests`."
        yield Finding(Severity.OUTDATED, test_id, message)


def _standing_faults(question: Question, standing: Standing) -> Iterator[tuple[Severity, str]]:
    name, result = standing.source.path.name, standing.result
    if question.unmeasured:
        yield Severity.OUTDATED, "the page is marked `status: unmeasured`."
    elif standing.state in (State.MISSING, State.STALE):
        yield (
            Severity.OUTDATED,
            f"{standing.state.value} in {name}: run `pagelocked measure --stale`.",
        )
    elif result and result.failure:
        yield Severity.ERROR, f"the example failed in {name}: {result.failure}"
    elif result and result.twin and result.twin.outcome == "not applicable" and standing.figures:
        yield Severity.OUTDATED, f"the C++ twin is not measured in {name}: {result.twin.reason}"
    wording = {
        Outcome.DIFFERS: (Severity.ERROR, "is false"),
        Outcome.BROKEN: (Severity.ERROR, "cannot be checked"),
        Outcome.INCONCLUSIVE: (Severity.NOTE, "is inconclusive"),
    }
    for claim, verdict in standing.verdicts.items():
        if verdict.outcome in wording:
            severity, words = wording[verdict.outcome]
            yield severity, f'the claim "{claim.says}" {words} in {name} ({verdict.detail})'
