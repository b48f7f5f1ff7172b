"""`measure --tests`: bringing a record's tests, code blocks and snippets up to date."""

import datetime
from pathlib import Path

from pagelocked import terminal
from pagelocked.fingerprint import fingerprint_file
from pagelocked.measuring import gpu_tests
from pagelocked.measuring.bench import Bench
from pagelocked.project import Project
from pagelocked.record import Record, Verification
from pagelocked.verifiable import owner, tests_of, unverified, verifiable


def verify(bench: Bench, project: Project, record: Record, only_stale: bool) -> bool:
    """True when nothing failed."""
    current = verifiable(project.root)
    names = unverified(current, record) if only_stale else list(current)
    # A badge names one date and one set of versions, so a snippet's files run together.
    due = [
        snippet
        for snippet in project.snippets()
        if tests_of(snippet)
        and (snippet.stem not in record.snippets or set(names) & set(tests_of(snippet)))
    ]
    names = sorted({*names, *(file for snippet in due for file in tests_of(snippet))})
    results = gpu_tests.run(project.root, bench.env, names) if names else {}
    kept = current.keys() - {owner(name) for name in results}
    record.tests = {name: test for name, test in record.tests.items() if owner(name) in kept}
    record.tests |= results
    record.snippets |= {each.stem: _sum_up(each, results, bench.versions) for each in due}

    for name, test in results.items():
        if test.outcome != "passed":
            terminal.say(f"{name} {test.outcome}: {test.reason}", "red")
    outcomes = [test.outcome for test in results.values()]
    summary = f"{outcomes.count('passed')} of {len(outcomes)} passed" if names else "up to date"
    terminal.say(f"GPU tests and code blocks: {summary}")
    return "failed" not in outcomes


def _sum_up(
    snippet: Path, results: dict[str, Verification], versions: dict[str, str]
) -> Verification:
    """A snippet fares as its worst test does."""
    files, order = tests_of(snippet), ["failed", "skipped", "passed"]
    own = [test for name, test in results.items() if owner(name) in files]
    worst = min(own, key=lambda test: order.index(test.outcome))
    today = datetime.date.today()
    return Verification(worst.outcome, fingerprint_file(snippet), today, worst.reason, versions)
