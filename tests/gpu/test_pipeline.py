import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver
from gpu_support import (
    BLOCKS,
    DTYPES,
    THREADS,
    VIEWS,
    GiB,
    MiB,
    assert_no_leak,
    double,
    error_after_fork,
    fill_late,
    mapped_file,
    noise,
    on_a_new_thread,
    same,
    side_stream,
)
from numba import cuda
from pipeline import pipeline

pytestmark = pytest.mark.gpu


@cuda.jit
def add_rows(matrix, sums):
    for row in range(cuda.grid(1), matrix.shape[0], cuda.gridsize(1)):
        sums[row] = matrix[row, 0] + matrix[row, 1]


def doubling(chunk_in, chunk_out, stream):
    double[BLOCKS, THREADS, stream](chunk_in, chunk_out)


def copying(chunk_in, chunk_out, stream):
    to, origin = (each.__cuda_array_interface__["data"][0] for each in (chunk_out, chunk_in))
    assert not driver.cuMemcpyAsync(to, origin, chunk_in.nbytes, int(stream))[0]


def pinned(array):
    copy = cuda.pinned_array(array.shape, array.dtype)
    copy[...] = array
    return copy


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_row_arrives_whatever_the_chunk_size(dtype):
    rng = np.random.default_rng(np.dtype(dtype).num)
    for turn in range(6):
        shape = (int(rng.integers(1, 60)), *map(int, rng.integers(1, 9, rng.integers(3))))
        source, out = noise(shape, dtype, turn), np.zeros(shape, dtype)
        row = source[:1].nbytes
        chunk_bytes = rng.choice([1, row, 3 * row - 1, 3 * row, source.nbytes - 1 or 1, 2**40])
        with cuda.pinned(*[source, out][turn % 3 :]):
            assert pipeline(copying, source, out, chunk_bytes=chunk_bytes) is out
        assert same(out, source), (shape, chunk_bytes)


@pytest.mark.parametrize("dtype", ["u1", [("x", "u1"), ("y", "f4")]], ids=str)
def test_chunks_keep_their_dtype_and_start_aligned(dtype):
    source, seen = noise((100, 3), dtype), set()

    def launch(*arguments):
        seen.update((a.dtype, a.__cuda_array_interface__["data"][0] % 256) for a in arguments[:2])
        copying(*arguments)

    assert same(pipeline(launch, source, np.zeros_like(source), chunk_bytes=50), source)
    assert seen == {(source.dtype, 0)}


def test_the_ends_may_differ_in_dtype_and_width():
    source, out = pinned(noise((100_001, 2), "i2")), pinned(np.zeros(100_001, "i8"))
    pipeline(lambda a, b, s: add_rows[BLOCKS, THREADS, s](a, b), source, out, chunk_bytes=50_000)
    assert same(out, source.sum(1, "i8"))


