"""`transfer` against a made-up driver with two GPUs, whose copies land only when waited for."""

import ctypes
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import transfer
from cuda.bindings import driver

MiB = 2**20
OK, BAD = driver.CUresult.CUDA_SUCCESS, driver.CUresult.CUDA_ERROR_INVALID_VALUE


class Lazy(threading.local):
    def __init__(self):
        self.contexts, self.queued = [0], []


class MadeUpDriver:
    CUresult, CUstream_flags = driver.CUresult, driver.CUstream_flags
    CU_MEMHOSTREGISTER_PORTABLE = 1

    def __init__(self):
        self.thread, self.owners, self.copies, self.waits, self.refuses = Lazy(), {}, [], [], False

    def device_array(self, data, context=101, stream=None):
        self.owners[data.ctypes.data] = context
        interface = {**data.__array_interface__, "stream": stream}
        return SimpleNamespace(__cuda_array_interface__=interface, memory=data)

    def cuPointerGetAttribute(self, _, address):
        return (OK, self.owners[address]) if address in self.owners else (BAD, None)

    def cuMemHostRegister(self, address, *_):
        if self.refuses:
            return (driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY,)
        self.owners[address] = self.thread.contexts[-1]
        return (OK,)

    def cuMemHostUnregister(self, address):
        del self.owners[address]
        return (OK,)

    def cuCtxGetCurrent(self):
        return OK, self.thread.contexts[-1]

    def cuCtxSetCurrent(self, context):
        self.thread.contexts[-1] = context
        return (OK,)

    def cuCtxPushCurrent(self, context):
        self.thread.contexts.append(context)
        return (OK,)

    def cuCtxPopCurrent(self):
        return OK, self.thread.contexts.pop()

    def cuCtxSynchronize(self):
        self.waits.append("context")
        return (OK,)

    def cuMemcpyAsync(self, to, origin, size, _):
        self.thread.queued.append((to, origin, size))
        self.copies.append(self.thread.contexts[-1])
        return (OK,)

    def cuStreamCreate(self, _):
        return OK, object()

    def cuStreamDestroy(self, _):
        return (OK,)

    cuMemcpyHtoDAsync = cuMemcpyDtoHAsync = cuMemcpyAsync

    def cuStreamSynchronize(self, stream):
        if not self.thread.queued:
            self.waits.append(stream)
        while self.thread.queued:
            ctypes.memmove(*self.thread.queued.pop(0))
        return (OK,)


@pytest.fixture
def cuda(monkeypatch):
    made_up = MadeUpDriver()
    monkeypatch.setattr(transfer, "driver", made_up)
    monkeypatch.setattr(transfer, "_usable_cores", lambda: 4)
    yield made_up
    transfer.release()


def round_trip(cuda, size, threads=None, **options):
    data = np.random.default_rng(size).integers(1, 256, size, np.uint8)
    device = cuda.device_array(np.zeros_like(data), **options)
    transfer.upload(data, device, threads=threads)
    assert np.array_equal(device.memory, data)
    assert np.array_equal(transfer.download(device, threads=threads), data)
    del cuda.owners[device.memory.ctypes.data]


@pytest.mark.parametrize("threads", [2, 3, 16])
@pytest.mark.parametrize("size", [16 * MiB, 18 * MiB - 1, 37 * MiB + 1])
def test_no_slot_is_touched_while_its_copy_is_pending(cuda, size, threads):
    round_trip(cuda, size, threads)
    assert len(cuda.copies) > 2


@pytest.mark.parametrize("why", ["small", "one core", "pinned"])
def test_when_one_plain_copy_is_best(cuda, monkeypatch, why):
    data = np.ones(1000 if why == "small" else 16 * MiB, "u1")
    if why == "one core":
        monkeypatch.setattr(transfer, "_usable_cores", lambda: 1)
    if why == "pinned":
        cuda.cuMemHostRegister(data.ctypes.data)
    assert transfer.upload(data, cuda.device_array(0 * data)).memory.all()
    assert len(cuda.copies) == 1


def test_with_two_cores_only_a_new_destination_is_worth_staging(cuda, monkeypatch):
    monkeypatch.setattr(transfer, "_usable_cores", lambda: 2)
    device = cuda.device_array(np.ones(16 * MiB, "u1"))
    transfer.download(device, np.empty(16 * MiB, "u1"))
    assert len(cuda.copies) == 1
    transfer.download(device)
    assert len(cuda.copies) > 2


@pytest.mark.parametrize("size", [1000, 50_000, 16 * MiB])
def test_copies_run_in_the_arrays_context_and_the_callers_is_kept(cuda, size):
    cuda.cuCtxSetCurrent(100)
    for context in (101, 100):
        cuda.copies.clear()
        round_trip(cuda, size, context=context)
        assert set(cuda.copies) == {context}
        assert cuda.thread.contexts == [100]


@pytest.mark.parametrize(
    ("stream", "wait"), [(None, "context"), (1, "context"), (2, "context"), (0x7000, 0x7000)]
)
def test_what_is_waited_for(cuda, stream, wait):
    round_trip(cuda, 100, stream=stream)
    assert cuda.waits == [wait, wait]


def test_a_refusal_warns_once_and_release_lets_it_try_again(cuda):
    cuda.refuses = True
    with pytest.warns(RuntimeWarning, match="OUT_OF_MEMORY") as caught:
        round_trip(cuda, 16 * MiB)
        round_trip(cuda, 50_000)
    assert (len(caught), len(cuda.copies)) == (1, 4)
    cuda.refuses = False
    transfer.release()
    round_trip(cuda, 16 * MiB)
    assert len(cuda.copies) > 6


def test_ctrl_c_while_a_thread_starts_leaves_none_behind(cuda, monkeypatch):
    started, start = [], threading.Thread.start

    def interrupted(thread):
        start(thread)
        started.append(thread)
        raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", interrupted)
    with pytest.raises(KeyboardInterrupt):
        round_trip(cuda, 16 * MiB)
    started[0].join(30)
    assert not started[0].is_alive()


def test_release_unpins_and_stops_the_threads(cuda):
    threads = threading.active_count()
    round_trip(cuda, 64 * MiB)
    assert (threading.active_count(), len(cuda.owners)) == (threads + 3, 1)
    transfer.release()
    assert (threading.active_count(), len(cuda.owners)) == (threads, 0)
