"""Hand pinned memory to a kernel with no copy.

From Pagelocked, MIT licence. Needs NumPy, cuda-bindings and numba-cuda.
"""

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
from cuda.bindings import driver


def device_view(array: Any) -> Any:
    """A numba device array over the same memory, which it keeps alive. CuPy can wrap it too.

    It takes a NumPy array, or a tensor or JAX array on the CPU. A tensor's dtype that NumPy lacks
    becomes integers of the same width. Synchronise before the CPU touches what a kernel uses.
    """
    array = _as_numpy(array)
    if array.dtype.hasobject:
        raise TypeError("An array of Python objects cannot be used on a GPU.")
    is_native = array.dtype == array.dtype.newbyteorder("=")  # `isnative` skips array fields
    if not (is_native and array.flags.aligned):
        raise ValueError("A kernel needs aligned elements in native byte order: copy the array.")
    if array.size and any(n > 1 and not s for n, s in zip(array.shape, array.strides, strict=True)):
        raise ValueError("A broadcast array cannot be viewed: view the array that it repeats.")
    with _using(_callers_context()):
        from numba import cuda

        if not array.nbytes:
            return cuda.device_array(array.shape, array.dtype)
        start, stop = _span(array)
        if not _pinned_between(start, stop):
            raise ValueError("The array is not pinned: allocate it pinned, or pin it in place.")
        # On some platforms a GPU sees registered memory at another address.
        pointer = _check(driver.cuMemHostGetDevicePointer(array.ctypes.data, 0))
        memory = cuda.MemoryPointer(cuda.current_context(), pointer, stop - start, owner=array)
        return _view_class()(array.shape, array.strides, array.dtype, gpu_data=memory)


@functools.cache
def _view_class() -> Any:
    from numba.cuda.cudadrv.devicearray import DeviceNDArray

    class PinnedView(DeviceNDArray):  # type: ignore[misc]
        """Refuses to be used once unpinned: a kernel would fault, and ruin the whole context."""

        @property
        def __cuda_memory__(self) -> bool:  # numba asks this before every launch and copy
            if self.size and not _pinned_between(*_span(self.gpu_data.owner)):
                raise RuntimeError("This view's array is no longer pinned.")
            return True

        @property
        def __cuda_array_interface__(self) -> Any:
            return self.__cuda_memory__ and super().__cuda_array_interface__

        def __getitem__(self, index: Any) -> Any:
            return DeviceNDArray.__getitem__(self._forwards(), index)

        def __setitem__(self, index: Any, value: Any) -> None:
            DeviceNDArray.__setitem__(self._forwards(), index, value)

        def _forwards(self) -> Any:
            if any(step < 0 for step in self.strides):  # numba would select the wrong elements
                raise ValueError("A reversed view cannot be indexed: slice the NumPy array first.")
            return self

    return PinnedView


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
