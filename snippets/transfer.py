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
_PIECE = 2 * _MiB  # what a thread copies at a time: with less, they queue up for Python's lock
_CHUNK = 4 * _PIECE  # the most that the driver copies at a time
_SLOTS = 6  # chunks under way at once: a larger ring is slower
_MAX_THREADS = 16
_MADV_WIPEONFORK = 18
_OWNER = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_CONTEXT
_GPU = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
_DEFAULT_STREAM = driver.CUstream(0)


class _Way(NamedTuple):
    """A direction, the size and cores from which threads share the copy, and how many may."""

    upward: bool
    least_bytes: int
    least_cores: int
    most_threads: int = 12  # more get in each other's way


_UP = _Way(upward=True, least_bytes=8 * _MiB, least_cores=2)
_DOWN = _Way(upward=False, least_bytes=32 * _MiB, least_cores=4)
_DOWN_TO_NEW = _DOWN._replace(least_cores=2, most_threads=15)  # page faults are more work to share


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

    if (count := _count_threads(host, _UP, threads)) > 1:
        _check(driver.cuCtxSynchronize())
        if _staging.run(_Job(host, _UP, count, _DEFAULT_STREAM), allocate):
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
                _small.memory[_small.offset : _small.offset + nbytes] = host
                _check(_copy_once(device.address, _small.address, nbytes, stream))
                return
    address, count = host.ctypes.data, _count_threads(host, way, threads)
    if count > 1 and _staging.run(_Job(host, way, count, stream), lambda: device.address):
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


def _count_threads(host: np.ndarray, way: _Way, threads: int | None) -> int:
    """How many should share this copy. One means a plain driver call."""
    if host.nbytes < way.least_bytes or _is_pinned(host.ctypes.data) or sys.is_finalizing():
        return 1
    if threads is not None:
        return min(threads, _MAX_THREADS)
    cores = _usable_cores()
    return 1 if cores < way.least_cores else min(cores, way.most_threads)


