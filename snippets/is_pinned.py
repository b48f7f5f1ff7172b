"""Is this NumPy array in pinned memory?

From Pagelocked, MIT licence. Needs NumPy and cuda-bindings.
"""

from typing import Any

import numpy as np
from cuda.bindings import driver


def is_pinned(array: np.ndarray) -> bool:
    """True only if every byte is pinned, whichever library pinned it. Opens no context.

    A strided view must be pinned from its first element to its last. An empty array has no
    unpinned byte, so it counts as pinned.
    """
    if not isinstance(array, np.ndarray):
        raise TypeError(f"Expected a NumPy array, not {type(array).__name__}.")
    if not array.nbytes:
        return True
    try:
        error = driver.cuInit(0)[0]
    except RuntimeError:  # no driver is installed
        return False
    if error == driver.CUresult.CUDA_ERROR_NOT_INITIALIZED:
        raise RuntimeError("CUDA cannot be used after fork: start the process with 'spawn'.")
    return not error and _pinned_between(*_span(np.asarray(array)))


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


def _check(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"CUDA reported {result[0].name}.")
    return result[-1]
