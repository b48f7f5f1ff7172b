"""Allocate a pinned NumPy array quickly, at its exact size.

From Pagelocked, MIT licence. Needs NumPy and cuda-bindings.
"""

import math
import mmap
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from cuda.bindings import driver
from numpy.typing import DTypeLike

_HUGE_PAGE = 2 * 2**20
_PIECE = 16 * 2**20  # what one thread touches at a time
# Kept until they are unpinned. Unmapped sooner, their addresses could be reused while still pinned.
_mappings: dict[int, mmap.mmap] = {}


def pinned_empty(shape: int | Sequence[int], dtype: DTypeLike = np.float64) -> np.ndarray:
    """Like `np.empty`. The memory is freed with its last view, once the GPU is idle."""
    shape, element = np.broadcast_shapes(shape), np.empty(1, dtype)
    if element.dtype.hasobject:
        raise TypeError("An array of Python objects cannot be used on a GPU.")
    nbytes = math.prod(shape) * element.nbytes
    if not nbytes:
        return np.empty(shape, dtype)
    with _using(_callers_context()):
        mapping, offset = _map(nbytes)
        memory = np.frombuffer(mapping, np.uint8, nbytes, offset)  # the base of every view
        _touch(memory)
        address = memory.ctypes.data
        weakref.finalize(memory, _unpin, address).atexit = False
        _mappings[address] = mapping
        flags = driver.CU_MEMHOSTREGISTER_PORTABLE | driver.CU_MEMHOSTREGISTER_DEVICEMAP
        if error := driver.cuMemHostRegister(address, nbytes, flags)[0]:
            del memory, mapping  # a kept traceback must not keep the pages
            raise RuntimeError(
                f"CUDA refused to pin {nbytes:,} bytes: {error.name}. "
                "WSL and Windows limit pinned memory."
            )
    array: np.ndarray = np.ndarray(shape + element.shape[1:], element.dtype, memory)
    return array


def _map(nbytes: int) -> tuple[mmap.mmap, int]:
    """Private memory, and the offset in it at which huge pages start."""
    try:
        mapping = mmap.mmap(-1, nbytes + _HUGE_PAGE, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"Cannot allocate {nbytes:,} bytes: {error}") from error
    offset = -np.frombuffer(mapping, np.uint8).ctypes.data % _HUGE_PAGE
    if sys.platform == "linux":
        with suppress(OSError):  # a kernel without huge pages
            mapping.madvise(mmap.MADV_NOHUGEPAGE)  # a huge last page would round the size up
            mapping.madvise(mmap.MADV_HUGEPAGE, offset, nbytes - nbytes % _HUGE_PAGE)
    return mapping, offset


def _touch(memory: np.ndarray) -> None:
    """Linux clears each page when it is first written. The driver would do that on one core."""
    pieces = deque(memory[at : at + _PIECE : mmap.PAGESIZE] for at in range(0, memory.size, _PIECE))

    def work() -> None:
        with suppress(IndexError):
            while True:
                np.copyto(pieces.popleft(), 0)

    # Not a ThreadPoolExecutor: Ctrl-C inside its `submit` can leave one of its locks held.
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    helpers = []
    try:
        with suppress(RuntimeError):  # Python is exiting, or may start no more threads
            for _ in range(min(cores, len(pieces), 16) - 1):
                helper = threading.Thread(target=work, daemon=True)
                helper.start()
                helpers.append(helper)
        work()
    finally:
        pieces.clear()
        for helper in helpers:
            helper.join()


def _unpin(address: int) -> None:
    """It may run on any thread."""
    owner = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_CONTEXT
    error, context = driver.cuPointerGetAttribute(owner, address)
    if not error:  # else it was never pinned, its context is gone, or this is a forked child
        try:
            _wait_for_gpus(context)
        finally:
            with _using(context):
                driver.cuMemHostUnregister(address)
    _mappings.pop(address, None)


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
