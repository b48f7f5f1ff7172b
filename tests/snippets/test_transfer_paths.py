"""`transfer` against a made-up driver with two GPUs, whose copies land only when waited for."""

import ctypes
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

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
    CUresult, CUevent_flags = driver.CUresult, driver.CUevent_flags
    CU_MEMHOSTREGISTER_PORTABLE = 1

    def __init__(self):
        self.thread, self.owners, self.copies, self.waits, self.refuses = Lazy(), {}, [], [], False
        self.is_instant, self.events = False, []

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
        self.thread.queued.append((len(self.copies), to, origin, size))
        self.copies.append(self.thread.contexts[-1])
        return self.land(len(self.copies) if self.is_instant else 0)

    cuMemcpyHtoDAsync = cuMemcpyDtoHAsync = cuMemcpyAsync

    def cuEventCreate(self, _):
        self.events.append(SimpleNamespace(copies=0))
        return OK, self.events[-1]

    def cuEventDestroy(self, event):
        self.events.remove(event)
        return (OK,)

    def cuEventRecord(self, event, _):
        event.copies = len(self.copies)
        return (OK,)

    def cuEventSynchronize(self, event):
        return self.land(event.copies)

    def cuStreamSynchronize(self, stream):
        if not self.thread.queued:
            self.waits.append(stream)
        return self.land(len(self.copies))

    def land(self, copies):
        while self.thread.queued and self.thread.queued[0][0] < copies:
            ctypes.memmove(*self.thread.queued.pop(0)[1:])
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


@pytest.fixture
def slow_threads(monkeypatch):
    def memmove(*arguments):
        time.sleep(0.02)
        ctypes.memmove(*arguments)

    monkeypatch.setattr(transfer, "ctypes", SimpleNamespace(memmove=memmove))


@pytest.mark.parametrize("threads", [2, 7, 16])
@pytest.mark.parametrize("size", [32 * MiB, 34 * MiB - 1, 83 * MiB + 1])
def test_no_slot_is_touched_while_the_driver_is_copying_it(cuda, size, threads):
    round_trip(cuda, size, threads)
    assert len(cuda.copies) > 2
    assert not cuda.events


def test_no_slot_is_given_to_the_driver_while_a_thread_is_copying_it(cuda, slow_threads):
    cuda.is_instant = True
    round_trip(cuda, 37 * MiB, 4)


@pytest.mark.parametrize("from_the_end", [3 * MiB, 7 * MiB])
def test_a_download_waits_for_a_piece_that_is_overtaken(cuda, monkeypatch, from_the_end):
    device, out = cuda.device_array(np.ones(32 * MiB, "u1")), np.zeros(32 * MiB, "u1")

    def memmove(to, origin, size):
        if to <= out.ctypes.data + out.size - from_the_end < to + size:
            time.sleep(0.2)
        ctypes.memmove(to, origin, size)

    monkeypatch.setattr(transfer, "ctypes", SimpleNamespace(memmove=memmove))
    assert transfer.download(device, out).all()


def test_a_thread_that_wakes_after_a_stop_copies_nothing(cuda):
    ring, out = np.ones(2 * MiB, "u1"), np.zeros(32 * MiB, "u1")
    job = transfer._Job(out, transfer._DOWN, 2, None)
    job.ring = ring.ctypes.data
    job._share(0)
    job.stop()
    job.work(0)
    assert not out.any()


def test_callers_take_turns_with_the_ring(cuda, slow_threads):
    with ThreadPoolExecutor(3) as callers:
        list(callers.map(lambda size: round_trip(cuda, size), range(32 * MiB, 32 * MiB + 3)))


@pytest.mark.parametrize("failing_call", [0, 1, 5, 12])
def test_ctrl_c_leaves_nothing_copying(cuda, slow_threads, monkeypatch, failing_call):
    device, out = cuda.device_array(np.ones(32 * MiB, "u1")), np.zeros(32 * MiB, "u1")

    def interrupted(*arguments):
        result = cuda.cuMemcpyAsync(*arguments)
        if len(cuda.copies) > failing_call:
            raise KeyboardInterrupt
        return result

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cuda, "cuMemcpyDtoHAsync", interrupted)
        transfer.download(device, out)
    out[:] = 0
    time.sleep(0.05)
    assert not (out.any() or cuda.thread.queued or cuda.events)
    assert transfer.download(device, out).all()


