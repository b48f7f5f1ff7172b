# /// script
# requires-python = ">=3.10"
# dependencies = ["numba-cuda[cu13]>=0.30,<0.31", "numpy<2.5"]
# ///
"""Does an asynchronous copy return before it is done?"""

import re
import time
from collections import defaultdict
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numba import cuda

# --- The experiment ---


def host_arrays(data: np.ndarray) -> dict[str, Any]:
    return {
        "pageable": np.empty_like(data),
        "pinned": cuda.pinned_array_like(data),
        "new": None,  # given no destination, copy_to_host makes a pageable one
    }


def time_copy(
    host: Any,
    device: Any,
    stream: Any,
    uploading: bool,
    kernel_before: Any = None,  # the stream of a 10 ms kernel that is launched before the copy
    kernel_after: Any = None,  # or after it
) -> tuple[float, float, Any]:
    """Seconds until the call returns, seconds until all is finished, and the host array."""
    start = time.perf_counter()
    if kernel_before is not None:
        keep_busy[128, 1, kernel_before](10)
    called = time.perf_counter()
    if uploading:
        device.copy_to_device(host, stream=stream)  # a stream asks for an asynchronous copy
    else:
        host = device.copy_to_host(host, stream=stream)
    returned = time.perf_counter()
    if kernel_after is not None:
        keep_busy[128, 1, kernel_after](10)
    cuda.synchronize()
    return returned - called, time.perf_counter() - start, host


# --- Sweeps and bookkeeping ---

COPIES = ["pageable upload", "pinned upload", "pageable download", "pinned download", "new array"]


@cuda.jit
def keep_busy(milliseconds: int) -> None:
    for _ in range(milliseconds):
        cuda.nanosleep(1_000_000)


def time_every_copy(data: np.ndarray) -> dict[str, list[float]]:
    stream, other_stream = cuda.stream(), cuda.stream()
    buffers = host_arrays(data)
    filled, blank = cuda.to_device(data), cuda.to_device(np.zeros_like(data))
    device, arrived = cuda.device_array_like(data), np.empty_like(data)
    keep_busy[128, 1](1)  # compile
    settings: dict[str, dict[str, Any]] = {
        "alone": {},
        "behind a kernel": {"kernel_before": stream},
        "beside a kernel": {"kernel_before": other_stream},
        "before a kernel": {"kernel_after": other_stream},
    }
    samples = defaultdict(list)
    for _, setting, copy in product(range(3), settings, COPIES):
        uploading = copy.endswith("upload")
        host = buffers[copy.split()[0]]
        device.copy_to_device(blank if uploading else filled)
        if host is not None:
            host[:] = data if uploading else 0
        cuda.synchronize()
        returned, finished, host = time_copy(host, device, stream, uploading, **settings[setting])
        samples[f"{copy} {setting}: finished"].append(finished)
        samples[f"{copy} {setting}: returned"].append(returned)
        assert np.array_equal(device.copy_to_host(arrived) if uploading else host, data)

    for _ in range(3):
        start = time.perf_counter()
        keep_busy[128, 1, stream](10)
        cuda.synchronize()
        samples["kernel alone"].append(time.perf_counter() - start)
    return samples


def measure() -> dict[str, Any]:
    if cuda.get_current_device().compute_capability < (7, 0):
        return {"not_applicable": "Its delay kernel needs compute capability 7.0."}
    nbytes = size_that_fits(64 * 2**20)
    data = np.random.default_rng(0).integers(1, 2**63, nbytes // 8)
    with cuda.defer_cleanup():
        timings = [
            dict(series=series, x=size, bytes=0, seconds=seconds)
            for size in (16 * 2**10, nbytes)
            for series, seconds in time_every_copy(data[: size // 8]).items()
        ]
    return {"facts": {"array bytes": nbytes}, "timings": timings}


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
