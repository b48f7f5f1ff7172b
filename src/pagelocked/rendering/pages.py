"""The names that a page's template can use, and whose numbers lead it."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from jinja2 import Environment

from pagelocked.checking.book import Book, Standing
from pagelocked.checking.claims import EVALUATION_ERRORS, Outcome
from pagelocked.checking.figures import CONSTANTS, FUNCTIONS, OBJECTS
from pagelocked.checking.questions import Question
from pagelocked.errors import PagelockedError, suggest
from pagelocked.rendering import (
    attribution,
    chooser,
    chooser_check,
    comparisons,
    goals,
    listings,
    machines,
    markup,
    snippets,
    verdicts,
)
from pagelocked.rendering.evidence import Evidence
from pagelocked.rendering.placeholder import Unmeasured

log = logging.getLogger("mkdocs.plugins.pagelocked")


class Pages:
    def __init__(self, book: Book, jinja: Environment, navigation: list[Any]) -> None:
        self.book, self.jinja = book, jinja
        self._place = lambda each: str(navigation).find(each.page)
        self.goals = goals.from_navigation(navigation, book.questions)
        self.lead = functools.cache(self._choose_lead)

    def names(self, page: str) -> dict[str, Any]:
        names = self._site_names(page)
        if question := self.book.questions.get(page):
            names |= self._question_names(question, self.lead(page))
        if snippet := self.book.snippets.get(page):
            names["verified_on"] = lambda: snippets.verified_on(snippet, self.book)
            names["listing"] = lambda: snippets.listing(snippet)
        return names

    def _site_names(self, page: str) -> dict[str, Any]:
        readers = [source.label for source in self.book.sources if not source.shipped]
        return {
            **CONSTANTS,
            "reader": next(iter(readers), ""),
            "goals": self.goals,
            "claim": functools.partial(self._quote_claim, page),
            "snippets": sorted(self.book.snippets.values(), key=self._place),
            "verified": lambda snippet: snippets.chips(snippet, self.book),
            "lead": self._lead_of,
            "per_machine": functools.partial(self._per_machine, page),
            "chooser_form": lambda: chooser.form(self.book, page),
            "chooser_check": chooser_check.evidence_of,
            "machine_page": self._machine_page,
            "all_machines": lambda: markup.Safe(comparisons.all_machines(self.book)),
            "your_machine": lambda: markup.Safe(comparisons.your_machine(self.book)),
        }

    def heading(self, page: str) -> str:
        """What goes between a page's title and its text."""
        if snippet := self.book.snippets.get(page):
            return snippets.badge(snippet, self.book)
        if page not in self.book.questions:
            return ""
        lead, first = self.lead(page), self.book.standings[page][:1]
        outvoted = [each for each in first if lead and each is not lead and not each.source.shipped]
        return "".join([attribution.byline(lead), *map(attribution.reader_box, outvoted)])

    def _question_names(self, question: Question, lead: Standing | None) -> dict[str, Any]:
        unmeasured = dict.fromkeys([*FUNCTIONS, *OBJECTS], Unmeasured())
        standings = self.book.standings[question.page]
        return {
            **CONSTANTS,
            **(lead.figures.names() if lead and lead.figures else unmeasured),
            "machines": [each.figures.machine for each in standings if each.figures],
            "claims": lambda: verdicts.claims(question, standings),
            "script": lambda: listings.script(question),
        }

    def _choose_lead(self, page: str) -> Standing | None:
        shipped = next(iter(self.book.shipped_results(page)), None)
        first = next(iter(self.book.standings[page]), None)
        if first and first is not shipped and self._answer_fits(self.book.questions[page], first):
            return first
        return shipped

    def _answer_fits(self, question: Question, standing: Standing) -> bool:
        """Would the page's words stay true, and complete, with this machine's numbers in them?"""
        if not standing.figures:
            return False
        outcomes = {verdict.outcome for verdict in standing.verdicts.values()}
        about_discrete_gpus = any("not machine.integrated" in c.when for c in question.claims)
        if outcomes & {Outcome.DIFFERS, Outcome.BROKEN} or (
            about_discrete_gpus and standing.figures.machine.integrated
        ):
            return False
        elsewhere: dict[str, Any] = dict.fromkeys(self._site_names(question.page), Unmeasured())
        elsewhere["per_machine"] = lambda *_, caller: ""  # a call block must give text
        try:
            self.jinja.from_string(question.markdown).render(
                elsewhere | self._question_names(question, standing)
            )
        except EVALUATION_ERRORS:
            return False
        return True

    def _page(self, name: str) -> str:
        page = f"questions/{name}.md"
        if page not in self.book.questions:
            raise PagelockedError(f"there is no {page}. {suggest(page, self.book.questions)}")
        return page

    def _lead_of(self, name: str) -> Evidence | Unmeasured:
        lead = self.lead(self._page(name))
        return Evidence(lead.figures) if lead and lead.figures else Unmeasured()

    def _quote_claim(self, page: str, name: str, words: str) -> str:
        about = self._page(name)
        root = "../" * page.count("/")
        return verdicts.quote(self.book.questions[about], self.book.standings[about], words, root)

    def _per_machine(self, page: str, name: str = "", *, caller: Callable[[Evidence], str]) -> str:
        about = self._page(name) if name else page
        if self.book.questions[about].unmeasured:
            return "No measurements yet."
        contents = []
        # The first tab is the open one, so it should have something to show.
        for standing in sorted(self.book.standings[about], key=lambda each: not each.figures):
            source = standing.source
            try:
                body = caller(Evidence(standing.figures)) if standing.figures else None
            except EVALUATION_ERRORS as error:
                body = None
                if source.shipped:
                    log.warning("%s: for %s, %s", page, source.path.name, error)
            contents.append((source.label, body or attribution.absence(standing)))
        return markup.tabs(contents)

    def _machine_page(self, slug: str) -> str:
        source = next(source for source in self.book.sources if source.slug == slug)
        return markup.Safe(machines.page(self.book, source))
