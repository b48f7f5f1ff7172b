"""`pagelocked check`."""

from collections import Counter
from pathlib import Path

from pagelocked import terminal
from pagelocked.checking.audit import Severity, audit_pages, audit_record
from pagelocked.checking.book import Book
from pagelocked.sources.project import Project

_STYLES = {Severity.ERROR: "red", Severity.OUTDATED: "yellow", Severity.NOTE: ""}


def report(project: Project, given: list[Path], release: bool) -> bool:
    """True when the records pass."""
    book = Book(project, given)
    files = [file for file in book.record_files if file.given or not given]
    findings = [] if given else list(audit_pages(book))
    findings += [finding for file in files for finding in audit_record(book, file)]
    for finding in dict.fromkeys(findings):
        terminal.say(f"{finding.severity.value}: {finding}", _STYLES[finding.severity])

    for file in files:
        verdicts = (v for page in book.questions for v in book.result(page, file).verdicts.values())
        tally = Counter(verdict.outcome.value for verdict in verdicts)
        claims = ", ".join(f"{outcome}: {n}" for outcome, n in tally.most_common())
        terminal.say(f"Claims in {file.name}: {claims or 'none checked'}")
    fatal = {Severity.ERROR, Severity.OUTDATED} if release else {Severity.ERROR}
    passed = not any(finding.severity in fatal for finding in findings)
    terminal.say("Passed." if passed else "Failed.", "green" if passed else "red")
    return passed
