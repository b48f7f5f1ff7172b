"""`pagelocked check`."""

from collections import Counter
from pathlib import Path

from pagelocked import terminal
from pagelocked.checking.audit import Severity, audit_pages, audit_record
from pagelocked.checking.book import Book
from pagelocked.project import Project

_STYLES = {Severity.ERROR: "red", Severity.OUTDATED: "yellow", Severity.NOTE: ""}


def report(project: Project, files: list[Path], release: bool) -> bool:
    """True when the records pass."""
    book = Book(project, files)
    given = {file.resolve() for file in files}
    sources = [source for source in book.sources if not given or source.path.resolve() in given]
    findings = [] if files else list(audit_pages(book))
    findings += [finding for source in sources for finding in audit_record(book, source)]
    for finding in dict.fromkeys(findings):
        terminal.say(f"{finding.severity.value}: {finding}", _STYLES[finding.severity])

    for source in sources:
        tally = Counter(
            verdict.outcome.value
            for page in book.questions
            for verdict in book.standing(page, source).verdicts.values()
        )
        claims = ", ".join(f"{outcome}: {n}" for outcome, n in tally.most_common())
        terminal.say(f"Claims in {source.path.name}: {claims or 'none checked'}")
    fatal = {Severity.ERROR, Severity.OUTDATED} if release else {Severity.ERROR}
    passed = not any(finding.severity in fatal for finding in findings)
    terminal.say("Passed." if passed else "Failed.", "green" if passed else "red")
    return passed