class _Job:
    """One staged copy, in chunks that pass through a ring of pinned slots.

    Threads copy pieces of a chunk between the host array and its slot. Only the caller talks to
    the driver, once a chunk: threads that do so themselves wait for each other.
    """

    def __init__(self, host: np.ndarray, way: _Way, threads: int, stream: Any) -> None:
        self.host, self.nbytes, self.upward = host.ctypes.data, host.nbytes, way.upward
        # Few threads get a smaller ring, to spare the cache.
        chunk = min(_CHUNK, _PIECE * max(1, threads // 3))
        # A download's pieces end where huge pages do, so that no two threads fault on one page.
        self.chunks = range(0 if way.upward else -(self.host % _PIECE), self.nbytes, chunk)
        self.busy = [threading.Lock() for _ in range(min(threads, self.nbytes // _PIECE))]
        self.pieces: SimpleQueue[Any] = SimpleQueue()
        self.stream, self.device, self.ring, self.stopped = stream, 0, 0, False
        self.events: list[Any] = []
        self.in_use: np.ndarray | None = host  # kept alive until no thread can be copying

    def run(self, ring: int, find_device: Callable[[], int]) -> None:
        self.ring = ring
        (self._send if self.upward else self._receive)(find_device)
        _check(driver.cuStreamSynchronize(self.stream))
        self.in_use = None

    def work(self, worker: int) -> None:
        with self.busy[worker]:
            for to, origin, size, pending in iter(self.pieces.get, None):
                if not self.stopped:
                    ctypes.memmove(to, origin, size)
                pending.release()
            self.pieces.put(None)  # pass the word on

    def stop(self) -> None:
        """Returns only when nothing is copying. Once in the loop, Ctrl-C cannot cut it short."""
        while True:
            with suppress(BaseException):
                self.stopped = True
                self.pieces.put(None)
                for lock in self.busy:
                    with lock:
                        pass
                driver.cuStreamSynchronize(self.stream)
                self.in_use = None
                return

    def _send(self, find_device: Callable[[], int]) -> None:
        count = len(self.chunks)
        filling = deque(map(self._share, range(min(count, _SLOTS))))
        self.device = find_device()  # if that allocates, the threads fill the ring meanwhile
        for index in range(count):
            _acquire(filling.popleft())
            self._enqueue(index)
            if 0 < index <= count - _SLOTS:
                self._await(index - 1)
                filling.append(self._share(index - 1 + _SLOTS))

    def _receive(self, find_device: Callable[[], int]) -> None:
        self.device = find_device()
        emptying: deque[list[threading.Lock]] = deque()
        for index in range(len(self.chunks) + 1):
            if index < len(self.chunks):
                if index >= _SLOTS:
                    _acquire(emptying.popleft())
                self._enqueue(index)
            if index:
                self._await(index - 1)
                emptying.append(self._share(index - 1))
        while emptying:
            _acquire(emptying.pop())

    def _parts(self, index: int, step: int) -> Iterator[tuple[int, int, int]]:
        """For each part of a chunk: its offset in the array, its address in the ring, its size."""
        start, slot = self.chunks[index], self.ring + index % _SLOTS * self.chunks.step
        for edge in range(start, min(start + self.chunks.step, self.nbytes), step):
            at = max(edge, 0)
            yield at, slot + at - start, min(edge + step, self.nbytes) - at

    def _share(self, index: int) -> list[threading.Lock]:
        """Hands a chunk to the threads. Each lock is released when its piece is copied."""
        locks = []
        for at, staged, size in self._parts(index, _PIECE):
            locks.append(pending := threading.Lock())
            pending.acquire()
            ends = (staged, self.host + at) if self.upward else (self.host + at, staged)
            self.pieces.put((*ends, size, pending))
        if index == len(self.chunks) - 1:
            self.pieces.put(None)
        return locks

    def _enqueue(self, index: int) -> None:
        """Hands a chunk to the driver."""
        [(at, staged, size)] = self._parts(index, self.chunks.step)
        if self.upward:
            _check(driver.cuMemcpyHtoDAsync(self.device + at, staged, size, self.stream))
        else:
            _check(driver.cuMemcpyDtoHAsync(staged, self.device + at, size, self.stream))
        if index < 2:
            untimed = driver.CUevent_flags.CU_EVENT_DISABLE_TIMING
            self.events.append(_check(driver.cuEventCreate(untimed)))
        _check(driver.cuEventRecord(self.events[index % 2], self.stream))

    def _await(self, index: int) -> None:
        """Waits for one of the last two chunks that the driver was given."""
        _check(driver.cuEventSynchronize(self.events[index % 2]))


def _acquire(locks: list[threading.Lock]) -> None:
    for lock in reversed(locks):  # the last to be released first, so as to sleep only once
        lock.acquire()


class _Buffer:
    """Pinned memory for every GPU, and for whoever holds the lock. Allocated on first use."""

    refused = False

    def __init__(self, size: int) -> None:
        self.size, self.lock = size, threading.Lock()
        self.pid = self.offset = self.address = 0
        self.memory: Any = None

    def open(self) -> bool:
        if _Buffer.refused:
            return False
        if self.memory is None:
            mapping = mmap.mmap(-1, self.size + _PIECE, access=mmap.ACCESS_COPY)
            if sys.platform == "linux":
                # Sharing these pages with a forked child could part them from the GPU's.
                for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
                    with suppress(OSError):
                        mapping.madvise(advice)
            start = np.frombuffer(mapping, np.uint8).ctypes.data
            self.offset = -start % _PIECE
            self.pid, self.address, self.memory = os.getpid(), start + self.offset, mapping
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
    """The ring of slots, and the threads."""

    def __init__(self) -> None:
        super().__init__(_SLOTS * _CHUNK)
        # Not a ThreadPoolExecutor: Ctrl-C inside its `submit` can leave one of its locks held.
        self.workers: list[tuple[threading.Thread, SimpleQueue[Any]]] = []
        self.last: _Job | None = None

    def run(self, job: _Job, find_device: Callable[[], int]) -> bool:
        """False if pinning or threads are refused, and nothing was copied."""
        with self.lock:
            self._stop_last()
            if not (self.open() and self._hire(len(job.busy))):
                return False
            self.last = job
            try:
                for worker, (_, inbox) in enumerate(self.workers[: len(job.busy)]):
                    inbox.put((job, worker))
                job.run(self.address, find_device)
            except BaseException:
                job.stop()
                raise
            finally:
                for event in job.events:
                    driver.cuEventDestroy(event)
        return True

    def close(self) -> None:
        self._stop_last()
        workers, self.workers = self.workers, []
        for _, inbox in workers:  # all are told before the wait, which Ctrl-C may cut short
            inbox.put(None)
        for thread, _ in workers:
            thread.join()
        super().close()

    def _stop_last(self) -> None:
        """A second signal, just after Ctrl-C, can leave `run` before its job is stopped."""
        if self.last and self.last.in_use is not None:
            self.last.stream = _DEFAULT_STREAM  # its own may be gone by now
            self.last.stop()

    def _hire(self, wanted: int) -> bool:
        def serve(inbox: SimpleQueue[Any]) -> None:
            for job, worker in iter(inbox.get, None):
                job.work(worker)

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
        return bool(self.workers)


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
