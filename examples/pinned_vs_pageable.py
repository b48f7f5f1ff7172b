# /// script
# requires-python = ">=3.10"
# dependencies = ["numba-cuda[cu13]>=0.30,<0.31", "numpy<2.5"]
# ///
"""How much faster is a copy from pinned memory than one from pageable memory?"""

import re
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numba import cuda

ALLOCATIONS = 5  # speed differs from one pinned allocation to the next

# --- The experiment ---


def allocate_like(data: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """Only the allocation differs: the same calls copy both kinds of array."""
    pageable = np.empty_like(data)
    pinned = [cuda.pinned_array_like(data) for _ in range(ALLOCATIONS)]
    return pageable, pinned


def time_upload(device: Any, host: np.ndarray) -> float:
    start = time.perf_counter()
    device.copy_to_device(host)
    cuda.synchronize()  # a pageable upload may return before its last bytes arrive
    return time.perf_counter() - start


def time_download(device: Any, host: np.ndarray) -> float:
    start = time.perf_counter()
    device.copy_to_host(host)
    cuda.synchronize()
    return time.perf_counter() - start


def time_memcpy(pinned: np.ndarray, pageable: np.ndarray) -> float:
    """The extra step of a pageable upload: one core copies the data into pinned memory."""
    start = time.perf_counter()
    np.copyto(pinned, pageable)
    return time.perf_counter() - start


# --- Sweeps and bookkeeping ---


def measure() -> dict[str, Any]:
    nbytes = size_that_fits(2**30)
    data, threads = random_data(nbytes).view(np.uint8), ThreadPoolExecutor(16)
    pageable, allocations = allocate_like(data)
    device, blank = cuda.to_device(data), cuda.to_device(np.zeros(nbytes, np.uint8))
    samples = defaultdict(list)

    def on_threads(work: Callable[..., Any], *arrays: np.ndarray) -> list[Any]:
        """For what is not timed, so that it is soon over."""
        return list(threads.map(work, *(np.split(each.view(np.int64), 128) for each in arrays)))

    def time_copies(series: str, time_copy: Any, ends: list[Any], parts: list[slice]) -> None:
        for part in parts:
            views = [array[part] for array in ends]
            cuda.synchronize()
            samples[series, part.stop - part.start].append(time_copy(*views))

    on_threads(np.copyto, pageable, data)
    for turn, pinned in enumerate(allocations):
        hosts = {"pinned": pinned, "pageable": pageable} if turn % 2 else {"pinned": pinned}
        on_threads(poison, pinned)
        time_copies("memcpy", time_memcpy, [pinned, data], tiles(nbytes))
        for parts in [tiles(nbytes), [slice(0, nbytes)]]:
            for kind, host in hosts.items():
                device.copy_to_device(blank)
                time_copies(f"{kind} upload", time_upload, [device, host], parts)
                on_threads(poison, host)
                time_copies(f"{kind} download", time_download, [device, host], parts)
                assert all(on_threads(np.array_equal, host, data)), "wrong bytes"

    timings = [dict(series=s, x=n, bytes=n, seconds=t) for (s, n), t in sorted(samples.items())]
    return {"facts": {"array bytes": nbytes}, "timings": timings}


def tiles(nbytes: int) -> list[slice]:
    """Slices of 4 KiB, 16 KiB and so on that cover the array once: none is warm in a cache."""
    parts, size = [slice(0, 4096)], 4096
    while size < nbytes:
        parts += [slice(at, at + size) for at in range(size, min(4 * size, nbytes), size)]
        size *= 4
    return parts


def poison(array: np.ndarray) -> None:
    np.copyto(array, 0)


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
