# /// script
# requires-python = ">=3.10"
# dependencies = ["numba-cuda[cu13]>=0.30,<0.31", "numpy<2.5"]
# tool.pagelocked = { peers = ["cupy", "torch"], timed = false }
# ///
"""What does a CUDA graph remember of a host copy, and what may be pinned during capture?"""

import importlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from cuda.bindings import driver
from numba import cuda

# --- The experiment ---


def capture_round_trip(host: np.ndarray, on_gpu: int, stream: Any, mode: Any, during: Any) -> Any:
    """A graph that uploads `host[0]`, and downloads it into `host[1]`."""
    source, result = host
    check(driver.cuStreamBeginCapture(stream, mode))
    try:
        check(driver.cuMemcpyHtoDAsync(on_gpu, source.ctypes.data, source.nbytes, stream))
        check(driver.cuMemcpyDtoHAsync(result.ctypes.data, on_gpu, result.nbytes, stream))
        if during:
            during()
    finally:
        ended = driver.cuStreamEndCapture(stream)
    return check(driver.cuGraphInstantiate(check(ended), 0))


def calls_that_ruin_a_capture(pageable: np.ndarray) -> dict[str, Any]:
    """Each is tried as `during`, in every mode, from the capturing thread and from another."""
    spare = int(check(driver.cuMemHostAlloc(4096, 0)))  # no graph uses it
    return {
        "allocate": partial(driver.cuMemHostAlloc, 4096, 0),
        "register": partial(driver.cuMemHostRegister, pageable.ctypes.data, pageable.nbytes, 0),
        "free": partial(driver.cuMemFreeHost, spare),
    }


