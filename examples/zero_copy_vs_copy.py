# /// script
# requires-python = ">=3.10"
# dependencies = ["numba-cuda[cu13]>=0.30,<0.31", "numpy<2.5"]
# ///
"""Should a kernel read host memory in place, or a copy on the GPU?"""

import re
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numba import cuda

BLOCKS, ROW = 2048, 256

# --- The experiment ---


@cuda.jit
def add_up(rows: Any, totals: Any, additions: int, every: int) -> None:
    """Reads one row in `every`, with neighbouring threads at neighbouring addresses."""
    total = np.float32(0)
    for row in range(cuda.blockIdx.x * every, rows.shape[0], BLOCKS * every):
        value = rows[row, cuda.threadIdx.x]
        for _ in range(additions):
            value += np.float32(1)
        total += value
    totals[cuda.grid(1)] += total


def time_zero_copy(mapped: Any, kernels: int, *arguments: Any) -> float:
    """`mapped` is a `cuda.mapped_array`. Each kernel pulls what it reads across the link."""
    start = time.perf_counter()
    for _ in range(kernels):
        add_up[BLOCKS, ROW](mapped, *arguments)
    cuda.synchronize()
    return time.perf_counter() - start


def time_copy_first(mapped: Any, device: Any, kernels: int, *arguments: Any) -> float:
    """Every byte crosses the link once, whether it is then read many times or never."""
    start = time.perf_counter()
    device.copy_to_device(np.asarray(mapped))
    for _ in range(kernels):
        add_up[BLOCKS, ROW](device, *arguments)
    cuda.synchronize()
    return time.perf_counter() - start


# --- Sweeps and bookkeeping ---

SWEEPS: dict[str, list[float]] = {
    "kernels": [1, 2, 4, 8, 16],  # each one reads the array again
    "additions": [1, 16, 64, 256, 1024, 4096],  # for each 4-byte element
    "fraction": [1 / 256, 1 / 64, 1 / 16, 1 / 4, 1 / 2, 1],  # of the rows that are read
}


def run(
    time_way: Any, kernels: float = 1, additions: float = 1, fraction: float = 1
) -> tuple[float, float]:
    """Seconds, and the sum that the kernels made."""
    totals = cuda.to_device(np.zeros(BLOCKS * ROW))
    cuda.synchronize()
    seconds = time_way(int(kernels), totals, additions, round(1 / fraction))
    return seconds, totals.copy_to_host().sum()


def measure() -> dict[str, Any]:
    nbytes = size_that_fits(256 * 2**20)
    data = np.random.default_rng(0).integers(1, 256, (nbytes // 4 // ROW, ROW), np.uint8)
    blank = cuda.to_device(np.zeros(data.shape, np.float32))
    free = [cuda.current_context().get_memory_info().free]
    mapped = cuda.mapped_array(data.shape, np.float32)
    free.append(cuda.current_context().get_memory_info().free)
    device = cuda.device_array(data.shape, np.float32)
    free.append(cuda.current_context().get_memory_info().free)
    np.asarray(mapped)[:] = data
    row_sums = data.sum(axis=1, dtype=np.int64)

    ways = {"zero-copy": partial(time_zero_copy, mapped)}
    ways["copy"] = partial(time_copy_first, mapped, device)
    samples = defaultdict(list)
    with cuda.defer_cleanup():
        for time_way in ways.values():  # compile and warm up
            run(time_way)
        for knob, x in [(name, x) for name, values in SWEEPS.items() for x in values] * 3:
            work = {"kernels": 1, "additions": 1, "fraction": 1, knob: x}
            read = row_sums[:: round(1 / work["fraction"])]
            for way, time_way in ways.items():
                device.copy_to_device(blank)
                seconds, total = run(time_way, **work)
                assert total == work["kernels"] * (read + ROW * work["additions"]).sum(), "bad sum"
                samples[f"{way} by {knob}", x].append(seconds)

    used = {"zero-copy GPU bytes": free[0] - free[1], "copy GPU bytes": free[1] - free[2]}
    timings = [dict(series=s, x=x, bytes=0, seconds=t) for (s, x), t in sorted(samples.items())]
    return {"facts": {"array bytes": nbytes, **used}, "timings": timings}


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
