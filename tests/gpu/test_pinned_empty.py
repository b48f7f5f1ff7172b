import ctypes
import gc
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver
from gpu_support import (
    BLOCKS,
    DTYPES,
    THREADS,
    GiB,
    MiB,
    assert_no_leak,
    cuda_knows,
    error_after_fork,
    fill_late,
    is_idle,
    noise,
    on_a_new_thread,
    refuse_pinning,
    resident_bytes,
    runs_cleanly,
    same,
    side_stream,
)
from numba import cuda
from pinned_empty import pinned_empty

pytestmark = pytest.mark.gpu
GLOBAL_MODE = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL


@pytest.fixture(params=["registered", "allocated"])
def either_way(request, monkeypatch):
    """Confidential computing forbids registering."""
    if request.param == "allocated":
        refusal = driver.CUresult.CUDA_ERROR_NOT_SUPPORTED
        monkeypatch.setattr(driver, "cuMemHostRegister", lambda *_: (refusal,))


def succeeds(result):
    assert not result[0], result[0].name
    return result[-1]


def is_all_pinned(array):
    return cuda_knows(array.ctypes.data) and cuda_knows(array.ctypes.data + array.nbytes - 1)


@pytest.mark.parametrize("seed", range(4))
def test_shapes_and_dtypes_are_those_of_numpy(seed):
    rng = np.random.default_rng(seed)
    for dtype in [*DTYPES, ">f4", ("f4", 3), "S"]:
        shape = tuple(rng.choice([0, 1, 2, 7, 61], rng.integers(4), p=[0.08, *[0.23] * 4]))
        array, plain = pinned_empty(shape, dtype), np.empty(shape, dtype)
        assert (type(array), array.shape, array.dtype) == (np.ndarray, plain.shape, plain.dtype)
        assert array.flags.c_contiguous and array.flags.writeable and array.flags.aligned
        assert is_all_pinned(array) or not array.size


@pytest.mark.parametrize("nbytes", [1, 4095, 4097, 2 * MiB - 1, 2 * MiB, 16 * MiB + 1, 33 * MiB])
def test_every_byte_reaches_the_gpu(nbytes):
    array, data = pinned_empty(nbytes, "u1"), noise(nbytes)
    array[:] = data
    assert is_all_pinned(array)
    assert same(cuda.to_device(array).copy_to_host(), data)


@pytest.mark.parametrize("nbytes", [65 * MiB + 1, 1100 * MiB, 4 * GiB + 3])
def test_the_resident_size_is_exact_and_is_given_back(nbytes):
    pinned_empty(256 * MiB, "u1")  # the first call's threads and context are not the array's
    before = resident_bytes()
    array = pinned_empty(nbytes, "u1")
    slack = max(0.01 * nbytes, 4 * MiB)  # Linux counts a process's pages in batches
    assert is_all_pinned(array)
    assert abs(resident_bytes() - before - nbytes) < slack
    del array
    assert resident_bytes() - before < slack


@pytest.mark.parametrize(
    "view", [lambda a: a[5:].reshape(-1, 5).T, lambda a: a.view("u1"), memoryview, np.frombuffer]
)
def test_it_is_freed_with_its_last_view(view, either_way):
    array = pinned_empty(1000, "f8")
    address, last = array.ctypes.data, view(array)
    del array
    assert cuda_knows(address)
    del last
    assert not cuda_knows(address)


def test_freeing_waits_for_a_copy_in_flight(either_way):
    array, stream = pinned_empty(MiB, "i4"), side_stream()
    array[:] = 3
    device, busy = cuda.to_device(np.zeros(MiB, "i4")), cuda.device_array(1, "i4")
    fill_late[BLOCKS, THREADS, stream](busy, 1)
    device.copy_to_device(array, stream=stream)
    assert not is_idle(stream)
    del array
    assert is_idle(stream)
    assert (device.copy_to_host() == 3).all()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("during", ["cuPointerGetAttribute", "cuMemHostUnregister"])
def test_ctrl_c_while_freeing_leaves_no_pin_on_an_address_that_is_reused(during, monkeypatch):
    array = pinned_empty(MiB)
    with monkeypatch.context() as patch:
        patch.setattr(driver, during, lambda *_: signal.default_int_handler(0, None))
        del array
    assert is_all_pinned(pinned_empty(MiB))


def test_threads_allocate_at_once_and_another_frees():
    with ThreadPoolExecutor(6) as threads:
        arrays = list(threads.map(lambda n: pinned_empty(n * MiB, "u1"), range(1, 25)))
    arrays.append(on_a_new_thread(lambda: pinned_empty(5)))
    assert all(map(is_all_pinned, arrays))
    addresses = [array.ctypes.data for array in arrays]
    on_a_new_thread(arrays.clear)
    assert not any(map(cuda_knows, addresses))


