# /// script
# requires-python = ">=3.10"
# dependencies = ["numba-cuda[cu13]>=0.30,<0.31", "numpy<2.5"]
# ///
"""Where does pinned memory live, and how does it differ from malloc and mlock?"""

import ctypes
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numba import cuda

# --- The experiment ---


def allocate_and_mlock(data: np.ndarray, facts: dict[str, Any]) -> np.ndarray:
    with watch("np.empty", facts):  # only reserves addresses
        locked = np.empty_like(data)
    with watch("first write", facts):
        locked[:] = data
    with watch("mlock", facts):  # refused beyond `ulimit -l`, unless you are root
        span = ctypes.c_void_p(locked.ctypes.data), ctypes.c_size_t(data.nbytes)
        facts["mlock allowed"] = ctypes.CDLL(None).mlock(*span) == 0
    return locked


def allocate_pinned(data: np.ndarray, facts: dict[str, Any]) -> Any:
    with watch("pinned_array", facts):  # takes all of its RAM at once
        pinned = cuda.pinned_array_like(data)
    with watch("first pinned write", facts):
        pinned[:] = data
    return pinned


def free_pinned(hosts: dict[str, Any], facts: dict[str, Any]) -> None:
    with watch("del", facts):  # numba only queues the free
        del hosts["pinned"]
    with watch("flush", facts):
        cuda.current_context().memory_manager.deallocations.clear()


@contextmanager
def watch(step: str, facts: dict[str, Any]) -> Iterator[None]:
    """Notes what a step does to the process's RAM and page faults, and to the GPU's memory."""
    before = counters()
    yield
    facts.update({f"{step}: {name}": now - before[name] for name, now in counters().items()})


# --- Sweeps and bookkeeping ---


def counters() -> dict[str, int]:
    status = Path("/proc/self/status").read_text()
    sizes = re.findall(r"(RssAnon|RssShmem|VmRSS|VmLck|VmPin):\s+(\d+) kB", status)
    return {
        **{f"{name} bytes": int(kib) * 1024 for name, kib in sizes},
        "GPU bytes": -cuda.current_context().get_memory_info().free,
        "page faults": int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[7]),
    }


def measure() -> dict[str, Any]:
    if sys.platform != "linux":
        return {"not_applicable": "It reads Linux's /proc."}
    nbytes = size_that_fits(256 * 2**20)
    facts: dict[str, Any] = {"array bytes": nbytes}
    data = np.random.default_rng(0).integers(1, 2**63, nbytes // 8)
    device, blank = cuda.to_device(data), cuda.to_device(np.zeros_like(data))
    locked = allocate_and_mlock(data, facts)
    hosts = {"pinned": allocate_pinned(data, facts)}
    hosts |= {"pageable": data, "mlocked": locked} if facts["mlock allowed"] else {"pageable": data}
    facts |= {f"{kind} mapping": mapping_name(hosts[kind]) for kind in hosts}
    samples = defaultdict(list)
    for kind in list(hosts) * 3:
        device.copy_to_device(blank)
        cuda.synchronize()
        start = time.perf_counter()
        device.copy_to_device(hosts[kind])
        cuda.synchronize()
        samples[f"{kind} upload"].append(time.perf_counter() - start)
        assert np.array_equal(device.copy_to_host(), data), "wrong bytes"

    free_pinned(hosts, facts)
    timings = [dict(series=s, x=nbytes, bytes=nbytes, seconds=t) for s, t in samples.items()]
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
