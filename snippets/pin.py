"""Pin an existing NumPy array in place, for the length of a `with` block.

From Pagelocked, MIT licence. Needs NumPy and cuda-bindings.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from cuda.bindings import driver


@dataclass(eq=False)
class _Range:
    start: int
    stop: int
    arrays: list[np.ndarray]  # their memory must live for as long as it is pinned
    blocks: set[object]  # the `with` blocks that are using it


_ranges: list[_Range] = []
_lock = threading.RLock()


@contextmanager
def pin(array: np.ndarray) -> Iterator[np.ndarray]:
    """Leaving the block waits for the GPU, then unpins whatever no other block is using.

    Blocks may nest and overlap, on any thread. Memory that other code pinned is left as it is.
    """
    if not isinstance(array, np.ndarray):
        raise TypeError(f"Expected a NumPy array, not {type(array).__name__}.")
    if array.dtype.hasobject:
        raise TypeError("An array of Python objects cannot be used on a GPU.")
    context, block = _callers_context(), object()
    try:
        if array.nbytes:
            with _lock, _using(context):
                _enter(np.asarray(array), block)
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
            _unregister(part)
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
            "memory, and Linux does not pin a file on disk that is mapped for writing."
        )


def _unregister(part: _Range) -> None:
    try:
        driver.cuMemHostUnregister(part.start)
    finally:
        _ranges.remove(part)


def _leave(context: Any, block: object) -> None:
    if driver.cuCtxGetCurrent()[0]:  # a forked child, where CUDA no longer works
        return
    try:
        _wait_for_gpus(context)
    finally:
        with _lock, _using(context):
            for part in [each for each in _ranges if block in each.blocks]:
                part.blocks.remove(block)
                if not part.blocks:
                    _unregister(part)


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
        if kind != driver.CUmemorytype.CU_MEMORYTYPE_HOST or int(first) + size <= start:
            return False
        start = int(first) + size
    return True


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
    gpus = range(_check(driver.cuDeviceGetCount()))
    in_use = [gpu for gpu in gpus if _check(driver.cuDevicePrimaryCtxGetState(gpu))]
    return [_check(driver.cuDevicePrimaryCtxRetain(gpu)) for gpu in in_use]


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
