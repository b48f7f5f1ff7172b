"""Copy large NumPy arrays to and from the GPU several times as fast as a plain copy.

CUDA passes an ordinary array through a pinned buffer on one core. This shares that work among
threads. A device array is anything with `__cuda_array_interface__`: numba, CuPy or PyTorch.

From Pagelocked, MIT licence. Needs NumPy and cuda-bindings, and numba-cuda for `upload(host)`.
"""

import ctypes
import functools
import mmap
import operator
import os
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver

_KiB, _MiB = 2**10, 2**20
_CHUNK = 2 * _MiB  # with less, threads queue up for the driver
_MAX_THREADS = 16
_MADV_WIPEONFORK = 18
_OWNER = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_CONTEXT
_GPU = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
_DEFAULT_STREAM = driver.CUstream(0)


class _Way(NamedTuple):
    """A direction, and the size and cores from which threads share the copy."""

    upward: bool
    least_bytes: int
    least_cores: int


_UP = _Way(upward=True, least_bytes=8 * _MiB, least_cores=2)
_DOWN = _Way(upward=False, least_bytes=16 * _MiB, least_cores=4)
_DOWN_TO_NEW = _DOWN._replace(least_cores=2)  # page faults give threads more to share


def upload(host: Any, out: Any = None, *, threads: int | None = None) -> Any:
    """Copies `host` into the device array `out`, or a new numba one, and returns that, complete."""
    if threads is not None:
        _check_threads(threads)
    if type(host) is not np.ndarray:
        if np.ma.isMaskedArray(host):
            raise TypeError("The mask would be lost: upload `host.filled()`.")
        if not isinstance(host, np.ndarray) and hasattr(host, "__cuda_array_interface__"):
            raise TypeError("`host` is already on the GPU.")
        host = np.asarray(host)
    if host.dtype.hasobject:
        raise TypeError("An array of Python objects cannot be used on a GPU.")
    if not host.dtype.isnative:
        host = host.astype(host.dtype.newbyteorder("="))
    if out is None:
        with _using(_callers_context()):
            return _upload_to_new(host, threads)
    device = _DeviceArray(out, "out")
    device.check_match(host, device.read_only)
    ordered = host.transpose(device.axes) if device.axes else host
    _copy(np.ascontiguousarray(ordered), device, _UP, threads)
    return out


def download(device: Any, out: np.ndarray | None = None, *, threads: int | None = None) -> Any:
    """Copies `device` into the NumPy array `out`, or a new one, and returns that, complete."""
    if threads is not None:
        _check_threads(threads)
    source, way = _DeviceArray(device, "device"), _DOWN_TO_NEW if out is None else _DOWN
    if out is None:
        out = np.empty(source.shape, source.dtype, "F" if source.axes else "C")
    elif not isinstance(out, np.ndarray) or (hasattr(out, "mask") and np.ma.isMaskedArray(out)):
        raise TypeError(f"`out` must be a NumPy array, not {type(out).__name__}.")
    host = np.asarray(out)
    source.check_match(host, not host.flags.writeable)
    ordered = host.transpose(source.axes) if source.axes else host
    if ordered.flags.c_contiguous and not (way is _DOWN and _skips_bytes(host.dtype)):
        _copy(ordered, source, way, threads)
    else:
        _copy(packed := np.empty(ordered.shape, ordered.dtype), source, way, threads)
        ordered[...] = packed
    return out


def release() -> None:
    """Frees the staging memory and stops the threads. A later transfer starts them again."""
    for buffer in (_small, _staging):
        if buffer.pid == os.getpid():  # a forked child has nothing to free, and may find it locked
            with buffer.lock:
                buffer.close()
    _Buffer.refused = False


