# /// script
# requires-python = ">=3.10"
# dependencies = ["numba-cuda[cu13]>=0.30,<0.31", "numpy<2.5"]
# tool.pagelocked = { peers = ["cupy", "torch"], timed = false }
# ///
"""Why does deleting a pinned array not give its RAM back?"""

import gc
import importlib
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numba import cuda

ROUNDS = 12

# --- The experiment ---


def numba_calls(nbytes: int, context: Any) -> SimpleNamespace:
    return SimpleNamespace(
        allocate=lambda: cuda.pinned_array(nbytes, np.uint8),
        wrong_flush=context.deallocations.clear,  # another queue, which holds no arrays
        flush=context.memory_manager.deallocations.clear,
    )


def cupy_calls(nbytes: int, cupy: Any, cupyx: Any) -> SimpleNamespace:
    return SimpleNamespace(
        allocate=lambda: cupyx.empty_pinned(nbytes, np.uint8),
        wrong_flush=cupy.get_default_memory_pool().free_all_blocks,  # the GPU's pool
        flush=cupy.get_default_pinned_memory_pool().free_all_blocks,
    )


def pytorch_calls(nbytes: int, torch: Any) -> SimpleNamespace:
    return SimpleNamespace(
        allocate=lambda: torch.empty(nbytes, dtype=torch.uint8, pin_memory=True).numpy(),
        wrong_flush=torch.cuda.empty_cache,  # GPU memory only
        flush=getattr(torch.accelerator, "empty_host_cache", None) or torch._C._host_emptyCache,
    )


def allocate_and_delete(calls: SimpleNamespace, flushing: bool) -> Iterator[int]:
    for turn in range(1, ROUNDS + 1):
        array = calls.allocate()
        array.fill(turn)
        del array  # the library keeps the memory
        if flushing:
            calls.flush()
        yield turn  # the caller now reads the process's resident memory


# --- Sweeps and bookkeeping ---

AT_ONCE = 8


def resident() -> int:
    return 1024 * int(re.findall(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def watch(calls: SimpleNamespace) -> Iterator[tuple[str, int]]:
    """After each step, how much the process has grown."""
    calls.allocate().fill(1)  # warm up
    calls.wrong_flush()
    for way, flushing in [("del", False), ("del and flush", True)]:
        calls.flush()
        start = resident()
        for turn in allocate_and_delete(calls, flushing):
            yield f"{way}, round {turn}", resident() - start

    arrays = [calls.allocate() for _ in range(AT_ONCE)]
    view = arrays[0][:1]
    yield "all alive", resident() - start
    del arrays
    gc.collect()
    yield "collected", resident() - start
    calls.wrong_flush()
    yield "wrong flush", resident() - start
    calls.flush()
    yield "flush with a view left", resident() - start
    del view
    calls.flush()
    yield "flush", resident() - start


def watch_copy(copy: Callable, flush: Callable) -> Iterator[tuple[str, int]]:
    """Some copies allocate pinned memory without being asked."""
    for _ in range(2):  # the first is to warm up
        flush()
        start = resident()
        copy()
        cuda.synchronize()
    yield "copy", resident() - start
    flush()
    yield "copy and flush", resident() - start


def measure() -> dict[str, Any]:
    if sys.platform != "linux":
        return {"not_applicable": "It reads Linux's /proc."}
    nbytes, context = size_that_fits(16 * 2**20), cuda.current_context()
    data = np.frombuffer(np.random.default_rng(0).bytes(nbytes), np.uint8).copy()
    cupy, torch, grown = optional("cupy"), optional("torch"), {}
    gc.collect()  # so that no older garbage is counted
    grown["numba"] = dict(watch(numba_calls(nbytes, context)))
    if cupy:
        calls = cupy_calls(nbytes, cupy, importlib.import_module("cupyx"))
        grown["CuPy"] = dict(watch(calls))
        grown["CuPy"].update(watch_copy(lambda: cupy.asarray(data), calls.flush))
        assert np.array_equal(cupy.asarray(data).get(), data), "wrong bytes"
    if torch:
        on_gpu = torch.from_numpy(data).cuda()
        calls = pytorch_calls(nbytes, torch)
        steps = grown["PyTorch"] = dict(watch(calls))
        steps.update(watch_copy(lambda: on_gpu.to("cpu", non_blocking=True), calls.flush))
        assert np.array_equal(on_gpu.cpu().numpy(), data), "wrong bytes"

    facts = {f"{name}: {step}": n for name, steps in grown.items() for step, n in steps.items()}
    facts |= {"array bytes": nbytes, "rounds": ROUNDS, "arrays at once": AT_ONCE}
    return {"facts": facts, "timings": []}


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
