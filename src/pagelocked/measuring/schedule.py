"""When each example runs. Only loading and untimed scripts overlap: what is timed runs alone."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from functools import partial

from pagelocked.measuring import host
from pagelocked.measuring.bench import Bench
from pagelocked.measuring.job import PROCESSES, Job, processes_for
from pagelocked.measuring.trial import SIZES_CHANGED
from pagelocked.project import Example
from pagelocked.record import Machine, Measurement
from pagelocked.units import GiB

# Generous, for a process with PyTorch and a context: the rest is left to the scripts' arrays.
RAM_EACH, GPU_MEMORY_EACH = 6 * GiB, 4 * GiB
MOST_EXAMPLES = 5  # keeps what untimed scripts pin together within what one timed script does


def examples_at_once(machine: Machine) -> int:
    """0 where there is room for only one process at a time."""
    ram = min(host.memory_limits(), default=0)
    processes = min(machine.cores, ram // RAM_EACH, machine.gpu_bytes // GPU_MEMORY_EACH)
    return min(processes // PROCESSES, MOST_EXAMPLES)


def measure_each(
    bench: Bench, examples: list[Example], limit: float, show: Callable[[str, int], None]
) -> Generator[tuple[Example, Measurement, float], None, None]:
    """Each result as it comes, with its seconds. `show` gets a name, and processes just ended."""
    at_once = examples_at_once(bench.machine)
    for group in _groups(examples, at_once * PROCESSES):
        start, crowded_out = time.monotonic(), []
        with ExitStack() as stack:
            jobs = [stack.enter_context(Job(bench, example, limit)) for example in group]
            show(group[0].name, 0)
            if at_once:
                _start_together(jobs)
            for job in jobs:
                show(job.example.name, 0)
                with job:
                    result = job.measure(partial(show, job.example.name, 1))
                if at_once and _neighbours_may_be_the_cause(job.example, result):
                    crowded_out.append(job.example)
                else:
                    yield job.example, result, time.monotonic() - start
                start = time.monotonic()
        for example in crowded_out:
            with Job(bench, example, limit) as alone:
                result = alone.measure(partial(show, example.name, 0))
            yield example, result, time.monotonic() - start
            start = time.monotonic()


def _neighbours_may_be_the_cause(example: Example, result: Measurement) -> bool:
    """They take RAM while they wait, and a GPU in exclusive mode serves one process at a time."""
    return SIZES_CHANGED in result.reason or (example.runs_beside_others and bool(result.failure))


def _groups(examples: list[Example], processes: int) -> Iterator[list[Example]]:
    for untimed in (True, False):
        alike = [each for each in examples if each.runs_beside_others == untimed]
        alike.sort(key=lambda each: len(each.peers))  # a group waits for its slowest imports
        size = max(1, processes // max(map(processes_for, alike), default=1))
        yield from (alike[at : at + size] for at in range(0, len(alike), size))


def _start_together(jobs: list[Job]) -> None:
    for job in jobs:
        job.start_early()
    for job in jobs:
        if job.example.runs_beside_others:
            job.release_all()
        else:
            job.wait_until_idle()
