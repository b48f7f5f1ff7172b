"""Pin an existing array or CPU tensor in place, for the length of a `with` block.

From Pagelocked, MIT licence. Needs NumPy and cuda-bindings.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
from cuda.bindings import driver


@dataclass(eq=False)
class _Range:
    start: int
    stop: int
    arrays: list[np.ndarray]  # their memory must live for as long as it is pinned
    blocks: set[object]  # the `with` blocks that are using it


_Array = TypeVar("_Array")
_ranges: list[_Range] = []
_lock = threading.RLock()


@contextmanager
def pin(array: _Array) -> Iterator[_Array]:
    """Leaving the block waits for the GPU, then unpins whatever no other block is using.

    Blocks may nest and overlap, on any thread. Memory that other code pinned is left as it is.
    """
    memory = _as_numpy(array)
    if memory.dtype.hasobject:
        raise TypeError("An array of Python objects cannot be used on a GPU.")
    context, block = _callers_context(), object()
    try:
        if memory.nbytes:
            with _lock, _using(context):
                _enter(memory, block)
        yield array
    finally:
        _leave(context, block)


def _enter(array: np.ndarray, block: object) -> None:
    start, stop = _span(array)
    touched = [each for each in _ranges if each.start < stop and start < each.stop]
    if touched and touched[0].start <= start and stop <= touched[0].stop:
        touched[0].blocks.add(block)
    elif touched or not _pinned_between(start, stop):
        _merge([_Range(start, stop, [array], {block}), *touched])


def _merge(parts: list[_Range]) -> None:
    """CUDA refuses a copy that spans two registrations, so overlapping ones become one."""
    whole = _Range(
        min(part.start for part in parts),
        max(part.stop for part in parts),
        [array for part in parts for array in part.arrays],
        {block for part in parts for block in part.blocks},
    )
    if earlier := parts[1:]:
        _wait_for_gpus(_callers_context())
    try:
        for part in earlier:
            if error := _unregister(part):
                raise RuntimeError(f"CUDA refused to unpin an overlapping block: {error.name}.")
        _register(whole)
    except BaseException:
        if whole not in _ranges:
            for part in earlier:
                if part not in _ranges:
                    _register(part)
        raise


def _register(part: _Range) -> None:
    flags = driver.CU_MEMHOSTREGISTER_PORTABLE | driver.CU_MEMHOSTREGISTER_DEVICEMAP
    size, error = part.stop - part.start, None
    try:
        _ranges.append(part)  # first, so that Ctrl-C during the slow call cannot orphan the pin
        error = driver.cuMemHostRegister(part.start, size, flags)[0]
        if error and not any(array.flags.writeable for array in part.arrays):
            flags |= driver.CU_MEMHOSTREGISTER_READ_ONLY
            error = driver.cuMemHostRegister(part.start, size, flags)[0]
    finally:
        if error:
            _ranges.remove(part)
    if error == driver.CUresult.CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED:
        raise RuntimeError("Other code has pinned a part of this array: pin all of it there.")
    if error:
        raise RuntimeError(
            f"CUDA refused to pin {size:,} bytes: {error.name}. WSL and Windows limit pinned "
            "memory, confidential computing forbids pinning in place, and Linux does not pin a "
            "file on disk that is mapped for writing."
        )


def _unregister(part: _Range) -> Any:
    """Gives the driver's error if the range is still pinned. It is then kept, with its arrays."""
    kind, error = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, None
    try:
        error = driver.cuMemHostUnregister(part.start)[0]
        if error and driver.cuPointerGetAttribute(kind, part.start)[0]:
            error = None  # other code unpinned it, or its context is gone
    finally:
        if not error:
            _ranges.remove(part)
    return error


def _leave(context: Any, block: object) -> None:
    if driver.cuCtxGetCurrent()[0]:  # a forked child, where CUDA no longer works
        return
    try:
        _wait_for_gpus(context)
    finally:
        with _lock, _using(context):
            for part in _ranges.copy():
                part.blocks.discard(block)
                if not part.blocks and part in _ranges:  # also any that failed to unpin before
                    _unregister(part)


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


def _span(array: np.ndarray) -> tuple[int, int]:
    """The address of the lowest byte, and the one past the highest."""
    reach = [(length - 1) * step for length, step in zip(array.shape, array.strides, strict=True)]
    start = array.ctypes.data + sum(each for each in reach if each < 0)
    return start, start + sum(map(abs, reach)) + array.itemsize


def _pinned_between(start: int, stop: int) -> bool:
    """The driver answers for one address, so walk from each pinned range to the next."""
    names = [
        driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_RANGE_SIZE,
    ]
    while start < stop:
        kind, first, size = _check(driver.cuPointerGetAttributes(len(names), names, start))
        if kind != driver.CUmemorytype.CU_MEMORYTYPE_HOST:
            return False
        pinned = range(int(first), int(first) + size)  # on WSL, it may be in the GPU's addresses
        if (address := start if start in pinned else _device_address(start)) not in pinned:
            return False
        start += pinned.stop - address
    return True


def _device_address(address: int) -> int:
    """In the context that pinned it, since this thread may have none. Zero if it is not mapped."""
    owner = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_CONTEXT
    with _using(_check(driver.cuPointerGetAttribute(owner, address))):
        return int(driver.cuMemHostGetDevicePointer(address, 0)[1] or 0)


def _wait_for_gpus(context: Any) -> None:
    """Any of them may be copying. A failed kernel is left for its own caller to hear of."""
    for each in [context, *_open_contexts()]:
        with _using(each):
            driver.cuCtxSynchronize()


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
