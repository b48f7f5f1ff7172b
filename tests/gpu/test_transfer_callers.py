"""Streams, threads, interruptions and exits."""

import runpy
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from cuda.bindings import driver
from gpu_support import (
    BLOCKS,
    SNIPPETS,
    THREADS,
    MiB,
    assert_no_leak,
    error_after_fork,
    fill_late,
    is_idle,
    noise,
    on_a_new_thread,
    resident_bytes,
    runs_cleanly,
    same,
    side_stream,
    status,
)
from numba import cuda
from transfer import download, release, upload

pytestmark = pytest.mark.gpu

each_path = pytest.mark.parametrize("size", [1000, 3 * MiB], ids=["direct", "staged"])


@pytest.fixture(autouse=True)
def released_afterwards():
    yield
    release()


def round_trip(seed=0, size=36 * MiB):
    host = noise(size, seed=seed)
    return same(download(upload(host, threads=4), threads=4), host)


@each_path
@pytest.mark.parametrize("owner", ["numba", "numba, naming the stream", "cupy", "torch"])
@pytest.mark.parametrize("kind", ["default", "blocking", "non-blocking"])
def test_straight_after_a_kernel_that_is_still_writing(size, owner, kind):
    make = {
        "default": cuda.legacy_default_stream,
        "blocking": cuda.stream,
        "non-blocking": side_stream,
    }
    stream, zeros = make[kind](), np.zeros(size, "i4")
    if owner == "cupy":
        device = pytest.importorskip("cupy").asarray(zeros)
    elif owner == "torch":
        device = pytest.importorskip("torch").from_numpy(zeros).cuda()
    else:
        device = cuda.to_device(zeros, stream=stream if "naming" in owner else 0)
    view = cuda.as_cuda_array(device)
    download(device)  # starting the threads would give the kernel time to finish
    fill_late[BLOCKS, THREADS, stream](view, 5)
    assert not is_idle(stream)
    assert (download(device) == 5).all()
    fill_late[BLOCKS, THREADS, stream](view, 6)
    upload(zeros, device)
    cuda.synchronize()
    assert not view.copy_to_host().any()


@each_path
def test_an_array_with_a_stream_of_its_own_and_a_kernel_on_the_default_one(size):
    device = upload(np.zeros(size, "i4"), cuda.device_array(size, "i4", stream=cuda.stream()))
    fill_late[BLOCKS, THREADS](device, 5)
    assert (download(device) == 5).all()


@each_path
def test_an_array_that_names_its_stream_waits_for_no_other(size):
    host, other, spare = noise(size, "i4"), side_stream(), cuda.device_array(1, "i4")
    device = upload(host, cuda.device_array_like(host, stream=cuda.stream()))
    for _ in range(6):
        fill_late[BLOCKS, THREADS, other](spare, 1)
    back = download(device)
    assert not is_idle(other)
    assert same(back, host)
    other.synchronize()


@each_path
@pytest.mark.parametrize("library", ["numba", "cupy", "torch", "handle"])
def test_a_given_stream_is_waited_for_and_no_other(size, library):
    if library == "torch":
        given = pytest.importorskip("torch").cuda.Stream()
        ours = cuda.external_stream(given.cuda_stream)
    elif library == "cupy":
        given = pytest.importorskip("cupy").cuda.Stream(non_blocking=True)
        ours = cuda.external_stream(given.ptr)
    else:
        ours = side_stream()
        given = ours if library == "numba" else int(ours)
    other, spare, zeros = side_stream(), cuda.device_array(1, "i4"), np.zeros(size, "i4")
    device = upload(zeros)
    download(device)  # pins the slots
    for _ in range(6):
        fill_late[BLOCKS, 32, other](spare, 1)
    fill_late[BLOCKS, THREADS, ours](device, 5)
    back = download(device, stream=given)
    fill_late[BLOCKS, THREADS, ours](device, 6)
    upload(zeros, device, stream=given)
    assert not is_idle(other)
    other.synchronize()
    assert (back == 5).all() and not device.copy_to_host().any()


@each_path
@pytest.mark.parametrize("pinned", [False, True])
def test_an_upload_is_complete_when_it_returns(size, pinned):
    host, reader = (cuda.pinned_array if pinned else np.empty)(size, "i4"), side_stream()
    device, back = cuda.device_array_like(host), cuda.pinned_array_like(host)
    for value in range(1, 6):
        host[:] = value
        upload(host, device)
        host[-1] = 0
        device.copy_to_host(back, stream=reader)
        reader.synchronize()
        assert (back == value).all()


