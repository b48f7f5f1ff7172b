"""The snippets, each paired with its page."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from pagelocked.checking.front_matter import read_page
from pagelocked.errors import PagelockedError
from pagelocked.fingerprint import fingerprint_file
from pagelocked.project import Project, snippet_page
from pagelocked.record import Record, Verification


class FrontMatter(msgspec.Struct):
    description: str = ""
    status: Literal["unmeasured"] | None = None


@dataclass(frozen=True)
class Snippet:
    page: str  # within docs/
    description: str
    file: Path
    fingerprint: str
    unmeasured: bool

    def verification(self, record: Record) -> Verification | None:
        """What the record's GPU tests said of this very code."""
        tested = record.snippets.get(self.file.stem)
        current = tested and tested.fingerprint == self.fingerprint and not self.unmeasured
        return tested if current else None

    def is_verified(self, record: Record) -> bool:
        tested = self.verification(record)
        return tested is not None and tested.outcome == "passed"


def load_snippets(project: Project) -> dict[str, Snippet]:
    """By page. Refuses a page or a snippet that lacks its partner."""
    files = {snippet_page(path): path for path in project.snippets()}
    for path in project.docs.glob("snippets/*.md"):
        if path.stem != "index" and f"snippets/{path.name}" not in files:
            name = path.stem.replace("-", "_")
            raise PagelockedError(
                f"snippets/{path.name} has no code: snippets/{name}.py is missing."
            )
    snippets = {}
    for page, file in files.items():
        if not (project.docs / page).is_file():
            raise PagelockedError(f"{page} is missing: snippets/{file.name} has no page.")
        front, _, _ = read_page(project.docs / page, FrontMatter)
        unmeasured = front.status == "unmeasured"
        snippets[page] = Snippet(page, front.description, file, fingerprint_file(file), unmeasured)
    return snippets
