"""`pagelocked doctor`."""

import json
from dataclasses import asdict
from pathlib import Path

import msgspec

from pagelocked import storage, terminal
from pagelocked.checking.book import load_sources
from pagelocked.diagnosing import verdict
from pagelocked.diagnosing.rules import Diagnosis, diagnose
from pagelocked.errors import CudaUnusableError, PagelockedError
from pagelocked.measuring import quick, readiness
from pagelocked.project import Project
from pagelocked.record import Record


def report(
    project: Project, file: Path | None, device: int, out: Path | None, as_json: bool
) -> None:
    if file and (device or out):
        raise PagelockedError("--device and --out are for measuring: leave them out with a file.")
    if out and out.exists():
        raise PagelockedError(f"{out} already exists: give --out a new file.")
    shipped = {each.label: each.record for each in load_sources(project.shipped_records(), [])}
    record = storage.load(file) if file else _measure(device, as_json)
    rates = verdict.rates(record, shipped)
    if not rates:
        failure = record.profile and record.profile.failure
        cause = f"its profile failed ({failure})" if failure else "its profile is incomplete"
        cause = cause if record.profile else "it has no profile"
        raise PagelockedError(
            f"{file} holds no copy rates: {cause}. On that machine, run `pagelocked doctor`."
        )
    (_print_json if as_json else _print)(project, record, rates)
    if out:
        storage.save(record, out)


def _measure(device: int, as_json: bool) -> Record:
    try:
        return quick.measure_profile(device)
    except CudaUnusableError as error:
        missing = list(dict.fromkeys([str(error), *readiness.lacking_packages()]))
        if as_json:
            print(json.dumps({"missing": missing}, indent=1))
        advice = "To look at a saved record instead, run `pagelocked doctor FILE`."
        raise CudaUnusableError(" ".join([*missing, advice])) from error


def _print(project: Project, record: Record, rates: list[verdict.Rate]) -> None:
    machine, checkup = record.machine, diagnose(record)
    link = "integrated" if machine.integrated else machine.link and machine.link.name
    date = f", measured {record.profile.date}" if record.profile else ""
    cores = f"{machine.cores} core{'s' * (machine.cores != 1)}"
    terminal.say(f"{machine.gpu}, {link or 'link not reported'}, {cores}{date}", "bold")
    terminal.say("")
    terminal.table(*verdict.as_table(rates, verdict.ceiling(record)))
    terminal.say("")
    for finding in checkup.findings:
        style = "yellow" if finding.severity == "warning" else ""
        terminal.paragraph(f"{finding.severity.capitalize()}: {finding.message}", style)
        terminal.say(f"  Read {_url(finding)}: {_title(project, finding)}")
    if checkup.findings:
        terminal.say("`pagelocked build` writes the pages, under site/.")
    if checkup.summary:
        terminal.paragraph(checkup.summary, "bold")


def _print_json(project: Project, record: Record, rates: list[verdict.Rate]) -> None:
    checkup = diagnose(record)
    document = {
        "machine": msgspec.to_builtins(record.machine),
        "versions": dict(sorted(record.profile.versions.items())) if record.profile else {},
        "link_bytes_per_second": verdict.ceiling(record),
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