@pytest.mark.parametrize("then", ["copy", "release"])
def test_a_second_signal_before_the_clean_up_hangs_no_later_call(cuda, monkeypatch, then):
    device = cuda.device_array(np.ones(64 * MiB, "u1"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cuda, "cuEventSynchronize", Mock(side_effect=KeyboardInterrupt))
        patch.setattr(transfer._Job, "stop", Mock(side_effect=KeyboardInterrupt))
        transfer.download(device)
    later = partial(round_trip, cuda, 32 * MiB) if then == "copy" else transfer.release
    done = []
    caller = threading.Thread(target=lambda: done.append(later()), daemon=True)
    caller.start()
    caller.join(30)
    assert done


def test_ctrl_c_in_release_leaves_no_thread_behind(cuda, monkeypatch):
    round_trip(cuda, 64 * MiB)
    threads = [thread for thread, _ in transfer._staging.workers]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threading.Thread, "join", Mock(side_effect=KeyboardInterrupt))
        transfer.release()
    for thread in threads:
        thread.join(10)
    assert [thread.is_alive() for thread in threads] == [False] * 4


@pytest.mark.parametrize("allowed", [0, 1])
def test_it_copies_with_the_threads_that_can_be_started(cuda, monkeypatch, allowed):
    limit, start = threading.active_count() + allowed, threading.Thread.start

    def limited(thread):
        if threading.active_count() >= limit:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", limited)
    round_trip(cuda, 32 * MiB)
    assert (len(cuda.copies) > 2) == bool(allowed)


@pytest.mark.parametrize("dtype", ["M8[s]", "c16", "?", "U3", [("x", "f4"), ("when", "m8[D]")]])
def test_the_small_pinned_slot_takes_any_dtype(cuda, dtype):
    count = 50_000 // np.dtype(dtype).itemsize // 2
    data = np.frombuffer(np.random.default_rng(0).bytes(60_000), dtype, 2 * count).reshape(2, -1)
    device = cuda.device_array(np.zeros_like(data))
    device.dtype = data.dtype
    assert transfer.upload(data, device).memory.tobytes() == data.tobytes()


@pytest.mark.parametrize("why", ["small", "one core", "pinned"])
def test_when_one_plain_copy_is_best(cuda, monkeypatch, why):
    data = np.ones(1000 if why == "small" else 32 * MiB, "u1")
    if why == "one core":
        monkeypatch.setattr(transfer, "_usable_cores", lambda: 1)
    if why == "pinned":
        cuda.cuMemHostRegister(data.ctypes.data)
    assert transfer.upload(data, cuda.device_array(0 * data)).memory.all()
    assert len(cuda.copies) == 1


def test_with_two_cores_only_a_new_destination_is_worth_staging(cuda, monkeypatch):
    monkeypatch.setattr(transfer, "_usable_cores", lambda: 2)
    device = cuda.device_array(np.ones(32 * MiB, "u1"))
    transfer.download(device, np.empty(32 * MiB, "u1"))
    assert len(cuda.copies) == 1
    transfer.download(device)
    assert len(cuda.copies) > 2


@pytest.mark.parametrize("size", [1000, 50_000, 32 * MiB])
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
        round_trip(cuda, 32 * MiB)
        round_trip(cuda, 50_000)
    assert (len(caught), len(cuda.copies)) == (1, 4)
    cuda.refuses = False
    transfer.release()
    round_trip(cuda, 32 * MiB)
    assert len(cuda.copies) > 6


def test_ctrl_c_while_a_thread_starts_leaves_none_behind(cuda, monkeypatch):
    started, start = [], threading.Thread.start

    def interrupted(thread):
        start(thread)
        started.append(thread)
        raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", interrupted)
    with pytest.raises(KeyboardInterrupt):
        round_trip(cuda, 32 * MiB)
    started[0].join(30)
    assert not started[0].is_alive()


def test_release_unpins_and_stops_the_threads(cuda):
    threads = threading.active_count()
    round_trip(cuda, 64 * MiB)
    assert (threading.active_count(), len(cuda.owners)) == (threads + 4, 1)
    transfer.release()
    assert (threading.active_count(), len(cuda.owners)) == (threads, 0)
