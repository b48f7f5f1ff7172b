"""`pagelocked measure`: what to run, and saving the record after every result."""

import datetime
import time
from contextlib import closing
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from pagelocked import storage, terminal
from pagelocked.errors import PagelockedError
from pagelocked.measuring import gpu_tests, schedule, verification
from pagelocked.measuring.bench import Bench
from pagelocked.measuring.job import processes_for
from pagelocked.project import PROFILE, Example, Project
from pagelocked.record import FORMAT, Machine, Measurement, Record


@dataclass(frozen=True)
class Request:
    names: list[str]
    out: Path | None = None
    stale: bool = False
    tests: bool = False
    device: int = 0
    label: str | None = None
    limit: float = 300


def measure(project: Project, request: Request) -> bool:
    """True when nothing failed."""
    examples = project.select(request.names)
    if request.stale and not request.out:
        raise PagelockedError("--stale needs the record to bring up to date: add --out FILE.")
    if request.tests:
        gpu_tests.require_tests(project.root)
    earlier = storage.load(request.out) if request.out and request.out.exists() else None

    bench = Bench.open(request.device)
    path = request.out or _unused_name()
    record = _continue(earlier, bench.machine, path)
    record.machine.label = request.label or record.machine.label
    if request.stale:
        examples = [each for each in examples if not _is_done(each, record.examples.get(each.name))]
    if not _is_done(PROFILE, record.profile) or not (request.names or request.stale):
        examples = [PROFILE, *examples]
    storage.save(record, path)  # an unwritable file should fail now, not minutes from now
    terminal.say(f"Measuring {record.machine.gpu} into {path}")

    start, passed = time.monotonic(), []
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=terminal.stdout, transient=True) as progress:
        task = progress.add_task("", total=sum(map(processes_for, examples)) + request.tests)

        def show(name: str, processes: int) -> None:
            progress.update(task, description=name, advance=processes)

        with closing(schedule.measure_each(bench, examples, request.limit, show)) as results:
            for example, result, seconds in results:
                passed.append(_keep(example, result, seconds, record))
                storage.save(record, path)
        if request.tests:
            progress.update(task, description="GPU tests and code blocks")
            passed.append(verification.verify(bench, project, record, request.stale))
            storage.save(record, path)
    terminal.say(f"Saved {path} after {time.monotonic() - start:.0f} s.")
    return all(passed)


def _unused_name() -> Path:
    stem = f"pagelocked-{datetime.datetime.now():%Y-%m-%d-%H%M%S}"
    names = (Path(f"{stem}{f'-{n}' if n else ''}.json") for n in count())
    return next(name for name in names if not name.exists())


def _continue(earlier: Record | None, machine: Machine, path: Path) -> Record:
    if earlier is None:
        return Record(FORMAT, machine)
    theirs = earlier.machine
    if (theirs.gpu, theirs.cpu) != (machine.gpu, machine.cpu):
        raise PagelockedError(
            f"{path} is from {theirs.gpu} with {theirs.cpu}, and this is {machine.gpu} with "
            f"{machine.cpu}: give --out another file."
        )
    machine.label, earlier.machine = theirs.label, machine
    return earlier


def _is_done(example: Example, result: Measurement | None) -> bool:
    return result is not None and not result.failure and example.is_current(result)


def _keep(example: Example, result: Measurement, seconds: float, record: Record) -> bool:
    """Enters it in the record and says so. True unless it failed."""
    status = f"failed: {result.failure}" if result.failure else result.outcome
    if result.outcome == "not applicable":
        status += f": {result.reason}"

    saved = record.profile if example is PROFILE else record.examples.get(example.name)
    if result.failure and saved and saved.outcome == "measured" and not saved.failure:
        status += " (the earlier result is kept)"
    elif example is PROFILE:
        record.profile = result
    else:
        record.examples[example.name] = result
    line = f"{example.name:28} {seconds:4.0f} s  {status}"
    terminal.say(line, "red" if result.failure else "")
    return not result.failure
