"""Where the book's files are: in a checkout, or inside the installed package."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from pagelocked import snippets
from pagelocked.errors import PagelockedError, suggest
from pagelocked.fingerprint import fingerprint_file, including
from pagelocked.imports import files_imported_by
from pagelocked.record import Measurement


@dataclass(frozen=True)
class Example:
    script: Path

    @property
    def name(self) -> str:
        return self.script.stem

    @property
    def twin(self) -> Path | None:
        twin = self.script.parent / "cuda" / f"{self.name}.cu"
        return twin if twin.is_file() else None

    @property
    def snippets(self) -> list[Path]:
        return files_imported_by(self.script, [self.script.parents[1] / "snippets"])

    @property
    def runs_beside_others(self) -> bool:
        """The script's own word that it times nothing, and that other processes do it no harm."""
        return bool(re.search(rb"(?m)^RUNS_BESIDE_OTHERS = True\b", self.script.read_bytes()))

    @property
    def peers(self) -> list[str]:
        """The libraries that the script uses where they are installed."""
        source = self.script.read_text("utf-8", "replace")
        return list(dict.fromkeys(re.findall(r'optional\("(\w+)"\)', source)))

    @property
    def fingerprint(self) -> str:
        return including(fingerprint_file(self.script), self.snippets)

    def is_current(self, result: Measurement) -> bool:
        """Did this very code, snippets and twin included, produce the result?"""
        recorded = result.fingerprint, result.twin and result.twin.fingerprint
        return recorded == (self.fingerprint, self.twin and fingerprint_file(self.twin))


class Profile(Example):
    """Runs as an example does, though its parts are modules of this package."""

    @property
    def snippets(self) -> list[Path]:
        return files_imported_by(self.script, [self.script.parent, *map(Path, snippets.__path__)])


PROFILE: Example = Profile(Path(__file__).parent / "measuring/machine_profile.py")
SHORT_PROFILE: Example = Profile(PROFILE.script.with_name("short_profile.py"))


def page_of(example_name: str) -> str:
    return f"questions/{example_name.replace('_', '-')}.md"


def snippet_page(file: Path) -> str:
    return f"snippets/{file.stem.replace('_', '-')}.md"


@dataclass(frozen=True)
class Project:
    root: Path

    @classmethod
    def find(cls) -> "Project":
        """The checkout that holds the current folder, else the book that came with the code."""
        package = Path(__file__).resolve().parent
        for root in [Path.cwd(), *Path.cwd().parents, package.parents[1], package / "book"]:
            parts = ("mkdocs.yml", "docs/questions", "examples")
            if all(os.path.exists(root / part) for part in parts):  # noqa: PTH110, may be unreadable
                return cls(root)
        raise PagelockedError("The pages and examples are missing: install pagelocked again.")

    @property
    def docs(self) -> Path:
        return self.root / "docs"

    def examples(self) -> dict[str, Example]:
        return {path.stem: Example(path) for path in sorted(self.root.glob("examples/*.py"))}

    def snippets(self) -> list[Path]:
        return sorted(self.root.glob("snippets/*.py"))

    def select(self, names: list[str]) -> list[Example]:
        """Examples by script name, page name or path; all of them when none is named."""
        examples = self.examples()
        wanted = dict.fromkeys(Path(name).stem.replace("-", "_") for name in names)
        for name in wanted:
            if name not in examples:
                raise PagelockedError(f"No example is named {name!r}. {suggest(name, examples)}")
        return [examples[name] for name in wanted or examples]

    def shipped_records(self) -> list[Path]:
        """The H200's first: its numbers lead the pages."""
        return sorted(
            self.root.glob("results/*.json"), key=lambda path: (path.stem != "h200", path)
        )