def test_from_many_threads_while_another_releases():
    def call(seed):
        return (
            release() is None
            if seed % 7 == 6
            else round_trip(seed, 50_000 if seed % 3 else seed * MiB)
        )

    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(call, range(48)))


def test_from_a_thread_that_never_used_cuda():
    assert on_a_new_thread(round_trip)
    assert on_a_new_thread(lambda: round_trip(size=10))
    on_a_new_thread(release)


@each_path
def test_after_fork(size):
    host = noise(size, "i4")
    device = upload(host)
    for call in (lambda: upload(host), lambda: upload(host, device), lambda: download(device)):
        assert "after fork" in error_after_fork(lambda call=call: (release(), call()))
    assert round_trip(1)


def assert_nothing_writes(out):
    out[::4096] = 0
    time.sleep(0.01)
    assert not out[::4096].any()


def test_a_signal_handler_downloads_during_an_upload():
    data, small, seen = noise(256 * MiB), noise(3 * MiB), []
    device, other = cuda.device_array_like(data), upload(small)
    previous = signal.signal(signal.SIGALRM, lambda *_: seen.append(download(other)))
    try:
        for _ in range(10):
            signal.setitimer(signal.ITIMER_REAL, 0.002)
            upload(data, device)
        time.sleep(0.01)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert seen and all(same(each, small) for each in seen)
    assert np.array_equal(download(device), data)


def test_a_transfer_that_pauses_carries_on(monkeypatch):
    monkeypatch.setattr("transfer._PAUSE_AFTER_MS", 1)
    assert round_trip(size=300 * MiB + 1)


def test_ctrl_c_at_any_moment():
    data = noise(256 * MiB) | 1
    device, out, rng = upload(data), np.ones_like(data), np.random.default_rng(0)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    context = int(driver.cuCtxGetCurrent()[1])
    try:
        for _ in range(20):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 10 ** rng.uniform(-5, -2))
                for _ in range(100):
                    download(device, out, threads=8)
            assert_nothing_writes(out)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert int(driver.cuCtxGetCurrent()[1]) == context
    assert np.array_equal(download(device, out), data)


def test_a_thousand_calls_leak_nothing(monkeypatch):
    host = noise(2 * MiB)
    assert_no_leak(lambda: download(upload(host, threads=8), host, threads=8), monkeypatch)


def test_staging_is_bounded_and_can_be_released():
    host = noise(256 * MiB)
    device = upload(host, threads=100)
    release()
    memory, threads = resident_bytes(), status("Threads")
    upload(host, device, threads=100)
    assert 8 * MiB < resident_bytes() - memory <= 128 * MiB
    release()
    assert resident_bytes() - memory < 8 * MiB
    assert status("Threads") == threads


def test_without_its_c_file_it_warns_once_and_copies(tmp_path):
    shutil.copy(SNIPPETS / "transfer.py", tmp_path)
    alone = SimpleNamespace(**runpy.run_path(str(tmp_path / "transfer.py")))
    host, back = noise((4, 300_000)), np.zeros((4, 300_000), "u1")
    with pytest.warns(RuntimeWarning, match="plain, slower copies") as caught:
        with cuda.pinned(host[0], back[0]):
            device = alone.upload(host)
            alone.download(device, back, stream=cuda.stream())
        assert same(alone.download(device[:, 5:]), host[:, 5:])
    assert len(caught) == 1
    assert same(back, host)


def test_a_reset_context_a_forked_exit_and_a_call_at_exit():
    code = """
        import atexit, os, sys, warnings, numpy as np
        from numba import cuda
        from transfer import download, upload
        def round_trip(host):
            print(np.array_equal(download(upload(host, threads=4), threads=4), host), flush=True)
        round_trip(np.arange(5 * 10**6))
        cuda.close()
        round_trip(-np.arange(5 * 10**6))
        warnings.simplefilter("ignore", DeprecationWarning)
        if not os.fork():
            sys.exit(0)
        print(os.wait()[1])
        atexit.register(round_trip, np.arange(6 * 10**6))
    """
    assert runs_cleanly(code).split() == ["True", "True", "0", "True"]
