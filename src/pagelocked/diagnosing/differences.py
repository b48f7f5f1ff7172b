"""Which timings, facts and verdicts differ between records, beyond the noise."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from pagelocked import units
from pagelocked.checking.book import Book, Source
from pagelocked.checking.claims import Claim, Outcome
from pagelocked.checking.figures import middle_half, point_title
from pagelocked.checking.questions import Question
from pagelocked.checking.strategies import SERIES
from pagelocked.diagnosing.verdict import COPIES
from pagelocked.record import Record, Result, Timing

NO_EXAMPLE = ""  # what the profile has for a name
LEAST_GAP = 1.1


class Work(NamedTuple):
    """Equal for two timings only if the same code did the same work."""

    example: str
    series: str
    x: float
    nbytes: int
    basis: tuple[object, ...]

    @property
    def title(self) -> str:
        return point_title(self.series, self.x)


@dataclass(frozen=True)
class Span:
    """A figure and its noise, which spans every process's median and half of all samples."""

    seconds: float
    low: float
    high: float

    def is_slower_than(self, other: "Span") -> bool:
        return self.low > LEAST_GAP * other.high


@dataclass(frozen=True)
class Change:
    work: Work
    before: Span
    after: Span

    @property
    def factor(self) -> float:
        return math.exp(abs(math.log(self.after.seconds / self.before.seconds)))

    @property
    def words(self) -> str:
        way = "slower" if self.after.seconds > self.before.seconds else "faster"
        return f"{units.times(self.factor)} {way}"

    def figure(self, span: Span) -> str:
        """A rate for the profile's large copies. Other timings may not be of a copy at all."""
        example, series, _, nbytes, _ = self.work
        if example == NO_EXAMPLE and series in COPIES and nbytes >= units.MiB:
            return units.gbps(nbytes / span.seconds)
        return units.duration(span.seconds)


Spans = dict[Work, Span]


def _results(record: Record) -> Iterator[tuple[str, str, Result]]:
    """With each one's example, and a prefix for its series."""
    named = [(NO_EXAMPLE, record.profile), *sorted(record.examples.items())]
    for name, result in named:
        for prefix, part in [("", result), ("C++ ", result and result.twin)]:
            if part and part.outcome == "measured":
                yield name, prefix, part


def spans(record: Record) -> Spans:
    found = {}
    for name, prefix, result in _results(record):
        processes: dict[Work, list[Timing]] = defaultdict(list)
        for run in result.runs:
            for timing in run.timings:
                # The profile's driver calls never change their meaning. Its steps time snippets.
                lasting = name == NO_EXAMPLE and timing.series not in SERIES
                code = "" if lasting else result.fingerprint
                size = timing.bytes or run.facts.get("array bytes")
                work = Work(name, prefix + timing.series, timing.x, timing.bytes, (code, size))
                processes[work].append(timing)
        for work, timings in processes.items():
            medians = [median(timing.seconds) for timing in timings]
            noise = [*medians, *middle_half([each for t in timings for each in t.seconds])]
            found[work] = Span(median(medians), min(noise), max(noise))
    return found


def beyond_all(own: Spans, others: Sequence[Spans]) -> list[Change]:
    """Where it is slower than all the others, or faster. Each is against the nearest of them."""
    changes = []
    for work, span in own.items():
        rivals = sorted((each[work] for each in others if work in each), key=lambda r: r.seconds)
        if rivals and all(map(span.is_slower_than, rivals)):
            changes.append(Change(work, rivals[-1], span))
        elif rivals and all(rival.is_slower_than(span) for rival in rivals):
            changes.append(Change(work, rivals[0], span))
    return _largest_first(changes)


def extremes(records: Mapping[str, Spans]) -> dict[Change, tuple[str, str]]:
    """From the fastest record to the slowest, with their labels, where the two differ."""
    fields: dict[Work, dict[str, Span]] = defaultdict(dict)
    for label, own in records.items():
        for work, span in own.items():
            fields[work][label] = span
    found = {}
    for work, field in fields.items():
        order = sorted(field, key=lambda label: field[label].seconds)
        if field[order[-1]].is_slower_than(field[order[0]]):
            found[Change(work, field[order[0]], field[order[-1]])] = order[0], order[-1]
    return {change: found[change] for change in _largest_first(list(found))}


def by_example(changes: Sequence[Change]) -> dict[str, list[Change]]:
    groups = defaultdict(list)
    for change in changes:
        groups[change.work.example].append(change)
    return dict(groups)


def _largest_first(changes: list[Change]) -> list[Change]:
    return sorted(changes, key=lambda change: (-change.factor, change.work[:3]))


def facts(record: Record) -> dict[tuple[str, str, str], str]:
    """By example, name and code. Numbers are left out, since many are addresses or noise."""
    found = {}
    for name, prefix, result in _results(record):
        for fact, value in sorted(result.runs[0].facts.items()):
            if type(value) in (bool, str) and all(r.facts.get(fact) == value for r in result.runs):
                code = "" if name == NO_EXAMPLE else result.fingerprint
                found[name, prefix + fact, code] = re.sub(
                    r"\b(0x)?[0-9a-f]{10,}\b", "<address>", str(value)
                )
    return found


def changed_facts(own: Record, others: Sequence[Record]) -> list[tuple[str, str, str, str]]:
    """Those that no other record shares: the example, the fact, their value, and its own."""
    theirs = [facts(other) for other in others]
    return [
        (key[0], key[1], values[0], value)
        for key, value in facts(own).items()
        if (values := [each[key] for each in theirs if key in each]) and value not in values
    ]


def disputed_claims(
    book: Book, sources: Sequence[Source]
) -> Iterator[tuple[Question, Claim, dict[Source, Outcome]]]:
    """Those that hold on some of the records and not on others, of those that they apply to."""
    for page, question in book.questions.items():
        for claim in question.claims:
            outcomes: dict[Source, Outcome] = {
                source: verdict.outcome
                for source in sources
                if (verdict := book.standing(page, source).verdicts.get(claim))
                and verdict.outcome is not Outcome.NOT_APPLICABLE
            }
            if len(set(outcomes.values())) > 1:
                yield question, claim, outcomes
