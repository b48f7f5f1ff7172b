"""A machine's own page."""

from pagelocked.checking.book import Book, Source
from pagelocked.checking.figures import Figures
from pagelocked.diagnosing import description, verdict
from pagelocked.diagnosing.rules import diagnose
from pagelocked.errors import MissingNumberError
from pagelocked.rendering import markup
from pagelocked.rendering.evidence import Evidence
from pagelocked.rendering.markup import text
from pagelocked.units import size
from pagelocked.verifiable import unverified

COSTS = ["allocate pinned", "free pinned", "register", "unregister"]


def link(source: Source, root: str = "") -> markup.Safe:
    return markup.Safe(f"[{text(source.label)}]({root}machines/{source.slug}.md)")


def page(book: Book, source: Source) -> str:
    file = f"{source.slug}.json"
    origin = "shipped with the site" if source.shipped else "added to this build"
    return "\n\n".join(
        [
            f"# {text(source.label)}",
            f'Everything here comes from [one record]({file}){{ download="{file}" }}, {origin}.',
            markup.table(
                ["Part", "This machine"], description.hardware(source.record.machine).items()
            ),
            "## Profile",
            _profile(source),
            "## The doctor's verdict",
            findings(book, source, "../"),
            "## Results",
            _results(book, source),
            _tests(book, source),
            "## Software",
            markup.table(["Software", "Version"], description.software(source.record).items()),
        ]
    )


def findings(book: Book, source: Source, root: str) -> str:
    """What `pagelocked doctor` says of it."""
    if not verdict.rates(source.record, {}):
        return "None: this record holds no copy rates."
    checkup, parts = diagnose(source.record), []
    for each in checkup.findings:
        exists = (book.project.docs / each.page.partition("#")[0]).is_file()
        more = f" [Read on]({root}{each.page})" if exists else ""
        parts.append(f"**{each.severity.capitalize()}:** {text(each.message)}{more}")
    return "\n\n".join([*parts, checkup.summary])


def _profile(source: Source) -> str:
    figures = Figures.of(source.record)
    if not figures.runs:
        return "This record has no profile."
    evidence, copies = Evidence(figures), verdict.COPIES
    try:
        return (
            "A fixed set of copies and costs, timed through the driver, without numba's overhead."
            + evidence.bars(copies, f"Copying {size(figures.xs(copies[0])[-1])}", ceiling=True)
            + markup.folded("Copy speed at every size", evidence.table(copies))
            + evidence.table(COSTS, y="seconds")
        )
    except MissingNumberError as error:
        if source.shipped:
            raise
        return f"This record's profile is incomplete: {text(error)}"


def _results(book: Book, source: Source) -> str:
    rows = ["| Question | Result | Claims |", "|---|---|---|"]
    for name, question in book.questions.items():
        standing = book.standing(name, source)
        outcomes = [each.outcome.value for each in standing.verdicts.values()]
        tally = ", ".join(f"{each}: {outcomes.count(each)}" for each in dict.fromkeys(outcomes))
        date = f" {standing.result.date}" if standing.result else ""
        rows.append(f"| [{question.title}](../{name}) | {standing.state.value}{date} | {tally} |")
    return "\n".join(rows)


def _tests(book: Book, source: Source) -> str:
    blocks = {name: code for name, code in book.verifiable.items() if "::" in name}
    passed = len(blocks) - len(unverified(blocks, source.record))
    verified = sum(snippet.is_verified(source.record) for snippet in book.snippets.values())
    return (
        f"Passed on this GPU: {passed} of the {len(blocks)} short code blocks, and the tests of "
        f"{verified} of the {len(book.snippets)} snippets."
    )
