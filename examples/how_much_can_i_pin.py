# /// script
# requires-python = ">=3.10"
# dependencies = ["numba-cuda[cu13]>=0.30,<0.31", "numpy<2.5"]
# ///
"""Does `ulimit -l` limit pinned memory, does a container, and can one allocation exceed 4 GiB?"""

import ctypes
import errno
import os
import re
import shutil
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import driver
from numba import cuda

LIMIT = 64 * 2**10

# --- The experiment ---


def lower_the_limit(undo: ExitStack) -> int:
    import resource  # Windows has none

    soft, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    limit = hard if 0 <= hard < LIMIT else LIMIT
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, hard))  # as `ulimit -S -l 64` does
    undo.callback(resource.setrlimit, resource.RLIMIT_MEMLOCK, (soft, hard))
    return limit


def give_up_root(undo: ExitStack) -> None:
    if os.geteuid() == 0:  # root is exempt from the limit, so become `nobody` for a while
        with suppress(OSError):
            os.seteuid(65534)
            undo.callback(os.seteuid, 0)


def try_mlock(array: np.ndarray) -> str:
    """The control: a refusal shows that the limit is in force."""
    libc = ctypes.CDLL(None, use_errno=True)
    span = ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes)
    outcome = errno.errorcode[ctypes.get_errno()] if libc.mlock(*span) else "allowed"
    libc.munlock(*span)
    return outcome


def try_register(array: np.ndarray, undo: ExitStack) -> Any:
    (error,) = driver.cuMemHostRegister(array.ctypes.data, array.nbytes, 0)
    if not error:
        undo.callback(call, driver.cuMemHostUnregister, array.ctypes.data)
    return error.name


def try_allocate(nbytes: int, undo: ExitStack) -> tuple[str, int]:
    error, address = driver.cuMemHostAlloc(nbytes, 0)
    if not error:
        undo.callback(call, driver.cuMemFreeHost, address)
    return error.name, address


# --- Sweeps and bookkeeping ---


def call(function: Any, *arguments: Any) -> Any:
    error, *results = function(*arguments)
    assert not error, f"{function.__name__}: {error!r}"
    return results[0] if results else None


def cgroup_usage() -> int:
    """What a container's memory limit is compared with; 0 if Linux does not show it."""
    groups = Path("/proc/self/cgroup").read_text()
    for pattern, mount, name in [
        (r":memory:/(.*)", "/sys/fs/cgroup/memory", "memory.usage_in_bytes"),
        (r"0::/(.*)", "/sys/fs/cgroup", "memory.current"),
    ]:
        for group in [*re.findall(pattern, groups), ""]:
            with suppress(OSError):
                return int(Path(mount, group, name).read_text())
    return 0


@contextmanager
def watch(step: str, facts: dict[str, Any]) -> Iterator[None]:
    cgroup, shm = cgroup_usage(), shutil.disk_usage("/dev/shm").used
    yield
    facts[f"{step}: cgroup bytes"] = cgroup_usage() - cgroup
    facts[f"{step}: shm bytes"] = shutil.disk_usage("/dev/shm").used - shm


def upload(address: int, data: np.ndarray, device: Any) -> float:
    call(driver.cuMemsetD8, device, 0, data.nbytes)
    call(driver.cuCtxSynchronize)
    start = time.perf_counter()
    call(driver.cuMemcpyHtoD, device, address, data.nbytes)
    call(driver.cuCtxSynchronize)
    took, arrived = time.perf_counter() - start, np.empty_like(data)
    call(driver.cuMemcpyDtoH, arrived.ctypes.data, device, data.nbytes)
    assert np.array_equal(arrived, data), "wrong bytes"
    return took


def measure() -> dict[str, Any]:
    if sys.platform != "linux":
        return {"not_applicable": "It sets a Linux limit."}
    with ExitStack() as undo:
        limit = lower_the_limit(undo)
        nbytes, large = size_that_fits(64 * 2**20), size_that_fits(2**32)
        data = np.random.default_rng(0).integers(1, 2**63, nbytes // 8)
        device, own = call(driver.cuMemAlloc, nbytes), data.copy()
        undo.callback(call, driver.cuMemFree, device)
        give_up_root(undo)
        facts: dict[str, Any] = {"array bytes": nbytes, "limit bytes": limit}
        facts["cgroup visible"] = cgroup_usage() > 0
        facts["mlock"] = try_mlock(own)

        hosts = {"pageable": data.ctypes.data}
        facts["register"] = try_register(own, undo)
        if facts["register"] == "CUDA_SUCCESS":
            hosts["registered"] = own.ctypes.data
        for step, size in [("allocate", nbytes), ("allocate large", large + nbytes // 2)]:
            with watch(step, facts):
                outcome, address = try_allocate(size, undo)
            facts |= {step: outcome, f"{step}: bytes": size}
            if outcome != "CUDA_SUCCESS":
                continue
            hosts[step] = address + size - nbytes  # its end: this copy crosses the 4 GiB mark
            ctypes.memmove(hosts[step], data.ctypes.data, nbytes)

        samples = defaultdict(list)
        for kind in list(hosts) * 3:
            samples[f"{kind}: upload"].append(upload(hosts[kind], data, device))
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