class _DeviceArray:
    """What `__cuda_array_interface__` says, checked."""

    def __init__(self, array: Any, name: str) -> None:
        interface = getattr(array, "__cuda_array_interface__", None)
        if interface is None:
            raise TypeError(f"`{name}` must be an array on the GPU, not {type(array).__name__}.")
        self.address, self.read_only = interface["data"]
        self.shape, self.stream = tuple(interface["shape"]), interface.get("stream")
        self.dtype: Any = getattr(array, "dtype", None)  # numba's interface omits a struct's fields
        if not isinstance(self.dtype, np.dtype):
            self.dtype = np.dtype(interface["typestr"])
            if self.dtype.kind == "V" and len(interface.get("descr", "")) > 1:
                self.dtype = np.dtype(interface["descr"])
            elif self.dtype.kind == "V":
                kind = getattr(array, "dtype", self.dtype)
                raise TypeError(f"NumPy has no {kind}: convert `{name}`, or view it as integers.")
        if self.dtype.hasobject or interface.get("mask") is not None:
            raise TypeError(f"`{name}` holds Python objects or a mask, which cannot be copied.")
        if hasattr(array, "is_conj") and (array.is_conj() or array.is_neg()):
            raise ValueError(f"`{name}` is a lazy view: call .resolve_conj().resolve_neg() on it.")
        strides = interface.get("strides")
        if not strides and 0 in getattr(array, "strides", ()):
            strides = array.strides  # numba's interface calls a broadcast array contiguous
        self.axes = _memory_order(self.shape, strides, self.dtype.itemsize) if strides else None

    def check_match(self, host: np.ndarray, read_only: bool) -> None:
        if host.shape != self.shape or host.dtype != self.dtype:
            raise ValueError(
                f"`out` does not match: the host array is {host.dtype} of shape {host.shape}, "
                f"and the device array is {self.dtype} of shape {self.shape}."
            )
        if read_only:
            raise ValueError("`out` is read-only.")


def _memory_order(shape: tuple[int, ...], strides: Any, itemsize: int) -> list[int] | None:
    """The axes from slowest to fastest, or None for C order. Refuses gaps and repeats."""
    if _is_packed(range(len(shape)), shape, strides, itemsize) or 0 in shape:
        return None
    axes = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    if not _is_packed(axes, shape, strides, itemsize):
        raise ValueError("The device array is strided, reversed or broadcast: make it contiguous.")
    return axes


def _is_packed(axes: Any, shape: tuple[int, ...], strides: Any, step: int) -> bool:
    for axis in axes[::-1]:
        if strides[axis] != step and shape[axis] > 1:
            return False
        step *= shape[axis]
    return True


def _skips_bytes(dtype: np.dtype) -> bool:
    """What looks like padding may be the other fields of a view such as `records[["x"]]`."""
    names = dtype.names
    return names is not None and sum(dtype[name].itemsize for name in names) < dtype.itemsize


def _check_threads(threads: int) -> None:
    if operator.index(threads) < 1:
        raise ValueError(f"`threads` must be at least 1, not {threads}.")


def _upload_to_new(host: np.ndarray, threads: int | None) -> Any:
    from numba import cuda

    order: Any = "F" if host.flags.fnc else "C"
    host, made = np.asarray(host, order=order), []

    def allocate() -> int:
        made.append(cuda.device_array(host.shape, host.dtype, order=order))
        return int(made[0].__cuda_array_interface__["data"][0])

    # Allocating takes as long as filling a slot, so the threads start on theirs meanwhile.
    if (lanes := _count_lanes(host, _UP, threads)) > 1:
        _check(driver.cuCtxSynchronize())
        if _staging.run(_Job(host.ctypes.data, 0, host.nbytes, True, lanes), allocate):
            return made[0]
    return upload(host, cuda.device_array(host.shape, host.dtype, order=order), threads=1)


def _copy(host: np.ndarray, device: _DeviceArray, way: _Way, threads: int | None) -> None:
    """In the context that owns the device array, whichever is current."""
    if not host.nbytes:
        return
    error, context = driver.cuPointerGetAttribute(_OWNER, device.address)
    if not error and context == driver.cuCtxGetCurrent()[1] and int(context):
        return _copy_here(host, device, way, threads)
    if error or not int(context):  # memory from a pool belongs to a GPU, not to a context
        _callers_context()  # explains a fork
        gpu = _check(driver.cuPointerGetAttribute(_GPU, device.address))
        context = _check(driver.cuDevicePrimaryCtxRetain(gpu))
    with _using(context):
        _copy_here(host, device, way, threads)


def _copy_here(host: np.ndarray, device: _DeviceArray, way: _Way, threads: int | None) -> None:
    # 0 to 2 are default streams, which CuPy names even if another stream did the writing.
    if device.stream is None or device.stream <= 2:
        stream, waited = _DEFAULT_STREAM, driver.cuCtxSynchronize()
    else:
        stream, waited = device.stream, driver.cuStreamSynchronize(device.stream)
    _check(waited)
    nbytes = host.nbytes
    if way.upward and 32 * _KiB < nbytes <= 64 * _KiB:  # here a pinned slot beats a plain copy
        with _small.lock:
            if _small.memory is None:
                _small.open()
            if _small.memory is not None:
                _small.memory[:nbytes] = host.ravel().view(np.uint8)
                _check(_copy_once(device.address, _small.address, nbytes, stream))
                return
    address, lanes = host.ctypes.data, _count_lanes(host, way, threads)
    if lanes > 1 and _staging.run(_Job(address, device.address, nbytes, way.upward, lanes)):
        return
    to, origin = (device.address, address) if way.upward else (address, device.address)
    result = _copy_once(to, origin, nbytes, stream)
    if not (result[0] and _is_pinned(address)):
        _check(result)
    elif way.upward:  # CUDA refuses an array that starts in pinned memory and runs past its end
        _copy_here(host.copy(), device, way, threads)
    else:
        _copy_here(unpinned := np.empty_like(host), device, way, threads)
        host[...] = unpinned


