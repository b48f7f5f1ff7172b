# /// script
# requires-python = ">=3.10"
# dependencies = ["numba-cuda[cu13]>=0.30,<0.31", "numpy<2.5"]
# ///
"""How much will this machine pin? Runs on Windows, WSL and Linux, and stops at the first refusal.

It tries 1 GiB, or PIN_PROBE_GIB if that is set, and never more than half of the available RAM.
"""

import ctypes
import math
import os
import platform
import re
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import driver
from numba import cuda

# --- The experiment ---


def pin_until_refused(block: int, cap: int, *, in_place: bool) -> dict[str, Any]:
    """Pins one block after another, up to `cap` bytes, and then frees them all."""
    data = np.random.default_rng(0).integers(1, 256, min(block, 2**20), np.uint8)
    device = call(driver.cuMemAlloc, data.nbytes)
    free = least_free = call(driver.cuMemGetInfo)
    pinned, stop, arrays = 0, "the cap", []
    release = driver.cuMemHostUnregister if in_place else driver.cuMemFreeHost
    with ExitStack() as undo:
        undo.callback(call, driver.cuMemFree, device)
        while pinned + block <= cap:
            if in_place:
                arrays.append(np.ones(block, np.uint8))
                address = arrays[-1].ctypes.data
                error = driver.cuMemHostRegister(address, block, 0)[0]
            else:
                error, address = driver.cuMemHostAlloc(block, 0)
            if error:  # at the limit, the same "out of memory" as from a full GPU
                stop = error.name
                break
            undo.callback(call, release, address)
            pinned += block
            least_free = min(least_free, call(driver.cuMemGetInfo))  # does it cost GPU memory?
            ctypes.memmove(address, data.ctypes.data, data.nbytes)
            assert arrives(address, data, device), "wrong bytes"
        return {
            "pinned bytes": pinned,
            "stopped by": stop,
            "GPU bytes": free - least_free,
            "pageable upload still works": arrives(data.ctypes.data, data, device),
        }


# --- Sweeps and bookkeeping ---


def available_ram() -> int:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX, which begins with its own size
        if not ctypes.windll.kernel32.GlobalMemoryStatusEx(status):
            raise ctypes.WinError()
        return int(status[2])  # ullAvailPhys
    room = [int(re.findall(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text())[0]) * 1024]
    for limit in ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"]:
        with suppress(OSError, ValueError):  # not in a container, or it has no limit
            usage = Path(limit).with_name("memory.stat").read_text()
            used = re.findall(r"^(?:anon|rss|shmem) (\d+)", usage, re.MULTILINE)  # not file cache
            room.append(int(Path(limit).read_text()) - sum(map(int, used)))
    return min(room)


def call(function: Any, *arguments: Any) -> Any:
    error, *results = function(*arguments)
    assert not error, f"{function.__name__}: {error!r}"
    return results[0] if results else None


def arrives(address: int, data: np.ndarray, device: Any) -> bool:
    arrived = np.zeros_like(data)
    errors = [
        driver.cuMemsetD8(device, 0, data.nbytes)[0],
        driver.cuMemcpyHtoD(device, address, data.nbytes)[0],
        driver.cuMemcpyDtoH(arrived.ctypes.data, device, data.nbytes)[0],
    ]
    return not any(errors) and np.array_equal(arrived, data)


def measure() -> dict[str, Any]:
    wanted = math.nan
    with suppress(ValueError):
        wanted = float(os.environ.get("PIN_PROBE_GIB", "1")) * 2**30
    if not 2**20 <= wanted < math.inf:
        return {"not_applicable": "Set PIN_PROBE_GIB to a number of GiB, such as 4 or 0.5."}
    block, available = size_that_fits(64 * 2**20), available_ram()
    cap = min(int(wanted), available // 2)
    if cap < 2**20:
        return {"not_applicable": "Too little RAM is available."}
    block = min(block, cap)
    facts = {
        "system": "WSL" if "microsoft" in platform.release().lower() else platform.system(),
        "array bytes": block,
        "available RAM bytes": available,
        "cap bytes": cap - cap % block,
    }
    for way, in_place in [("allocate", False), ("register", True)]:
        found = pin_until_refused(block, cap, in_place=in_place)
        facts |= {f"{way}: {name}": value for name, value in found.items()}
    return {"facts": facts}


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
