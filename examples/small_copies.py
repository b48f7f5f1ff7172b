# /// script
# requires-python = ">=3.10"
# dependencies = ["numba-cuda[cu13]>=0.30,<0.31", "numpy<2.5"]
# tool.pagelocked = { peers = ["cupy", "torch"] }
# ///
"""What does a small copy cost, and what do packing and batching save?"""

import importlib
import re
import time
from collections import defaultdict
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import driver
from numba import cuda

# --- The experiment ---


def driver_upload(stream: Any, out: Any, host: np.ndarray) -> Any:
    """One asynchronous upload, prepared in advance so that only the call itself is timed."""
    return partial(driver.cuMemcpyHtoDAsync, address(out), host.ctypes.data, host.nbytes, stream)


def one_by_one(upload: Any, outs: list[Any], pieces: list[Any]) -> list[Any]:
    """Like each way below, a list of calls. The clock covers them and one wait at the end."""
    return [upload(out, piece) for out, piece in zip(outs, pieces, strict=True)]


def waiting_after_each(uploads: list[Any]) -> list[Any]:
    return [call for upload in uploads for call in (upload, driver.cuCtxSynchronize)]


def packed(upload: Any, device: Any, pieces: list[Any], staging: np.ndarray) -> list[Any]:
    """The CPU gathers the pieces in a pinned buffer, so a copy's fixed cost is paid once."""
    return [partial(np.concatenate, pieces, out=staging), upload(device, staging)]


def batched(stream: Any, outs: list[Any], pieces: list[Any]) -> list[Any]:
    """The driver takes the whole list in one call."""
    order = driver.CUmemcpyAttributes()
    order.srcAccessOrder = driver.CUmemcpySrcAccessOrder.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM
    targets = [address(out) for out in outs]
    sources = [driver.CUdeviceptr(piece.ctypes.data) for piece in pieces]
    sizes = [piece.nbytes for piece in pieces]
    batch = (targets, sources, sizes, len(pieces), [order], [0], 1, stream)
    return [partial(driver.cuMemcpyBatchAsync, *batch)]


# --- Sweeps and bookkeeping ---

COUNT, SMALL = 128, 4096


@cuda.jit
def fetch(out: Any, mapped: Any) -> None:
    out[cuda.grid(1)] = mapped[cuda.grid(1)]


def libraries(stream: Any) -> dict[str, Any]:
    """Each library's equivalent of `driver_upload`."""
    wrapped = cuda.external_stream(int(stream))
    ways: dict[str, Any] = {
        "driver": partial(driver_upload, stream),
        "numba": lambda out, host: partial(out.copy_to_device, host, wrapped),
    }
    if cupy := optional("cupy"):
        ways["CuPy"] = lambda out, host: partial(cupy.asarray(out).set, host)
    if torch := optional("torch"):
        ways["PyTorch"] = lambda out, host: partial(
            torch.as_tensor(out, device="cuda").copy_, torch.from_numpy(host), non_blocking=True
        )
    return ways


def plans(data: np.ndarray, pinned: np.ndarray, device: Any, stream: Any) -> dict[str, list[Any]]:
    """Ways to upload COUNT pieces of the data, each a list of calls."""
    size, ways = data.nbytes // COUNT, {}
    outs = [device[at : at + size] for at in range(0, data.nbytes, size)]
    pieces, pinned_pieces = np.split(data, COUNT), np.split(pinned, COUNT)
    staging = cuda.pinned_array_like(data)
    for name, upload in libraries(stream).items():
        if name == "driver" or size == SMALL:
            ways[f"{name}: pageable"] = one_by_one(upload, outs, pieces)
            ways[f"{name}: pinned"] = one_by_one(upload, outs, pinned_pieces)
            ways[f"{name}: waiting"] = waiting_after_each(ways[f"{name}: pinned"])
            ways[f"{name}: packed"] = packed(upload, device, pieces, staging)
    if driver.CUDA_VERSION >= 13000:  # in reverse, so that no piece continues the one before it
        ways["driver: batched"] = batched(stream, outs[::-1], pinned_pieces[::-1])
    return ways


def measure() -> dict[str, Any]:
    nbytes, samples = size_that_fits(64 * 2**20), defaultdict(list)
    data = np.random.default_rng(0).integers(1, 2**63, nbytes // 8).view(np.uint8)
    pinned, device = cuda.pinned_array_like(data), cuda.device_array_like(data)
    pinned[:], expected, wrong = data, cuda.to_device(data), cuda.to_device(np.zeros(1))
    # Flag 1 is non-blocking. The small copies get the higher priority, which is the lower number.
    stream, other = (check(driver.cuStreamCreateWithPriority(1, rank)) for rank in (-1, 0))
    check_and_poison[1024, 256](device, device, wrong)

    def verify(size: int) -> None:
        cuda.synchronize()
        check_and_poison[1024, 256](device[:size], expected, wrong)
        assert not wrong.copy_to_host()[0], "wrong bytes"

    with cuda.defer_cleanup():
        for size in sorted({n for n in (2**8, SMALL, 2**14, 2**16, 2**18) if COUNT * n <= nbytes}):
            total = COUNT * size
            ways = plans(data[:total], pinned[:total], device[:total], stream)
            for turn, way in product(range(5), ways):
                start = time.perf_counter()
                results = [call() for call in ways[way]]
                results.append(driver.cuCtxSynchronize())
                if turn:  # the time for one piece
                    samples[way, size].append((time.perf_counter() - start) / COUNT)
                assert not any(result[0] for result in results if isinstance(result, tuple))
                verify(total)

        # How long one small upload takes while another stream is busy with a large copy.
        host, far = pinned.ctypes.data, cuda.to_device(data)
        ahead: dict[str, Any] = {
            "nothing": lambda: (0,),
            "an upload": partial(driver.cuMemcpyHtoDAsync, address(far), host, nbytes, other),
            "a download": partial(driver.cuMemcpyDtoHAsync, host, address(far), nbytes, other),
        }
        mapped = cuda.mapped_array(2**18, np.uint8)
        np.asarray(mapped)[:] = data[: 2**18]
        upload, wrapped = libraries(stream)["driver"], cuda.external_stream(int(stream))
        for size in (SMALL, 2**16, 2**18):
            small = {
                "pageable": upload(device, data[:size]),
                "pinned": upload(device, np.asarray(mapped)[:size]),
                "kernel": partial(fetch[size // 32, 32, wrapped], device, mapped),
            }
            for turn, before, way in product(range(5), ahead, small):
                check(ahead[before]())
                start = time.perf_counter()
                small[way]()
                check(driver.cuStreamSynchronize(stream))
                if turn:
                    samples[f"{way} behind {before}", size].append(time.perf_counter() - start)
                verify(size)

    timings = [dict(series=s, x=n, bytes=n, seconds=t) for (s, n), t in samples.items()]
    return {"facts": {"array bytes": nbytes, "pieces": COUNT}, "timings": timings}


def address(array: Any) -> Any:
    return driver.CUdeviceptr(array.__cuda_array_interface__["data"][0])


def check(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(result[0].name)
    return result[-1]


@cuda.jit
def check_and_poison(result: Any, expected: Any, wrong: Any) -> None:
    for index in range(cuda.grid(1), result.size, cuda.gridsize(1)):
        if result[index] != expected[index]:
            wrong[0] = 1
        result[index] = 0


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
