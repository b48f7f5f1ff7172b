"""Stream an array through a kernel, with uploads, kernels and downloads overlapped.

From Pagelocked, MIT licence. Needs NumPy, cuda-bindings and numba-cuda.
"""

import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
from cuda.bindings import driver

_CHUNK_BYTES = 16 * 2**20
_SLOTS = 4  # one uploading, one in the kernel, one downloading, and a spare
_ALIGNMENT = 256  # that of an allocation of its own
_Array = TypeVar("_Array")


def pipeline(
    launch: Callable[[Any, Any, Any], object],
    source: Any,
    out: _Array,
    *,
    chunk_bytes: int | None = None,
) -> _Array:
    """Calls `launch(chunk_in, chunk_out, stream)` on each run of rows, and returns `out`, filled.

    The chunks are numba device arrays. `launch` must queue its work on `stream`, a numba stream,
    and write all of `chunk_out`. Kernels run in order. Copies overlap only from pinned memory.
    """
    if np.ma.isMaskedArray(source) or np.ma.isMaskedArray(out):
        raise TypeError("Each end must be a NumPy array, not MaskedArray: its mask would be lost.")
    ends = _as_numpy(source, "source"), _as_numpy(out, "out")
    _check_ends(*ends)
    rows = _rows_per_chunk(*ends, _CHUNK_BYTES if chunk_bytes is None else chunk_bytes)
    if len(ends[0]):
        if not isinstance(out, np.ndarray):  # a tensor: autograd must know that it changes
            sys.modules["torch"].autograd.graph.increment_version(out)
        with _using(_callers_context()):
            _run(launch, *ends, rows)
    return out


def _check_ends(source: np.ndarray, out: np.ndarray) -> None:
    for name, array in [("source", source), ("out", out)]:
        if array.dtype.hasobject:
            raise TypeError("An array of Python objects cannot be used on a GPU.")
        is_native = array.dtype == array.dtype.newbyteorder("=")  # `isnative` skips array fields
        if not (array.ndim and array.flags["C_CONTIGUOUS"] and is_native):
            raise ValueError(f"`{name}` must have rows, in C order and native byte order.")
    if len(source) != len(out):
        raise ValueError(f"`source` has {len(source)} rows, and `out` has {len(out)}.")
    if not out.flags.writeable:
        raise ValueError("`out` is read-only.")
    if _skips_bytes(out.dtype):
        raise ValueError("`out` has gaps between its fields, which would be overwritten.")
    in_place = (source.ctypes.data, source.nbytes) == (out.ctypes.data, out.nbytes)
    if np.may_share_memory(source, out) and not in_place:
        raise ValueError("`source` and `out` overlap without being the same memory.")


def _skips_bytes(dtype: np.dtype) -> bool:
    """What looks like padding may be the other fields of a view such as `records[["x"]]`."""
    names = dtype.names
    return names is not None and sum(dtype[name].itemsize for name in names) < dtype.itemsize


