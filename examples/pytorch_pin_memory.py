# /// script
# requires-python = ">=3.10"
# dependencies = ["numba-cuda[cu13]>=0.30,<0.31", "numpy<2.5", "torch"]
# tool.pagelocked = { peers = ["torch"] }
# ///
"""When do pin_memory(), non_blocking=True and DataLoader(pin_memory=True) pay? Needs PyTorch."""

import importlib
import os
import re
import shutil
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numba import cuda

# --- The experiment ---

WAYS: dict[str, Any] = {
    "plain": lambda tensor: tensor.to("cuda"),
    "non_blocking": lambda tensor: tensor.to("cuda", non_blocking=True),
    "pin_memory": lambda tensor: tensor.pin_memory().to("cuda", non_blocking=True),
    # These two are given a tensor that was pinned before the clock started.
    "pinned, plain": lambda pinned: pinned.to("cuda"),
    "pinned, non_blocking": lambda pinned: pinned.to("cuda", non_blocking=True),
}


def time_until_arrival(torch: Any, upload: Any, tensors: Any) -> tuple[list[Any], float]:
    start = time.perf_counter()
    results = [upload(tensor) for tensor in tensors]
    torch.cuda.current_stream().synchronize()
    return results, time.perf_counter() - start


def time_behind_a_kernel(milliseconds: int, upload: Any, tensors: Any) -> tuple[list[Any], float]:
    """Only until the calls return: one that blocks has to wait for the kernel too."""
    keep_busy[128, 1](milliseconds)
    start = time.perf_counter()
    results = [upload(tensor) for tensor in tensors]
    return results, time.perf_counter() - start


def time_next_batch(torch: Any, loader: Any) -> tuple[Any, float]:
    """With workers and `pin_memory=True`, a thread has pinned the batch during the last step."""
    start = time.perf_counter()
    result = next(loader).to("cuda", non_blocking=True)
    torch.cuda.current_stream().synchronize()
    return result, time.perf_counter() - start


# --- Sweeps and bookkeeping ---


@cuda.jit
def keep_busy(milliseconds: int) -> None:
    for _ in range(milliseconds):
        cuda.nanosleep(1_000_000)


def measure() -> dict[str, Any]:
    if sys.platform != "linux":
        return {"not_applicable": "It needs Linux's /dev/shm."}
    if not (torch := optional("torch")):
        return {"not_applicable": "It needs PyTorch, built for CUDA."}
    if cuda.get_current_device().compute_capability < (7, 0):
        return {"not_applicable": "Its delay kernel needs compute capability 7.0."}
    data = torch.from_numpy(random_data(size_that_fits(2**30)))
    expected, nbytes, usual = data.to("cuda"), data.nbytes // 16, torch.get_num_threads()
    sizes = [*(4**n for n in range(6, 13) if 4**n < nbytes), nbytes]
    samples, cursor = defaultdict(list), 0

    def take_turn(series: str, x: int, way: str, size: int, count: int = 1, delay: int = 0) -> None:
        """Times `count` uploads until they arrive or, behind a kernel, until the calls return."""
        nonlocal cursor
        length = count * size // 4  # each turn takes new data, so that none is in a cache
        cursor = (cursor // length + 1) % (len(data) // length) * length
        source = data[cursor : cursor + length]
        tensors = (source.pin_memory() if way.startswith("pinned") else source).chunk(count)
        if delay:
            results, took = time_behind_a_kernel(delay, WAYS[way], tensors)
        else:
            results, took = time_until_arrival(torch, WAYS[way], tensors)
        samples[series, x, size].append(took / count)
        assert torch.equal(torch.cat(results), expected[cursor : cursor + length]), series
        results[0].zero_()  # the next result gets this memory
        torch.cuda.synchronize()

    take_turn("warm-up", 0, "pinned, plain", 1024, delay=1)
    kept = []
    for size in 3 * sizes:
        take_turn("warm-up", 0, "plain", size)
        take_turn("pin_memory, first call", size, "pin_memory", size)
        kept.append(torch.empty(size, dtype=torch.uint8, pin_memory=True))  # empties the cache
    kept.clear()

    for _ in range(3):
        for size, way in product(sizes, ["plain", "non_blocking", "pin_memory"]):
            for _ in range(5 if size <= 2**22 else 1):
                take_turn(way, size, way, size)
        for way in WAYS:
            take_turn(f"in a row, {way}", 4096, way, 4096, count=100)
            for size in {2**14, 2**20, nbytes}:
                take_turn(f"behind a kernel, {way}", size, way, size, delay=5)
        torch.set_num_threads(1)
        for size in sizes:
            for _ in range(5 if size <= 2**22 else 1):
                take_turn("pin_memory, 1 thread", size, "pin_memory", size)
        for threads in [*(n for n in (1, 2, 4, 8) if n < usual), usual]:
            torch.set_num_threads(threads)
            take_turn("warm-up", 0, "pin_memory", nbytes // 16)  # starts the threads
            for way in ("pin_memory", "plain"):
                take_turn(f"by threads, {way}", threads, way, nbytes)

    # Workers hand their batches over in /dev/shm, which is small in a container.
    batch = min(nbytes // 4, 1 << (shutil.disk_usage("/dev/shm").free // 16).bit_length())
    rows = data[: 10 * batch // 4].view(10 * 16, -1)
    for workers, pin in product((0, min(2, len(os.sched_getaffinity(0)))), (False, True)):
        loader = iter(torch.utils.data.DataLoader(rows, 16, num_workers=workers, pin_memory=pin))
        series = f"DataLoader, {'workers' if workers else 'no workers'}, pin_memory={pin}"
        for step, wanted in enumerate(expected[: rows.numel()].chunk(10)):
            result, took = time_next_batch(torch, loader)
            samples[series if step > 2 else "warm-up", batch, batch].append(took)
            assert torch.equal(result.ravel(), wanted), series
            time.sleep(0.02)  # stands for a training step, during which the loader can work
        del loader

    timings = [
        dict(series=series, x=x, bytes=size, seconds=seconds)
        for (series, x, size), seconds in sorted(samples.items())
        if series != "warm-up"
    ]
    facts = {"array bytes": nbytes, "batch bytes": batch, "threads": usual}
    return {"facts": facts, "timings": timings}


def random_data(nbytes: int) -> np.ndarray:
    data = np.empty((16, nbytes // 64), np.int32)
    block = np.random.default_rng(0).integers(1, 2**30, data.shape[1], np.int32)
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(lambda row: np.add(block, row, out=data[row]), range(16)))
    return data.ravel()


def optional(name: str) -> Any:
    """The library, if it is installed and can use the GPU."""
    with suppress(ImportError, RuntimeError):
        library = importlib.import_module(name)
        return library if library.cuda.is_available() else None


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