@pytest.mark.parametrize("slow", ["kernel", "download"])
def test_no_buffer_is_reused_before_it_is_free(slow):
    source, spare = pinned(noise(8 * 1024, "i4")), cuda.device_array(1, "i4")
    out = pinned(np.zeros((source.size, 1 if slow == "kernel" else 2048), "i4"))

    def launch(chunk_in, chunk_out, stream):
        if slow == "kernel":
            fill_late[BLOCKS, THREADS, stream](spare, 0)
        double[BLOCKS, THREADS, stream](chunk_in, chunk_out[:, -1])

    pipeline(launch, source, out, chunk_bytes=out.nbytes // 8)
    assert same(out[:, -1], 2 * source)


def test_in_place_past_4_gib():
    array = np.arange(GiB // 2 + 1001)
    with cuda.pinned(array):
        pipeline(doubling, array, array)
    assert same(array[::997], np.arange(0, 2 * array.size, 2 * 997))
    assert int(array.sum()) == array.size * (array.size - 1)


@pytest.mark.parametrize("name", VIEWS)
def test_an_awkward_source_gives_the_right_bytes_or_is_refused_untouched(name):
    source = VIEWS[name](noise((40, 30), "f4"))
    out = np.zeros(source.shape, source.dtype)
    if name in ("whole", "empty", "odd-sized", "read-only", "structured"):
        assert same(pipeline(copying, source, out, chunk_bytes=500), source)
    else:
        with pytest.raises(ValueError, match="C order and native byte order"):
            pipeline(copying, source, out)
        assert not out.any()


def test_a_mapped_file(tmp_path):
    source = mapped_file(tmp_path, noise(MiB, "i4"), "r")
    assert same(pipeline(doubling, source, np.zeros(MiB, "i4"), chunk_bytes=MiB), 2 * source)


def test_a_partly_pinned_end_is_explained():
    source = noise(10_000, "i4")
    with cuda.pinned(source[:5000]), pytest.raises(RuntimeError, match="pin each array whole"):
        pipeline(doubling, source, np.zeros_like(source))


def test_it_waits_for_earlier_work_on_the_source():
    source, device, stream = (
        pinned(np.zeros(MiB, "i4")),
        cuda.device_array(MiB, "i4"),
        side_stream(),
    )
    out = pipeline(doubling, source, pinned(source))
    fill_late[BLOCKS, THREADS, stream](device, 4)
    device.copy_to_host(source, stream=stream)
    assert (pipeline(doubling, source, out) == 8).all()


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_after_an_error_nothing_is_still_writing_and_the_next_call_works(error):
    source, out, calls = pinned(noise(6000, "i4")), pinned(np.zeros(6000, "i4")), []

    def launch(chunk_in, chunk_out, stream):
        calls.append(stream)
        if len(calls) == 3:
            raise error
        fill_late[BLOCKS, THREADS, stream](chunk_out, 1)

    with pytest.raises(error):
        pipeline(launch, source, out, chunk_bytes=4000)
    out[:] = 0
    time.sleep(0.2)
    assert not out.any()
    assert same(pipeline(doubling, source, out), 2 * source)


def test_cupy_and_pytorch_can_do_the_work():
    cupy, torch = pytest.importorskip("cupy"), pytest.importorskip("torch")

    def with_cupy(chunk_in, chunk_out, stream):
        with cupy.cuda.Stream.from_external(stream):
            cupy.copyto(cupy.asarray(chunk_out), cupy.asarray(chunk_in))

    def with_torch(chunk_in, chunk_out, stream):
        with torch.cuda.stream(torch.cuda.ExternalStream(int(stream))):
            tensors = [torch.as_tensor(each, device="cuda") for each in (chunk_out, chunk_in)]
            tensors[0].copy_(tensors[1])

    source = pinned(noise(MiB + 1, "i4"))
    for launch in (with_cupy, with_torch):
        assert same(pipeline(launch, source, pinned(0 * source), chunk_bytes=MiB // 2), source)


def test_from_many_threads_and_one_that_never_used_cuda():
    def run(seed):
        source = noise(50_000, "i4", seed)
        return same(pipeline(doubling, source, 0 * source, chunk_bytes=30_000), 2 * source)

    assert on_a_new_thread(lambda: run(0))
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(run, range(12)))


def test_after_fork():
    assert "after fork" in error_after_fork(lambda: pipeline(copying, noise(9), noise(9)))


def test_a_thousand_calls_leak_nothing(monkeypatch):
    array = pinned(noise(1000))
    assert_no_leak(lambda: pipeline(copying, array, array, chunk_bytes=600), monkeypatch)


@pytest.mark.parametrize(
    ("dtype", "seen_as"), [("float32", "f4"), ("bfloat16", "i2"), ("float8_e4m3fn", "i1")]
)
def test_tensors_in_any_dtype(dtype, seen_as):
    torch, seen = pytest.importorskip("torch"), set()
    data = torch.tensor(noise((101, 32)))
    source = torch.nn.Parameter(data.pin_memory().view(getattr(torch, dtype))[1:])
    out = torch.zeros_like(data[1:]).view(source.dtype)

    def launch(*arguments):
        seen.update(chunk.dtype for chunk in arguments[:2])
        copying(*arguments)

    assert pipeline(launch, source, out, chunk_bytes=500) is out
    assert torch.equal(out.view(torch.uint8), data[1:])
    assert seen == {np.dtype(seen_as)}


def test_autograd_hears_that_out_changed_and_that_the_source_did_not():
    torch = pytest.importorskip("torch")
    weight, source, out = torch.ones(8, requires_grad=True), torch.ones(8), torch.zeros(8)
    from_source, from_out = (weight * source).sum(), (weight * out).sum()
    pipeline(copying, source, out)
    from_source.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        from_out.backward()


def test_arrays_of_ml_dtypes():
    ml_dtypes = pytest.importorskip("ml_dtypes")
    for dtype in (ml_dtypes.bfloat16, ml_dtypes.float8_e5m2):
        source, out = noise((101, 3), dtype), np.zeros((101, 3), dtype)
        assert pipeline(copying, source, out, chunk_bytes=50).tobytes() == source.tobytes()
