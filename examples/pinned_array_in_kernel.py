# /// script
# requires-python = ">=3.10"
# dependencies = ["numba-cuda[cu13]>=0.30,<0.31", "numpy<2.5"]
# ///
"""Why does a kernel copy the pinned array that it is given? Needs zero_copy.py."""

import re
import sys
import time
import warnings
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numba import cuda

sys.path.insert(1, str(Path(__file__).resolve().parent.parent / "snippets"))  # in a checkout
from zero_copy import device_view

BLOCKS, THREADS = 1024, 256

# --- The experiment ---


@cuda.jit
def add_up(array: Any, sums: Any) -> None:
    total = 0
    for index in range(cuda.grid(1), array.size, cuda.gridsize(1)):
        total += array[index]
    sums[cuda.grid(1)] = total


def ways_to_launch(data: np.ndarray) -> dict[str, Any]:
    pinned, mapped = cuda.pinned_array_like(data), cuda.mapped_array_like(data)
    pinned[:] = np.asarray(mapped)[:] = data
    return {
        # numba takes these two for device arrays, so the kernel reads the host's memory.
        "device_view": lambda sums: add_up[BLOCKS, THREADS](device_view(pinned), sums),
        "mapped_array": lambda sums: add_up[BLOCKS, THREADS](mapped, sums),
        # This is a plain ndarray to numba, which copies it to the GPU and back.
        "pinned_array": lambda sums: add_up[BLOCKS, THREADS](pinned, sums),
    }


def peak_gpu_bytes(context: Any, launch: Any) -> int:
    """numba's copy lasts only as long as the launch, so watch from another thread."""
    free: list[int] = [context.get_memory_info().free]
    with ThreadPoolExecutor(1) as thread:
        launches = thread.submit(lambda: [launch() for _ in range(3)])
        while not launches.done():
            free.append(context.get_memory_info().free)
            time.sleep(1e-4)
        launches.result()
    return free[0] - min(free)


# --- Sweeps and bookkeeping ---


def measure() -> dict[str, Any]:
    nbytes, samples = size_that_fits(2**28), defaultdict(list)
    data = np.random.default_rng(0).integers(1, 2**30, nbytes // 8)
    ways = ways_to_launch(data)
    total, blank = data.sum(), np.zeros(BLOCKS * THREADS, np.int64)
    sums = cuda.to_device(blank)
    add_up[BLOCKS, THREADS](cuda.to_device(blank), sums)

    def time_launch(kind: str) -> float:
        sums.copy_to_device(blank)
        cuda.synchronize()
        start = time.perf_counter()
        ways[kind](sums)
        cuda.synchronize()
        took = time.perf_counter() - start
        assert sums.copy_to_host().sum() == total, "wrong sum"
        return took

    facts: dict[str, Any] = {"array bytes": nbytes}
    context = cuda.current_context()
    with warnings.catch_warnings(record=True) as caught, cuda.defer_cleanup():
        warnings.simplefilter("always")
        for kind in ways:
            facts[f"GPU bytes, {kind}"] = peak_gpu_bytes(context, partial(time_launch, kind))
            facts[f"warned, {kind}"] = any("Host array" in str(each.message) for each in caught)
            caught.clear()
        for kind in 7 * list(ways):
            samples[kind].append(time_launch(kind))
    timings = [dict(series=s, x=nbytes, bytes=nbytes, seconds=t) for s, t in samples.items()]
    return {"facts": facts, "timings": timings}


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
