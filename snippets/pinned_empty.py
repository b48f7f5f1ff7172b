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
from types import SimpleNamespace
from typing import Any

import numpy as np
from cuda.bindings import driver
from numpy.typing import DTypeLike

_HUGE_PAGE = 2 * 2**20
_PIECE = 16 * 2**20  # what one thread touches at a time
# Kept until they are unpinned. Unmapped sooner, their addresses could be reused while still pinned.
_mappings: dict[int, mmap.mmap] = {}
_Block = tuple[int, Any]  # an address, and the driver's ID for it if the driver allocated it
_unfreed: deque[_Block] = deque()


def pinned_empty(shape: int | Sequence[int], dtype: DTypeLike = np.float64) -> np.ndarray:
    """Like `np.empty`. The memory is freed with its last view, once the GPU is idle."""
    shape, element = np.broadcast_shapes(shape), np.empty(1, dtype)
    if element.dtype.hasobject:
        raise TypeError("An array of Python objects cannot be used on a GPU.")
    nbytes = math.prod(shape) * element.nbytes
    if not nbytes:
        return np.empty(shape, dtype)
    _free()
    with _using(_callers_context()):
        error, memory = _map_and_register(nbytes)
        if error.name in ("CUDA_ERROR_NOT_SUPPORTED", "CUDA_ERROR_NOT_PERMITTED"):
            error, memory = _allocate(nbytes)  # as confidential computing demands
    if error:
        raise RuntimeError(
            f"CUDA refused to pin {nbytes:,} bytes: {error.name}. "
            "WSL and Windows limit pinned memory."
        )
    array: np.ndarray = np.ndarray(shape + element.shape[1:], element.dtype, memory)
    return array


def _map_and_register(nbytes: int) -> tuple[Any, np.ndarray | None]:
    """The driver's verdict, and the base of every view."""
    mapping, offset = _map(nbytes)
    memory = np.frombuffer(mapping, np.uint8, nbytes, offset)
    _touch(memory)
    address = memory.ctypes.data
    weakref.finalize(memory, _free, (address, None)).atexit = False
    _mappings[address] = mapping
    flags = driver.CU_MEMHOSTREGISTER_PORTABLE | driver.CU_MEMHOSTREGISTER_DEVICEMAP
    error = driver.cuMemHostRegister(address, nbytes, flags)[0]
    return error, None if error else memory


def _allocate(nbytes: int) -> tuple[Any, np.ndarray | None]:
    flags = driver.CU_MEMHOSTALLOC_PORTABLE | driver.CU_MEMHOSTALLOC_DEVICEMAP
    error, address = driver.cuMemHostAlloc(nbytes, flags)
    if error:
        return error, None
    layout = dict(shape=(nbytes,), typestr="u1", data=(int(address), 0))
    memory = np.asarray(SimpleNamespace(__array_interface__=layout))
    weakref.finalize(memory, _free, (int(address), _buffer_id(address))).atexit = False
    return error, memory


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


def _free(*dropped: _Block) -> None:
    """These, and any that CUDA refused to free before. It may run on any thread."""
    blocks = list(dropped)
    with suppress(IndexError):
        while True:
            blocks.append(_unfreed.popleft())
    _unfreed.extend([block for block in blocks if not _unpin(*block)])


def _unpin(address: int, buffer_id: Any) -> bool:
    """Either call waits for the GPU by itself. A synchronise would ruin a graph's capture."""
    if buffer_id and buffer_id != _buffer_id(address):
        return True  # a reset of its context freed it, and the address may be another's by now
    owner = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_CONTEXT
    error, context = driver.cuPointerGetAttribute(owner, address)
    if not error:  # else it was never pinned, its context is gone, or this is a forked child
        with _using(context):
            relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            error, mode = driver.cuThreadExchangeStreamCaptureMode(relaxed)
            if error:
                return False
            try:
                if (driver.cuMemFreeHost if buffer_id else driver.cuMemHostUnregister)(address)[0]:
                    return False
            finally:
                driver.cuThreadExchangeStreamCaptureMode(mode)
    if not buffer_id:
        _mappings.pop(address, None)
    return True


def _buffer_id(address: int) -> Any:
    name = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_BUFFER_ID
    return driver.cuPointerGetAttribute(name, address)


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
