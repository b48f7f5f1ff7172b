# /// script
# requires-python = ">=3.10"
# dependencies = ["numba-cuda[cu13]>=0.30,<0.31", "numpy<2.5"]
# ///
"""Is write-combined pinned memory faster than the ordinary kind?"""

import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import driver
from numba import cuda

# --- The experiment ---


def allocate(context: Any, like: np.ndarray, write_combined: bool, timed: Any) -> np.ndarray:
    """A cuMemHostAlloc. Not `cuda.mapped_array(wc=True)`, which drops the flag."""
    with timed("allocate"):
        memory = context.memhostalloc(like.nbytes, mapped=True, wc=write_combined)
    return np.ndarray(like.shape, like.dtype, memory)


def flags(host: np.ndarray) -> Any:
    """What the driver really gave: 2 is mapped, and 4 is write-combined."""
    return check(driver.cuMemHostGetFlags(host.ctypes.data))


def write_then_upload(host: np.ndarray, data: np.ndarray, on_gpu: int, timed: Any) -> None:
    """What the flag is meant for: a staging buffer, which the CPU only writes."""
    with timed("CPU write"):
        host[:] = data
    with timed("upload"):
        check(driver.cuMemcpyHtoD(on_gpu, host.ctypes.data, host.nbytes))


def read_on_the_cpu(host: np.ndarray, count: int, timed: Any) -> Any:
    """Its price: where the flag takes effect, no CPU cache serves these reads."""
    with timed("CPU read", count * host.itemsize):
        return host[:count].sum()


def for_kernels(host: np.ndarray) -> Any:
    """Write-combined memory may have another address on the GPU, so ask for it."""
    address = int(check(driver.cuMemHostGetDevicePointer(host.ctypes.data, 0)))
    interface = host.__array_interface__ | {"data": (address, False)}
    return cuda.from_cuda_array_interface(interface, owner=host)


# --- Sweeps and bookkeeping ---

KINDS = {"ordinary": False, "write-combined": True}
ALLOCATIONS = 4  # of each kind, since two allocations of one kind can differ in speed


@cuda.jit
def compare(array: Any, expected: Any, wrong: Any) -> None:
    for index in range(cuda.grid(1), array.size, cuda.gridsize(1)):
        if array[index] != expected[index]:
            wrong[0] = 1


def measure() -> dict[str, Any]:
    if sys.platform != "linux":
        return {"not_applicable": "It reads Linux's /proc."}
    nbytes, context = size_that_fits(64 * 2**20), cuda.current_context()
    data = np.random.default_rng(0).integers(1, 2**63, nbytes // 8)
    few = data[: data.size // 32]  # all that the CPU reads, since uncached reads are very slow
    device, expected = cuda.device_array_like(data), cuda.to_device(data)
    inverse = cuda.to_device(~data)  # what is downloaded, so that it differs from what is there
    address, inverse_address = (a.__cuda_array_interface__["data"][0] for a in (device, inverse))
    wrong = cuda.to_device(np.zeros(1))
    facts: dict[str, Any] = {"array bytes": nbytes, "allocations": ALLOCATIONS}
    samples = defaultdict(list)

    @contextmanager
    def time_step(kind: str, step: str, size: int = nbytes) -> Iterator[None]:
        series = f"{kind}: {step}"
        check(driver.cuCtxSynchronize())
        start = time.perf_counter()
        yield
        check(driver.cuCtxSynchronize())
        samples[series, size].append(time.perf_counter() - start)

    buffers = []
    for _, kind in product(range(ALLOCATIONS), KINDS):
        host = allocate(context, data, KINDS[kind], partial(time_step, kind))
        host.fill(0)
        buffers.append((kind, host, for_kernels(host)))
        facts[f"{kind}: flags"] = flags(host)
        facts[f"{kind}: mapping"] = mapping_name(host)
    asked = np.asarray(cuda.mapped_array(1024, wc=True))
    facts["mapped_array(wc=True): flags"] = flags(asked)

    compare[1024, 256](expected, expected, wrong)  # compile
    for kind, host, view in 3 * buffers:
        timed = partial(time_step, kind)
        check(driver.cuMemsetD8(address, 0, nbytes))
        write_then_upload(host, data, address, timed)
        compare[1024, 256](device, expected, wrong)
        with timed("kernel read"):
            compare[1024, 256](view, expected, wrong)
        with timed("download"):
            check(driver.cuMemcpyDtoH(host.ctypes.data, inverse_address, nbytes))
        compare[1024, 256](view, inverse, wrong)
        total = read_on_the_cpu(host, few.size, timed)
        assert total == (~few).sum() and not wrong.copy_to_host()[0], f"wrong bytes, {kind}"

    timings = [dict(series=s, x=n, bytes=n, seconds=t) for (s, n), t in samples.items()]
    return {"facts": facts, "timings": timings}


def check(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(result[0].name)
    return result[-1]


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
