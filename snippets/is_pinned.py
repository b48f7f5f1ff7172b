"""Is this array or CPU tensor in pinned memory?

From Pagelocked, MIT licence. Needs NumPy and cuda-bindings.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
from cuda.bindings import driver


def is_pinned(array: Any) -> bool:
    """True only if every byte is pinned, whichever library pinned it. Opens no context.

    A strided view must be pinned from its first element to its last. An empty array has no
    unpinned byte, so it counts as pinned.
    """
    memory = _as_numpy(array)
    if not memory.nbytes:
        return True
    try:
        error = driver.cuInit(0)[0]
    except RuntimeError:  # no driver is installed
        return False
    if error == driver.CUresult.CUDA_ERROR_NOT_INITIALIZED:
        raise RuntimeError("CUDA cannot be used after fork: start the process with 'spawn'.")
    return not error and _pinned_between(*_span(memory))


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
