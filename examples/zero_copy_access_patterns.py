# /// script
# requires-python = ">=3.10"
# dependencies = ["numba-cuda[cu13]>=0.30,<0.31", "numpy<2.5"]
# ///
"""How much does the order of a kernel's accesses matter when the memory is the host's?"""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import driver
from numba import cuda

# --- The experiment ---


@cuda.jit
def access(array: Any, index: Any, values: Any, write: bool) -> None:
    """One access for each thread. `array` is a `cuda.mapped_array`, or its copy on the GPU."""
    thread = cuda.grid(1)
    if write:
        array[index[thread]] = ~values[thread]
    else:
        values[thread] = array[index[thread]]


def patterns(count: int, rng: np.random.Generator) -> Iterator[tuple[str, int, str, np.ndarray]]:
    """A name, an x, the type of the elements, and the element that each thread takes."""
    threads = np.arange(count, dtype=np.int32)
    for stride in (1, 2, 4, 8, 16, 32):  # at 1, neighbouring threads use neighbouring addresses
        yield "stride", stride, "u4", threads * stride
    for row in (1, 8, 32, 128):  # this many adjacent elements, from a random place
        starts = row * rng.integers(0, 32 * count // row, count // row, np.int32)
        yield "random rows", 4 * row, "u4", (starts[:, None] + threads[:row]).ravel()
    for width in (1, 2, 8):
        yield "width", width, f"u{width}", threads
    yield "misaligned", 1, "u4", threads + 1
    yield "by column", 1, "u4", threads.reshape(-1, 32).T.ravel()  # the same bytes as stride 1


def gpu_seconds(scratch: Any, call: Any, *arguments: Any) -> float:
    start, end = cuda.event(), cuda.event()
    for _ in range(8):  # empties the GPU's cache, and keeps it busy while Python queues the call
        (error,) = driver.cuMemsetD8Async(pointer(scratch), 0, scratch.nbytes, 0)
        assert not error, error
    start.record()
    call(*arguments)
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000


# --- Sweeps and bookkeeping ---

THREADS, LOADS, ROUNDS = 256, 2000, 4


@cuda.jit
def chase(links: Any, at: int, end: Any) -> None:
    for _ in range(LOADS):  # each load needs the one before it, so latency cannot be hidden
        at = links[at]
    end[0] = at


def pointer(array: Any) -> int:
    return int(array.__cuda_array_interface__["data"][0])


def measure() -> dict[str, Any]:
    warnings.filterwarnings("ignore", ".*Grid size")  # the chase is meant to have one thread
    nbytes, rng = size_that_fits(256 * 2**20), np.random.default_rng(0)
    count, mapped = nbytes // 4 // 32, cuda.mapped_array(nbytes // 4, np.uint32)
    host, end = np.asarray(mapped), cuda.device_array(1, np.int64)
    rng.random(out=host.view(np.float64))
    places = rng.choice(count, LOADS + 1, replace=False) * 32
    host[places[:-1]] = places[1:]  # a chain that never visits a cache line twice
    arrays = {"mapped": cuda.as_cuda_array(mapped), "device": cuda.to_device(host)}
    scratch, samples = cuda.device_array_like(host), defaultdict(list)

    with cuda.defer_cleanup():
        for _ in range(ROUNDS):
            took = gpu_seconds(scratch, arrays["device"].copy_to_device, host)
            samples["upload", nbytes, nbytes].append(took)
            for kind, array in arrays.items():
                end.copy_to_device(np.array([-1], np.int64))
                took = gpu_seconds(scratch, chase[1, 1], array, int(places[0]), end)
                samples[f"{kind} dependent load", 1, 0].append(took / LOADS)
                assert end.copy_to_host()[0] == places[-1], "wrong end of the chain"

        launch = access[count // THREADS, THREADS]
        for name, x, dtype, index in patterns(count, rng):
            expected, on_gpu = host.view(dtype)[index], cuda.to_device(index)
            values, got = cuda.device_array_like(expected), np.empty_like(expected)
            # Each write inverts the bits, so the read after it checks it.
            for write in [False, True] * ROUNDS + [False]:
                for kind, array in arrays.items():
                    if not write:
                        (error,) = driver.cuMemsetD8(pointer(values), 0, values.nbytes)
                        assert not error, error
                    took = gpu_seconds(scratch, launch, array.view(dtype), on_gpu, values, write)
                    series = f"{kind} {'write' if write else 'read'}, {name}"
                    samples[series, x, values.nbytes].append(took)
                    assert write or np.array_equal(values.copy_to_host(got), expected), series
                if write:
                    np.invert(expected, out=expected)

    # The first sample of each was the warm-up.
    timings = [dict(series=s, x=x, bytes=n, seconds=t[1:]) for (s, x, n), t in samples.items()]
    return {"facts": {"array bytes": nbytes, "accesses": count}, "timings": timings}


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