def _rows_per_chunk(source: np.ndarray, out: np.ndarray, chunk_bytes: int) -> int:
    if operator.index(chunk_bytes) < 1:
        raise ValueError(f"`chunk_bytes` must be at least 1, not {chunk_bytes}.")
    row_bytes = max(source.nbytes, out.nbytes) // max(len(source), 1)
    return max(1, min(len(source), int(chunk_bytes) // max(row_bytes, 1)))


def _run(launch: Callable[..., object], source: np.ndarray, out: np.ndarray, rows: int) -> None:
    from numba import cuda

    starts = range(0, len(source), rows)
    up, compute, down = cuda.stream(), cuda.stream(), cuda.stream()
    with ExitStack() as cleanup:

        def event() -> Any:
            made = _check(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
            cleanup.callback(driver.cuEventDestroy, made)
            return made

        def hand_over(earlier: Any, later: Any) -> None:
            _check(driver.cuEventRecord(baton, int(earlier)))
            _check(driver.cuStreamWaitEvent(int(later), baton, 0))

        baton = event()
        buffers = _device_arrays_like([source[:rows], out[:rows]] * len(starts[:_SLOTS]))
        slots = [(*buffers[at : at + 2], event()) for at in range(0, len(buffers), 2)]
        _check(driver.cuCtxSynchronize())  # earlier work may still be using either end
        try:
            for index, start in enumerate(starts):
                host_in, host_out = source[start : start + rows], out[start : start + rows]
                chunk_in, chunk_out, emptied = slots[index % _SLOTS]
                if len(host_in) < rows:
                    chunk_in, chunk_out = chunk_in[: len(host_in)], chunk_out[: len(host_in)]
                _check(driver.cuStreamWaitEvent(int(up), emptied, 0))
                _queue_copy(_address(chunk_in), host_in.ctypes.data, host_in.nbytes, up)
                hand_over(up, compute)
                launch(chunk_in, chunk_out, compute)
                hand_over(compute, down)
                _queue_copy(host_out.ctypes.data, _address(chunk_out), host_out.nbytes, down)
                _check(driver.cuEventRecord(emptied, int(down)))
        finally:
            finished = driver.cuCtxSynchronize()  # no copy may outlive the call, even on error
        _check(finished)


def _device_arrays_like(hosts: list[np.ndarray]) -> list[Any]:
    """In one allocation, since each takes about as long as copying a chunk."""
    from numba import cuda

    *offsets, total = accumulate((a.nbytes + -a.nbytes % _ALIGNMENT for a in hosts), initial=0)
    memory, arrays = cuda.device_array(total, np.uint8), []
    for host, offset in zip(hosts, offsets, strict=True):
        # The dtype itself, since its string omits a struct's fields.
        layout = {"shape": host.shape, "typestr": host.dtype, "version": 3}
        data = _address(memory) + offset, False
        arrays.append(cuda.from_cuda_array_interface({**layout, "data": data}, owner=memory))
    return arrays


def _queue_copy(to: int, origin: int, nbytes: int, stream: Any) -> None:
    result = driver.cuMemcpyAsync(to, origin, nbytes, int(stream)) if nbytes else (0,)
    if result[0] == driver.CUresult.CUDA_ERROR_INVALID_VALUE:
        raise RuntimeError("CUDA refused a copy: pin each array whole, or not at all.")
    _check(result)


def _address(chunk: Any) -> int:
    return int(chunk.__cuda_array_interface__["data"][0])


def _as_numpy(array: Any, name: str = "array") -> np.ndarray:
    """A view that keeps the memory alive. A tensor's dtype that NumPy lacks becomes integers."""
    if isinstance(array, np.ndarray):
        return np.asarray(array)
    kind, jax, torch = type(array).__name__, sys.modules.get("jax"), sys.modules.get("torch")
    if jax and isinstance(array, jax.Array):
        if [device.platform for device in array.devices()] == ["cpu"]:
            view = np.asarray(array)
            if not view.size or view.ctypes.data == array.unsafe_buffer_pointer():
                return view
        kind = "a JAX array on a GPU, in shards, or with elements smaller than a byte"
    elif torch and isinstance(array, torch.Tensor):
        if array.is_conj() or array.is_neg():  # its memory holds other values than it shows
            raise TypeError(f"`{name}` is a lazy view: call resolve_conj() and resolve_neg().")
        with suppress(RuntimeError, TypeError, ValueError):  # it has no plain memory
            storage, size = array.untyped_storage(), array.element_size()
            if array.is_cpu and not array.is_quantized and (storage.data_ptr() or not array.nbytes):
                # Not `array.numpy()`, after which the storage can never be resized.
                layout = dict(shape=(storage.nbytes(),), typestr="u1", data=(storage.data_ptr(), 0))
                memory = np.asarray(SimpleNamespace(__array_interface__=layout, owner=storage))
                dtype = getattr(np, str(array.dtype).removeprefix("torch."), f"i{size}")
                start = size * array.storage_offset() if array.nbytes else 0
                strides = [size * step for step in array.stride()]
                return np.ndarray(array.shape, dtype, memory, start, strides)
        kind = "a GPU, meta, sparse, quantised or wrapper tensor"
    raise TypeError(f"`{name}` must be a NumPy array, or a CPU tensor or JAX array, not {kind}.")


def _callers_context() -> Any:
    """This thread's; else that of a GPU which the process already uses; else GPU 0's."""
    error, context = driver.cuCtxGetCurrent()
    if not error and int(context):
        return context
    error = driver.cuInit(0)[0]
    if error == driver.CUresult.CUDA_ERROR_NOT_INITIALIZED:
        raise RuntimeError("CUDA cannot be used after fork: start the process with 'spawn'.")
    _check((error,))
    return (_open_contexts() or [_check(driver.cuDevicePrimaryCtxRetain(0))])[0]


def _open_contexts() -> list[Any]:
    """The primary contexts that are in use. Their users keep them alive, so none is held here."""
    contexts = []
    for gpu in range(_check(driver.cuDeviceGetCount())):
        if _check(driver.cuDevicePrimaryCtxGetState(gpu)):
            contexts.append(_check(driver.cuDevicePrimaryCtxRetain(gpu)))
            driver.cuDevicePrimaryCtxRelease(gpu)
    return contexts


@contextmanager
def _using(context: Any) -> Iterator[None]:
    _check(driver.cuCtxPushCurrent(context))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


def _check(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"CUDA reported {result[0].name}.")
    return result[-1]