def _copy_once(to: int, origin: int, nbytes: int, stream: Any) -> Any:
    try:
        queued = driver.cuMemcpyAsync(to, origin, nbytes, stream)
    finally:
        finished = driver.cuStreamSynchronize(stream)
    return queued if queued[0] else finished


def _count_lanes(host: np.ndarray, way: _Way, threads: int | None) -> int:
    """How many threads should share this copy. One means a plain driver call."""
    if host.nbytes < way.least_bytes or _is_pinned(host.ctypes.data):
        return 1
    if threads is not None:
        return min(threads, _MAX_THREADS)
    cores = _usable_cores()
    # Many more than ten get in each other's way, and can halve the speed.
    return 1 if cores < way.least_cores else min(cores, 10 if host.nbytes < 128 * _MiB else 12)


class _Job:
    """One staged copy. Each lane is a thread that takes chunks from the queue until it is empty."""

    def __init__(self, host: int, device: int, nbytes: int, upward: bool, lanes: int) -> None:
        self.host, self.device, self.nbytes, self.upward = host, device, nbytes, upward
        # Chunks end where huge pages do, so that no two threads fault on one page of a new array.
        self.queue = deque(range(-(host % _CHUNK), nbytes, _CHUNK))
        self.busy = [threading.Lock() for _ in range(min(lanes, len(self.queue)))]
        self.errors: list[BaseException] = []
        self.allocated: SimpleQueue[None] = SimpleQueue()  # waited for while `device` is 0

    def work(self, lane: int, context: Any, staging: int) -> None:
        with self.busy[lane]:
            if not self.queue:  # woken too late: the call may have returned
                return
            slots = staging + 2 * lane * _CHUNK, staging + (2 * lane + 1) * _CHUNK
            try:
                _check(driver.cuCtxSetCurrent(context))
                with _new_stream() as stream:
                    (self._send if self.upward else self._receive)(stream, *slots)
            except BaseException as error:
                self.queue.clear()
                self.errors.append(error)

    def stop(self) -> None:
        """Returns only when no thread is copying, however often Ctrl-C is pressed."""
        while True:
            try:
                self.queue.clear()
                self.allocated.put(None)
                for lock in self.busy:
                    with lock:
                        pass
                if self.errors:  # an interrupted lane may have left a copy in flight
                    driver.cuCtxSynchronize()
                return
            except BaseException as error:
                self.errors.append(error)

    def _chunks(self) -> Iterator[tuple[int, int]]:
        with suppress(IndexError):
            while True:
                at = self.queue.popleft()
                yield max(at, 0), min(at + _CHUNK, self.nbytes) - max(at, 0)

    def _send(self, stream: Any, slot: int, other: int) -> None:
        for at, size in self._chunks():
            ctypes.memmove(slot, self.host + at, size)  # while `other` is on the wire
            if not self.device:
                self.allocated.put(self.allocated.get())  # and pass the word on
            if not self.device:  # allocating failed
                return
            _check(driver.cuStreamSynchronize(stream))
            _check(driver.cuMemcpyHtoDAsync(self.device + at, slot, size, stream))
            slot, other = other, slot
        _check(driver.cuStreamSynchronize(stream))

    def _receive(self, stream: Any, slot: int, other: int) -> None:
        arrived = self.host, other, 0
        for at, size in self._chunks():
            _check(driver.cuMemcpyDtoHAsync(slot, self.device + at, size, stream))
            ctypes.memmove(*arrived)  # while `slot` is on the wire
            _check(driver.cuStreamSynchronize(stream))
            arrived, slot, other = (self.host + at, slot, size), other, slot
        ctypes.memmove(*arrived)


@contextmanager
def _new_stream() -> Iterator[Any]:
    """It runs after the default stream's work, as an ordinary copy would."""
    # Not the per-thread stream: once one exists, a forked child crashes at exit.
    stream = _check(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_DEFAULT))
    try:
        yield stream
    finally:
        driver.cuStreamDestroy(stream)