def replay_delivers(capture: Any, source: np.ndarray, device: Any, result: np.ndarray) -> str:
    """Captures a trip from `source` to `device` to `result`, changes `source`, and replays."""
    old, new = np.random.default_rng(0).integers(1, 2**63, (2, source.size // 8)).view(np.uint8)
    source[:] = old
    try:
        launch = capture()
    except RuntimeError as error:
        return str(error.__context__ or error).splitlines()[0]
    device.copy_to_device(np.zeros_like(new))
    cuda.synchronize()
    source[:], result[:] = new, 0  # in place: the graph holds their addresses
    launch()
    cuda.synchronize()
    arrived = {new.tobytes(): "new values", old.tobytes(): "old values", bytes(new.size): "nothing"}
    return arrived[result.tobytes()]


# --- Sweeps and bookkeeping ---

MODES = ["global", "thread_local", "relaxed"]


@cuda.jit
def keep_busy(milliseconds: int) -> None:
    for _ in range(milliseconds):
        cuda.nanosleep(1_000_000)


def with_driver(device: Any, pinned: Any, pageable: Any, worker: Any) -> dict[str, Any]:
    on_gpu, nbytes = device.__cuda_array_interface__["data"][0], device.nbytes
    facts: dict[str, Any] = {}
    graphs = []

    def trip(host: Any, mode: str = "global", during: Any = None, stream_flags: int = 1) -> str:
        stream = check(driver.cuStreamCreate(stream_flags))  # 1 is non-blocking

        def capture() -> Any:
            rules = getattr(driver.CUstreamCaptureMode, f"CU_STREAM_CAPTURE_MODE_{mode.upper()}")
            graphs.append(graph := capture_round_trip(host, on_gpu, stream, rules, during))
            return lambda: check(driver.cuGraphLaunch(graph, stream))

        return replay_delivers(capture, host[0], device, host[1])

    for kind, host in {"pinned": pinned, "pageable": pageable}.items():
        facts[kind] = trip(host)
        if facts[kind] == "new values":  # again, behind a kernel: is it over when the call returns?
            busy, over = cuda.stream(), cuda.event()
            keep_busy[128, 1, busy](200)
            over.record(busy)
            check(driver.cuGraphLaunch(graphs[-1], busy.handle))
            facts[f"{kind}: launch waits"] = over.query()
            cuda.synchronize()
    blocking_copy = partial(driver.cuMemcpyDtoH, pinned[1].ctypes.data, on_gpu, nbytes)
    facts["blocking copy"] = trip(pinned, during=lambda: check(blocking_copy()), stream_flags=0)

    def attempt(name: str, call: Any) -> None:
        result = worker.submit(call).result() if "other thread" in name else call()
        facts[f"{name}: call"] = result[0].name

    for mode, thread in product(MODES, ["same thread", "other thread"]):
        for verb, call in calls_that_ruin_a_capture(pageable[0]).items():
            name = f"{verb}, {thread}, {mode}"
            facts[name] = trip(pinned, mode, partial(attempt, name, call))
        if facts[f"register, {thread}, {mode}: call"] == "CUDA_SUCCESS":
            check(driver.cuMemHostUnregister(pageable.ctypes.data))
    return facts


def with_cupy(cupy: Any, device: Any, pinned: Any) -> dict[str, str]:
    array, api = cupy.asarray(device), cupy.cuda.runtime
    stream = cupy.cuda.Stream(non_blocking=True)
    source, on_gpu, result = pinned[0].ctypes.data, array.data.ptr, pinned[1].ctypes.data

    def copy(to: int, start: int) -> None:
        api.memcpyAsync(to, start, array.nbytes, api.memcpyDefault, stream.ptr)

    def capture(upload: Any, download: Any) -> Any:
        stream.begin_capture()
        try:
            upload()
            download()
        finally:
            graph = stream.end_capture()
        return lambda: graph.launch(stream)

    upload, download = partial(copy, on_gpu, source), partial(copy, result, on_gpu)
    cases = {
        "CuPy: memcpyAsync": (upload, download),
        "CuPy: set": (partial(array.set, pinned[0], stream), download),
        "CuPy: get": (upload, partial(array.get, stream, out=pinned[1], blocking=False)),
    }
    return {
        name: replay_delivers(partial(capture, *copies), pinned[0], device, pinned[1])
        for name, copies in cases.items()
    }


def with_torch(torch: Any, device: Any, worker: Any) -> dict[str, str]:
    tensor = torch.as_tensor(device, device="cuda")
    pageable = torch.empty_like(tensor, device="cpu")
    pinned, result = pageable.pin_memory(), pageable.pin_memory()
    kept = []  # a graph holds only addresses, so everything here must outlive it

    def trip(source: Any, mode: str = "global", before: Any = None, wait: bool = False) -> str:
        def capture() -> Any:
            kept.append(graph := torch.cuda.CUDAGraph())
            with torch.cuda.graph(graph, capture_error_mode=mode):
                tensor.zero_()  # so that no graph is empty
                kept.append(host := before(source) if before else source)
                tensor.copy_(host, non_blocking=not wait)
                result.copy_(tensor, non_blocking=True)
            return graph.replay

        with torch.cuda.stream(torch.cuda.current_stream()):  # a failed capture leaves another set
            return replay_delivers(capture, source.numpy(), device, result.numpy())

    def while_a_thread_pins(source: Any) -> Any:  # as a DataLoader's pinning thread does
        kept.append(job := worker.submit(pageable.pin_memory))
        job.exception()  # waits
        return source

    tensor.zero_()
    return {
        "PyTorch: pinned": trip(pinned),
        "PyTorch: pageable": trip(pageable),
        "PyTorch: pin_memory inside": trip(pageable, before=torch.Tensor.pin_memory),
        "PyTorch: other thread, thread_local": trip(pinned, "thread_local", while_a_thread_pins),
        "PyTorch: other thread, global": trip(pinned, "global", while_a_thread_pins),
        "PyTorch: blocking": trip(pinned, wait=True),
    }


def measure() -> dict[str, Any]:
    if cuda.get_current_device().compute_capability < (7, 0):
        return {"not_applicable": "Its delay kernel needs compute capability 7.0."}
    nbytes = 2**20
    device, pinned = cuda.device_array(nbytes, np.uint8), cuda.pinned_array((2, nbytes), np.uint8)
    facts: dict[str, Any] = {"array bytes": nbytes}
    with ThreadPoolExecutor(1) as worker, cuda.defer_cleanup():
        worker.submit(cuda.current_context).result()
        facts |= with_driver(device, pinned, np.ones_like(pinned), worker)
        if cupy := optional("cupy"):
            facts |= with_cupy(cupy, device, pinned)
        if torch := optional("torch"):
            facts |= with_torch(torch, device, worker)
    return {"facts": facts, "timings": []}


def check(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(result[0].name)
    return result[-1]


def optional(name: str) -> Any:
    """The library, if it is installed and can use the GPU."""
    with suppress(ImportError, RuntimeError):
        library = importlib.import_module(name)
        return library if library.cuda.is_available() else None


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
