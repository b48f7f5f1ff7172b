"""Signals, forks and a driver that refuses."""

import os
import signal
import threading
import warnings
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
from stand_in import MiB, noise, same
from support import eventually

pytestmark = pytest.mark.xdist_group("stand-in")

DATA = noise(9 * MiB)


@contextmanager
def signalled_midway(engine, gpus, handler):
    """Holds the first copy back until the signal is sent, and it is time to pause."""

    def signal_then_let_go():
        eventually(lambda: gpus["pending_copies"])
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        threading.Event().wait(0.01)
        gpus["is_stalled"] = False

    gpus["pin_limit"], gpus["is_stalled"] = 4 * MiB, True
    usual = signal.signal(signal.SIGUSR1, handler)
    (sender := threading.Thread(target=signal_then_let_go)).start()
    try:
        with mock.patch.object(engine, "_PAUSE_AFTER_MS", 1):
            yield
    finally:
        sender.join()
        signal.signal(signal.SIGUSR1, usual)


def test_a_signal_handler_may_download_during_an_upload(engine, gpus):
    device, other, seen = gpus.blank_like(DATA), gpus.holding(DATA[::-1]), []

    def handler(*_):
        seen.append((same(device.memory, DATA), same(engine.download(other), other.memory)))

    with signalled_midway(engine, gpus, handler):
        engine.upload(DATA, device)
    assert seen == [(False, True)]
    assert same(device.memory, DATA)


def test_ctrl_c_ends_a_transfer_early_and_leaves_nothing_copying(engine, gpus):
    device, out = gpus.holding(DATA), np.zeros_like(DATA)
    with (
        pytest.raises(KeyboardInterrupt),
        signalled_midway(engine, gpus, signal.default_int_handler),
    ):
        engine.download(device, out)
    assert out[0] and not out[-1] and not gpus.alive()
    assert same(engine.download(device, out), DATA)


def test_a_failure_of_any_driver_call_is_raised_or_does_no_harm(transfer, gpus):
    data, raised = DATA[: MiB // 2], 0
    for nth in range(1, 40):
        device = gpus.blank_like(data, gpu=1, pool=True)
        gpus["calls_until_failure"] = nth
        try:
            assert same(transfer.upload(data, device, stream=gpus.stream(1)).memory, data)
        except RuntimeError as error:
            assert "CUDA_ERROR_UNKNOWN" in str(error)
            raised += 1
        assert not gpus.alive()
    assert raised > 5


def test_a_refusal_to_pin_warns_once_and_release_lets_it_try_again(engine, gpus):
    gpus["pin_limit"] = 0
    with pytest.warns(RuntimeWarning, match="OUT_OF_MEMORY") as caught:
        assert same(engine.download(engine.upload(DATA)), DATA)
    assert (len(caught), gpus["pageable_copies"]) == (1, 2)
    gpus["pin_limit"] = -1
    engine.release()
    assert same(engine.download(engine.upload(DATA)), DATA)
    assert gpus["pageable_copies"] == 2 and gpus["pinned_bytes"]
    engine.release()
    assert not gpus["pinned_bytes"]


def test_a_containers_cpu_limit_bounds_the_threads(engine, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(engine, "_cpu_quotas", lambda: [8, 5])
    before = {*os.listdir("/proc/self/task")}  # noqa: PTH208
    engine.upload(DATA)
    assert len({*os.listdir("/proc/self/task")} - before) == 4  # noqa: PTH208


def test_a_forked_child_is_told_why_it_cannot_copy(transfer):
    device = transfer.upload(DATA)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about forking while there are threads
        child = os.fork()
    if not child:
        try:
            transfer.release()
            transfer.download(device)
        except RuntimeError as error:
            os._exit(0 if "after fork" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert same(transfer.download(device), DATA)