def test_after_fork_a_child_reads_and_drops_its_copy_but_cannot_allocate():
    held = [pinned_empty(MiB, "i4")]
    held[0][:] = 1

    def child():
        assert (held.pop() == 1).all()
        pinned_empty(5)

    assert "after fork" in error_after_fork(child)
    held[0][:] = 2
    assert (cuda.to_device(held[0]).copy_to_host() == 2).all()


def test_a_refusal_names_its_cause_and_keeps_no_memory(monkeypatch):
    pinned_empty(256 * MiB, "u1")
    refuse_pinning(monkeypatch)
    before = resident_bytes()
    with pytest.raises(RuntimeError, match=r"OUT_OF_MEMORY.*WSL") as kept:
        pinned_empty(256 * MiB, "u1")
    assert kept.tb
    assert resident_bytes() - before < 16 * MiB
    assert not driver.cuCtxSynchronize()[0]


def test_a_thousand_arrays_leak_nothing(monkeypatch):
    assert_no_leak(lambda: pinned_empty(8192), monkeypatch)


def test_python_exits_cleanly_with_arrays_alive_or_their_context_gone():
    code = """
        import atexit, sys
        from cuda.bindings import driver
        from pinned_empty import pinned_empty
        orphan = pinned_empty(10**7)
        driver.cuDevicePrimaryCtxReset(0)
        orphan[:] = 1
        del orphan
        kept = pinned_empty(10**7)
        print("numba" in sys.modules)
        atexit.register(lambda: print(pinned_empty(10**7).size))
    """
    assert runs_cleanly(code).split() == ["False", "10000000"]


@pytest.mark.parametrize("run", [lambda call: call(), on_a_new_thread], ids=["here", "elsewhere"])
def test_a_graph_capture_survives_the_freeing_of_an_array(run, either_way):
    device, stream = cuda.to_device(np.zeros(2, "i4")), int(side_stream())
    target, held = device.__cuda_array_interface__["data"][0], [pinned_empty(MiB, "u1")]
    address = held[0].ctypes.data
    cuda.synchronize()

    def drop():
        held.clear()
        return driver.cuThreadExchangeStreamCaptureMode(GLOBAL_MODE)

    gc.disable()  # other garbage must not be freed in mid-capture
    try:
        succeeds(driver.cuStreamBeginCapture(stream, GLOBAL_MODE))
        succeeds(driver.cuMemsetD32Async(target, 7, 1, stream))
        mode_left = run(drop)
        succeeds(driver.cuMemsetD32Async(target + 4, 8, 1, stream))
    finally:
        ended = driver.cuStreamEndCapture(stream)
        gc.enable()
    assert not cuda_knows(address)
    assert succeeds(mode_left) == GLOBAL_MODE
    graph = succeeds(driver.cuGraphInstantiate(succeeds(ended), 0))
    assert device.copy_to_host().tolist() == [0, 0]
    succeeds(driver.cuGraphLaunch(graph, stream))
    succeeds(driver.cuStreamSynchronize(stream))
    assert device.copy_to_host().tolist() == [7, 8]


def test_what_could_not_be_freed_is_kept_and_freed_later(either_way, monkeypatch):
    array, other, data = pinned_empty(MiB, "u1"), pinned_empty(5), noise(MiB)
    array[:], address = data, array.ctypes.data
    with monkeypatch.context() as patch:
        for name in ("cuMemHostUnregister", "cuMemFreeHost"):
            patch.setattr(driver, name, lambda _: (driver.CUresult.CUDA_ERROR_UNKNOWN,))
        del array
    assert cuda_knows(address)
    assert ctypes.string_at(address, MiB) == data.tobytes()
    del other
    assert not cuda_knows(address)


def test_a_kernel_and_a_copy_both_reach_it(either_way):
    array = pinned_empty((3, 1000), "i4")
    array[:] = 0
    pointer = succeeds(driver.cuMemHostGetDevicePointer(array.ctypes.data, 0))
    layout = {"shape": (array.size,), "typestr": "<i4", "data": (int(pointer), False), "version": 3}
    fill_late[BLOCKS, THREADS](cuda.from_cuda_array_interface(layout), 5)
    cuda.synchronize()
    assert (array == 5).all()
    assert same(cuda.to_device(array).copy_to_host(), array)


def test_an_allocation_that_a_reset_freed_does_not_free_its_successor():
    code = """
        from cuda.bindings import driver
        from pinned_empty import pinned_empty
        driver.cuMemHostRegister = lambda *_: (driver.CUresult.CUDA_ERROR_NOT_SUPPORTED,)
        orphan = pinned_empty(10**6)
        driver.cuDevicePrimaryCtxReset(0)
        successor = pinned_empty(10**6)
        del orphan
        successor[:] = 1
        print(int(successor.sum()))
    """
    assert runs_cleanly(code) == "1000000"
