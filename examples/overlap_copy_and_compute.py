# /// script
# requires-python = ">=3.10"
# dependencies = ["numba-cuda[cu13]>=0.30,<0.31", "numpy<2.5"]
# ///
"""How much does overlapping copies with a kernel save? Needs pipeline.py."""

import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from cuda.bindings import driver
from numba import cuda, uint32

sys.path.insert(1, str(Path(__file__).resolve().parent.parent / "snippets"))  # in a checkout
from pipeline import pipeline

# --- The experiment ---


@cuda.jit
def scramble(source: Any, out: Any, steps: int) -> None:
    for index in range(cuda.grid(1), source.size, cuda.gridsize(1)):
        value = source[index]
        for _ in range(steps):
            value = uint32(value * value + value + 1)
        out[index] = value


def launch_scramble(steps: int, chunk_in: Any, chunk_out: Any, stream: Any = 0) -> None:
    """The `launch` below, once `steps` is set to make the kernel about as long as a copy."""
    scramble[max(128, chunk_in.size // 1024), 256, stream](chunk_in, chunk_out, steps)


def in_turn(launch: Any, source: Any, out: Any, device_in: Any, device_out: Any) -> None:
    """Each step waits for the one before it, although `source` and `out` are pinned."""
    device_in.copy_to_device(source)
    launch(device_in, device_out)
    device_out.copy_to_host(out)


def overlapped(launch: Any, source: Any, out: Any, chunk_bytes: int | None = None) -> None:
    """On three streams: one chunk goes up, one is in the kernel, and one comes down."""
    pipeline(launch, source, out, chunk_bytes=chunk_bytes)


def copy_both_ways(source: Any, out: Any, device_in: Any, result: Any, up: Any, down: Any) -> None:
    """The floor: on two streams, the link carries an upload and a download at once."""
    device_in.copy_to_device(source, stream=up)
    result.copy_to_host(out, stream=down)


# --- Sweeps and bookkeeping ---


def measure() -> dict[str, Any]:
    if sys.platform != "linux":
        return {"not_applicable": "It uses Linux's calls to choose its cores."}
    nbytes, samples, steps = size_that_fits(2**30), defaultdict(list), 256
    data = random_data(nbytes).view(np.uint32)
    source, out, pageable = cuda.pinned_array_like(data), cuda.pinned_array_like(data), data.copy()
    source[:] = data
    device_in, device_out, expected = (cuda.device_array_like(data) for _ in range(3))
    up, down, wrong = cuda.stream(), cuda.stream(), cuda.to_device(np.zeros(1))

    def timed(
        call: Callable[[], object],
        result: np.ndarray | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> float:
        cuda.synchronize()
        with cuda.defer_cleanup():
            start = clock()
            call()
            cuda.synchronize()
            took = clock() - start
        if result is not None:
            device_out.copy_to_device(result)
            check_and_poison[1024, 256](device_out, expected, wrong)
            assert not wrong.copy_to_host()[0], "wrong bytes"
            device_out.copy_to_host(result)
        return took

    def kernel() -> None:
        launch_scramble(steps, device_in, expected)

    upload = partial(device_in.copy_to_device, source)
    kernel()
    for _ in range(3):  # make the kernel about as long as a copy
        steps = max(1, round(steps * timed(upload) / timed(kernel)))
    launch = partial(launch_scramble, steps)
    serial = partial(in_turn, launch, source, out, device_in, device_out)
    both_ways = partial(copy_both_ways, source, out, device_in, expected, up, down)
    pipelined = partial(overlapped, launch, source, out)
    for turn in range(7):
        ways: list[Any] = [
            ("upload", nbytes, upload, None),
            ("kernel", nbytes, kernel, None),
            ("two-way copy", nbytes, both_ways, out),
            ("serial", nbytes, serial, out),
            ("pipeline", nbytes, pipelined, out),
        ]
        if turn == 1:
            unpinned = partial(overlapped, launch, data, pageable)
            ways += [("pageable ends", nbytes, unpinned, pageable)]
            sizes = [nbytes // 4**n for n in range(6)]
            ways += [("by chunk", size, partial(pipelined, size), out) for size in 2 * sizes]
        for series, x, call, result in ways:
            samples[series, x].append(timed(call, result))
    cores = sorted(os.sched_getaffinity(0))
    priced: list[Any] = [("serial", serial), ("pipeline", pipelined)]
    for series, call in 2 * priced:
        for few in [count for count in (2, 4) if count < len(cores)]:
            os.sched_setaffinity(0, cores[:few])  # one thread does all the work
            samples[f"{few} cores, {series}", nbytes].append(timed(call, out))
        os.sched_setaffinity(0, cores)
        samples[f"CPU time, {series}", nbytes].append(timed(call, out, time.process_time))
    timings = [dict(series=s, x=x, bytes=nbytes, seconds=t) for (s, x), t in samples.items()]
    timings += timeline(launch, source, out)
    return {"facts": {"array bytes": nbytes, "kernel steps": steps}, "timings": timings}


def timeline(launch: Callable[..., None], source: np.ndarray, out: np.ndarray) -> list[Any]:
    """One run in eight chunks, with an event before and after each copy and kernel."""
    marks, copy = defaultdict(list), driver.cuMemcpyAsync

    def between_events(stage: str, call: Callable[..., Any], *arguments: Any) -> Any:
        start, end, stream = cuda.event(), cuda.event(), cuda.external_stream(int(arguments[-1]))
        start.record(stream)
        result = call(*arguments)
        end.record(stream)
        marks[f"{stage} starts"].append(start)
        marks[f"{stage} ends"].append(end)
        return result

    def marked_copy(to: int, *rest: Any) -> Any:
        stage = "download" if 0 <= to - out.ctypes.data < out.nbytes else "upload"
        return between_events(stage, copy, to, *rest)

    origin = cuda.event()
    origin.record()
    with patch.object(driver, "cuMemcpyAsync", marked_copy), cuda.defer_cleanup():
        marked_launch = partial(between_events, "kernel", launch)
        pipeline(marked_launch, source, out, chunk_bytes=source.nbytes // 8)
    return [
        dict(series=series, x=chunk, bytes=0, seconds=[origin.elapsed_time(event) / 1e3])
        for series, events in marks.items()
        for chunk, event in enumerate(events, 1)
    ]


@cuda.jit
def check_and_poison(result: Any, expected: Any, wrong: Any) -> None:
    for index in range(cuda.grid(1), result.size, cuda.gridsize(1)):
        if result[index] != expected[index]:
            wrong[0] = 1
        result[index] = 0


def random_data(nbytes: int) -> np.ndarray:
    data = np.empty((16, nbytes // 64), np.int32)
    block = np.random.default_rng(0).integers(1, 2**30, data.shape[1], np.int32)
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(lambda row: np.add(block, row, out=data[row]), range(16)))
    return data.ravel()


def size_that_fits(wanted: int) -> int:
    """At most a sixteenth of free GPU memory, of free RAM, and of a container's or job's limit."""

    def find(pattern: str, file: Path) -> list[Any]:
        return re.findall(pattern, file.read_text()) if file.exists() else []

    room: list[int] = [cuda.current_context().get_memory_info().free]
    room += [1024 * int(kib) for kib in find(r"MemAvailable: +(\d+)", Path("/proc/meminfo"))]
    for v1, group in find(r":(memory)?:/(.*)", Path("/proc/self/cgroup")):
        for at in (Path("/sys/fs/cgroup", v1, above) for above in Path(group, "_").parents):
            room += map(int, find(r"\d+", at / ("memory.limit_in_bytes" if v1 else "memory.max")))
    return min(wanted, 1 << (min(room) // 32).bit_length())


if __name__ == "__main__":
    from cuda.bindings.driver import CUDA_VERSION, cuDriverGetVersion

    if cuda.config.ENABLE_CUDASIM:
        raise SystemExit("The simulator is on: unset NUMBA_ENABLE_CUDASIM.")
    if not hasattr(np, "row_stack"):
        raise SystemExit("NumPy 2.5 breaks numba-cuda: pip install 'numpy<2.5'.")
    if not cuda.is_available():
        raise SystemExit("No NVIDIA driver or GPU: install a driver, or fix CUDA_VISIBLE_DEVICES.")
    if cuDriverGetVersion()[1] // 1000 < CUDA_VERSION // 1000:
        raise SystemExit("The NVIDIA driver is too old: update it, or use numba-cuda[cu12].")
    result = measure()
    for name, value in result.get("facts", result).items():
        print(f"{name}: {value}")
    for row in result.get("timings", []):
        took = np.median(row["seconds"])
        speed = f"{row['bytes'] / took / 1e9:8.2f} GB/s" if row["bytes"] else ""
        print(f"{row['series']:48} at {row['x']:<11} {took * 1e6:12.3f} us {speed}")