class _Buffer:
    """Pinned memory for every GPU, and for whoever holds the lock. Allocated on first use."""

    refused = False

    def __init__(self, size: int) -> None:
        self.size, self.lock, self.pid, self.address = size, threading.Lock(), 0, 0
        self.memory: np.ndarray | None = None

    def open(self) -> bool:
        if _Buffer.refused:
            return False
        if self.memory is None:
            mapping = mmap.mmap(-1, self.size + _CHUNK, access=mmap.ACCESS_COPY)
            if sys.platform == "linux":
                # Sharing these pages with a forked child could part them from the GPU's.
                for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
                    with suppress(OSError):
                        mapping.madvise(advice)
            padded = np.frombuffer(mapping, np.uint8)
            memory = padded[-padded.ctypes.data % _CHUNK :][: self.size]
            self.pid, self.address, self.memory = os.getpid(), memory.ctypes.data, memory
        if not _is_pinned(self.address):  # not yet, or its context was reset
            portable = driver.CU_MEMHOSTREGISTER_PORTABLE
            if error := driver.cuMemHostRegister(self.address, self.size, portable)[0]:
                self.memory, _Buffer.refused = None, True
                message = f"CUDA refused to pin memory ({error.name}): using plain, slower copies."
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        return self.memory is not None

    def close(self) -> None:
        if self.memory is not None:
            error, context = driver.cuPointerGetAttribute(_OWNER, self.address)
            if not error:
                with _using(context):
                    driver.cuMemHostUnregister(self.address)
        self.memory = None


class _Staging(_Buffer):
    """Two slots for each lane, and their threads. The caller is lane 0."""

    def __init__(self) -> None:
        super().__init__(2 * _MAX_THREADS * _CHUNK)
        # Not a ThreadPoolExecutor: Ctrl-C inside its `submit` can leave one of its locks held.
        self.workers: list[tuple[threading.Thread, SimpleQueue[Any]]] = []

    def run(self, job: _Job, allocate: Callable[[], int] | None = None) -> bool:
        """False if pinning is refused, and nothing was copied."""
        context = _check(driver.cuCtxGetCurrent())
        with self.lock:
            if not self.open():
                return False
            self._hire(len(job.busy) - 1)
            try:
                for lane, (_, inbox) in enumerate(self.workers[: len(job.busy) - 1], 1):
                    inbox.put((job, lane, context, self.address))
                if allocate:
                    job.device = allocate()
                    job.allocated.put(None)
                job.work(0, context, self.address)
            finally:
                job.stop()
        if job.errors:
            raise job.errors.pop(0)
        return True

    def close(self) -> None:
        workers, self.workers = self.workers, []
        for thread, inbox in workers:
            inbox.put(None)
            thread.join()
        super().close()

    def _hire(self, wanted: int) -> None:
        def serve(inbox: SimpleQueue[Any]) -> None:
            for job, *arguments in iter(inbox.get, None):
                job.work(*arguments)

        with suppress(RuntimeError):  # Python is exiting, or may start no more threads
            while len(self.workers) < wanted:
                inbox: SimpleQueue[Any] = SimpleQueue()
                thread = threading.Thread(target=serve, args=[inbox], daemon=True)
                try:
                    thread.start()
                    self.workers.append((thread, inbox))
                finally:
                    if (thread, inbox) not in self.workers:  # Ctrl-C: it may be running, unlisted
                        inbox.put(None)


_small, _staging = _Buffer(64 * _KiB), _Staging()


def _is_pinned(address: int) -> bool:
    return not driver.cuPointerGetAttribute(_OWNER, address)[0]


def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min([cores, *_cpu_quotas()])


@functools.cache
def _cpu_quotas(root: Path = Path("/")) -> list[int]:
    """In whole cores: a container's limit, and those of the cgroups above this process."""
    groups, quotas = [Path()], []
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                groups += [Path(path.lstrip("/")), *Path(path.lstrip("/")).parents]
    for group in groups:
        version_2 = [root / "sys/fs/cgroup" / group / "cpu.max"]
        version_1 = [
            root / "sys/fs/cgroup/cpu" / group / f"cpu.cfs_{name}_us"
            for name in ("quota", "period")
        ]
        for files in (version_2, version_1):
            with suppress(OSError, ValueError):  # absent, or "max"
                quota, period = (int(word) for file in files for word in file.read_text().split())
                quotas += [max(1, quota // period)] if quota > 0 else []
    return quotas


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
