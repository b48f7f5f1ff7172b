# /// script
# requires-python = ">=3.10"
# dependencies = ["numba-cuda[cu13]>=0.30,<0.31", "numpy<2.5"]
# ///
"""Does the CPU cache pinned memory? For Orin and Thor; older boards need the C++ twin."""

import os
import re
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from numba import cuda, njit

LOADS = 200_000

# --- The experiment ---


def array_of_each_kind(count: int, gpu: Any) -> dict[str, np.ndarray]:
    arrays = {"pageable": np.empty(count, np.int64), "pinned": cuda.pinned_array(count, np.int64)}
    if gpu.INTEGRATED or os.environ.get("PAGELOCKED_MANAGED") == "1":
        arrays["managed"] = np.asarray(cuda.managed_array(count, np.int64))
    return arrays


@njit
def chase(links: np.ndarray, at: int) -> int:
    for _ in range(LOADS):  # each load needs the one before it, so latency cannot be hidden
        at = links[at]
    return at


def time_cpu_access(array: np.ndarray, links: np.ndarray, order: np.ndarray) -> tuple[float, ...]:
    """Seconds to write it all, to read it all, and for one load. The GPU takes no part."""
    array.fill(-1)
    start = time.perf_counter()
    array[:] = links
    written = time.perf_counter()
    total = array.sum()
    read = time.perf_counter()
    end = chase(array, order[0])  # uncached, each load goes to DRAM, however small the array
    chased = time.perf_counter()
    assert total == order.sum() and end == order[LOADS % order.size], "wrong bytes"
    return written - start, read - written, (chased - read) / LOADS


# --- Sweeps and bookkeeping ---


@cuda.jit
def write_slowly(array: Any) -> None:
    for _ in range(100):
        cuda.nanosleep(1_000_000)
    array[0] = 1


def cpu_and_gpu_write_at_once() -> bool:
    shared, stream, done = cuda.mapped_array(2, np.int64), cuda.stream(), cuda.event()
    host = np.asarray(shared)
    host[:] = 0
    write_slowly[128, 1, stream](shared)
    done.record(stream)
    host[1] = 2
    still_running = not done.query()
    stream.synchronize()
    return still_running and host.tolist() == [1, 2]


def measure() -> dict[str, Any]:
    if sys.platform != "linux":
        return {"not_applicable": "It reads Linux's /proc."}
    if cuda.get_current_device().compute_capability < (7, 0):
        return {"not_applicable": "Its delay kernel needs compute capability 7.0."}
    nbytes, gpu = size_that_fits(64 * 2**20), cuda.get_current_device()
    rng, arrays = np.random.default_rng(0), array_of_each_kind(nbytes // 8, gpu)
    facts: dict[str, Any] = {f"{kind} mapping": mapping_name(arrays[kind]) for kind in arrays}
    facts |= {"array bytes": nbytes, "managed measured": "managed" in arrays}
    facts["concurrent managed access"] = bool(gpu.CONCURRENT_MANAGED_ACCESS)
    facts["CPU and GPU write pinned memory at once"] = cpu_and_gpu_write_at_once()
    chase(np.zeros(1, np.int64), 0)  # compile

    samples = defaultdict(list)
    for size in [size for size in (2**14, 2**18, 2**22) if size < nbytes] + [nbytes]:
        order = rng.permutation(size // 8)
        links = np.empty_like(order)
        links[order] = np.roll(order, -1)  # one random cycle through every element
        for kind in list(arrays) * 5:
            write, read, load = time_cpu_access(arrays[kind][: size // 8], links, order)
            samples[f"{kind} load", size, 0].append(load)
            samples[f"{kind} write", size, size].append(write)
            samples[f"{kind} read", size, size].append(read)

    timings = [dict(series=s, x=x, bytes=n, seconds=t) for (s, x, n), t in sorted(samples.items())]
    return {"facts": facts, "timings": timings}


def mapping_name(array: np.ndarray) -> str:
    for line in Path("/proc/self/maps").read_text().splitlines():
        low, high = (int(address, 16) for address in line.split()[0].split("-"))
        if low <= array.ctypes.data < high:
            return " ".join(line.split()[5:]) or "anonymous"
    return "not in this process"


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
