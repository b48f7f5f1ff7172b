"""The questions by what a reader wants to do, which is how the navigation groups them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pagelocked.sources.pages import Question


@dataclass(frozen=True)
class Goal:
    title: str
    questions: list[Question]

    @property
    def symptoms(self) -> list[tuple[str, Question]]:
        return [(text, question) for question in self.questions for text in question.front.symptoms]


def from_navigation(navigation: list[Any], questions: Mapping[str, Question]) -> list[Goal]:
    sections = [pair for entry in navigation if isinstance(entry, dict) for pair in entry.items()]
    goals = [
        Goal(title, [questions[page] for page in pages_in(entries) if page in questions])
        for title, entries in sections
    ]
    return [goal for goal in goals if goal.questions]


def pages_in(entry: Any) -> list[str]:
    if isinstance(entry, str):
        return [entry]
    children = entry.values() if isinstance(entry, dict) else entry
    return [page for child in children for page in pages_in(child)]
