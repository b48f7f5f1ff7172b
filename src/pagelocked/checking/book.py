"""The questions together with the records: where each page stands on each machine."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import count
from pathlib import Path

from pagelocked import storage
from pagelocked.checking.claims import Claim, Verdict, judge
from pagelocked.checking.figures import Figures
from pagelocked.checking.questions import Question, load_questions
from pagelocked.checking.snippets import load_snippets
from pagelocked.project import Project
from pagelocked.record import Measurement, Record
from pagelocked.terminal import printable
from pagelocked.verifiable import verifiable


@dataclass(frozen=True, eq=False)
class Source:
    """A record, with a label and a page name that no other record in the book has."""

    path: Path
    record: Record
    shipped: bool
    label: str
    slug: str


class State(Enum):
    CURRENT = "measured"
    MISSING = "not measured"
    STALE = "stale"
    FAILED = "failed"
    NOT_APPLICABLE = "not applicable"


@dataclass(frozen=True)
class Standing:
    source: Source
    state: State
    result: Measurement | None
    figures: Figures | None  # only when current: a stale number is never shown
    verdicts: dict[Claim, Verdict]


class Book:
    def __init__(
        self, project: Project, given: Sequence[Path] = (), with_shipped: bool = True
    ) -> None:
        self.project = project
        self.questions = load_questions(project)
        self.snippets = load_snippets(project)
        self.verifiable = verifiable(project.root)
        self.sources = load_sources(project.shipped_records() if with_shipped else [], given)
        self.standings = {
            page: [_stand(question, source) for source in self.sources]
            for page, question in self.questions.items()
        }

    def standing(self, page: str, source: Source) -> Standing:
        return self.standings[page][self.sources.index(source)]

    def shipped_results(self, page: str) -> list[Standing]:
        return [each for each in self.standings[page] if each.source.shipped and each.figures]


def load_sources(shipped: Sequence[Path], given: Sequence[Path]) -> list[Source]:
    """Given records come first, but shipped ones pick their names first and so keep their URLs."""
    sources: dict[Path, Source] = {}
    for path in [*shipped, *given]:
        if path.resolve() in sources:
            continue
        record, is_shipped = storage.load(path), path in shipped
        label = printable(record.machine.label).strip()[:60].strip() or "Unnamed"
        slug = "-".join(re.findall(r"[a-z0-9]+", (path.stem if is_shipped else label).lower()))
        label = _unique(label, "{} ({})", {source.label for source in sources.values()})
        slug = _unique(slug or "machine", "{}-{}", {source.slug for source in sources.values()})
        sources[path.resolve()] = Source(path, record, is_shipped, label, slug)
    return [sources[path] for path in dict.fromkeys(path.resolve() for path in [*given, *shipped])]


def _unique(name: str, numbered: str, taken: set[str]) -> str:
    names = (numbered.format(name, n) if n > 1 else name for n in count(1))
    return next(each for each in names if each not in taken)


def _stand(question: Question, source: Source) -> Standing:
    result = source.record.examples.get(question.example.name)
    if result is None or question.unmeasured:
        return Standing(source, State.MISSING, None, None, {})
    if not question.example.is_current(result):
        return Standing(source, State.STALE, None, None, {})
    if result.outcome != "measured":
        return Standing(source, State(result.outcome), result, None, {})
    figures = Figures.of(source.record, question.example.name)
    verdicts = {claim: judge(claim, figures) for claim in question.claims}
    return Standing(source, State.CURRENT, result, figures, verdicts)
