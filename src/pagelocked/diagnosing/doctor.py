"""`pagelocked doctor`."""

import json
from dataclasses import asdict
from pathlib import Path

import msgspec

from pagelocked import terminal
from pagelocked.diagnosing.rates import Rate, as_table, ceiling, copy_rates
from pagelocked.diagnosing.rules import Diagnosis, diagnose
from pagelocked.errors import PagelockedError
from pagelocked.records.files import load_files
from pagelocked.records.schema import Record
from pagelocked.sources.project import Project


def report(project: Project, record: Record, file: Path | None, as_json: bool) -> None:
    shipped = {each.label: each.record for each in load_files(project.shipped_records())}
    if not (rates := copy_rates(record, shipped)):
        failure = record.profile and record.profile.failure
        cause = f"its profile failed ({failure})" if failure else "its profile is incomplete"
        raise PagelockedError(
            f"{file} holds no copy rates: {cause if record.profile else 'it has no profile'}.",
            f"On that machine, run {terminal.command('doctor')}.",
        )
    (_print_json if as_json else _print)(project, record, rates)


def _print(project: Project, record: Record, rates: list[Rate]) -> None:
    machine, checkup = record.machine, diagnose(record)
    link = "integrated" if machine.integrated else machine.link and machine.link.name
    date = f", measured {record.profile.date}" if record.profile else ""
    cores = f"{machine.cores} core{'s' * (machine.cores != 1)}"
    terminal.say(f"{machine.gpu}, {link or 'link not reported'}, {cores}{date}", "bold")
    terminal.say("")
    terminal.table(*as_table(rates, ceiling(record)))
    terminal.say("")
    for finding in checkup.findings:
        style = "yellow" if finding.severity == "warning" else ""
        terminal.paragraph(f"{finding.severity.capitalize()}: {finding.message}", style)
        terminal.say(f"  Read {_url(finding)}: {_title(project, finding)}")
    if checkup.findings:
        terminal.say(f"{terminal.command('build')} writes the pages, under site/.")
    if checkup.summary:
        terminal.paragraph(checkup.summary, "bold")


def _print_json(project: Project, record: Record, rates: list[Rate]) -> None:
    checkup = diagnose(record)
    document = {
        "machine": msgspec.to_builtins(record.machine),
        "versions": dict(sorted(record.profile.versions.items())) if record.profile else {},
        "link_bytes_per_second": ceiling(record),
        "rates": {
            rate.copy: {
                "bytes": rate.nbytes,
                "bytes_per_second": rate.bytes_per_second,
                "share_of_link": rate.share_of_link,
                "shipped": rate.others,
            }
            for rate in rates
        },
        "findings": [
            asdict(each) | {"page": _url(each), "title": _title(project, each)}
            for each in checkup.findings
        ],
        "not_checked": checkup.unchecked,
    }
    print(json.dumps(document, indent=1))


def _url(finding: Diagnosis) -> str:
    return finding.page.replace(".md", ".html")


def _title(project: Project, finding: Diagnosis) -> str:
    page = project.docs / finding.page.partition("#")[0]
    lines = page.read_text("utf-8-sig").splitlines() if page.is_file() else []
    return next((line[2:] for line in lines if line.startswith("# ")), "")
