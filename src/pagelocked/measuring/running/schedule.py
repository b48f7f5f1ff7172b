"""When each example runs. Only loading and untimed scripts overlap: what is timed runs alone."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from functools import partial

from pagelocked.measuring.machine import host
from pagelocked.measuring.running.chosen_gpu import ChosenGpu
from pagelocked.measuring.running.example_processes import (
    PROCESSES,
    ExampleProcesses,
    processes_for,
)
from pagelocked.records.schema import Machine, Measurement
from pagelocked.sources.scripts import Example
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
    gpu: ChosenGpu, examples: list[Example], limit: float, show: Callable[[str, int], None]
) -> Generator[tuple[Example, Measurement, float], None, None]:
    """Each result as it comes, with its seconds. `show` gets a name, and processes just ended."""
    at_once = examples_at_once(gpu.machine)
    for group in _groups(examples, at_once * PROCESSES):
        start, crowded_out = time.monotonic(), []
        with ExitStack() as stack:
            started = [
                stack.enter_context(ExampleProcesses(gpu, example, limit)) for example in group
            ]
            show(group[0].name, 0)
            if at_once:
                _start_together(started)
            for processes in started:
                show(processes.example.name, 0)
                with processes:
                    result = processes.measure(partial(show, processes.example.name, 1))
                if at_once and _neighbours_may_be_the_cause(processes, result):
                    crowded_out.append(processes.example)
                else:
                    yield processes.example, result, time.monotonic() - start
                start = time.monotonic()
        for example in crowded_out:
            with ExampleProcesses(gpu, example, limit) as alone:
                result = alone.measure(partial(show, example.name, 0))
            yield example, result, time.monotonic() - start
            start = time.monotonic()


def _neighbours_may_be_the_cause(processes: ExampleProcesses, result: Measurement) -> bool:
    """They take RAM while they wait, and a GPU in exclusive mode serves one process at a time."""
    return processes.sizes_changed or (
        not processes.example.declared.timed and bool(result.failure)
    )


def _groups(examples: list[Example], processes: int) -> Iterator[list[Example]]:
    for timed in (False, True):
        alike = [each for each in examples if each.declared.timed == timed]
        alike.sort(key=lambda each: len(each.declared.peers))  # a group waits for its slowest
        size = max(1, processes // max(map(processes_for, alike), default=1))
        yield from (alike[at : at + size] for at in range(0, len(alike), size))


def _start_together(started: list[ExampleProcesses]) -> None:
    for processes in started:
        processes.start_early()
    for processes in started:
        if processes.example.declared.timed:
            processes.wait_until_idle()
        else:
            processes.release_all()
