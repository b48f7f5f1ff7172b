import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gpu_support import (
    BLOCKS,
    THREADS,
    VIEWS,
    GiB,
    assert_no_leak,
    double,
    error_after_fork,
    mapped_file,
    noise,
    on_a_new_thread,
    same,
)
from numba import cuda
from zero_copy import device_view

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*Host array used")]


@cuda.jit
def negate(matrix):
    for row in range(cuda.grid(1), matrix.shape[0], cuda.gridsize(1)):
        for column in range(matrix.shape[1]):
            matrix[row, column] = -matrix[row, column]


def counting(shape, dtype="i4"):
    array = cuda.pinned_array(shape, dtype)
    array[...] = np.arange(1, 1 + array.size).reshape(array.shape)
    return array


def doubled(view):
    out = cuda.device_array(view.shape, view.dtype)
    double[BLOCKS, THREADS](view, out)
    return out.copy_to_host()


@pytest.mark.parametrize("seed", range(4))
def test_a_kernel_changes_exactly_the_elements_of_a_view(seed):
    rng, array = np.random.default_rng(seed), counting((40, 30))
    expected = array.copy()
    for _ in range(20):
        index = tuple(slice(rng.integers(25), None, rng.choice([1, 2, -1, -3])) for _ in range(2))
        axes = rng.permutation(2)
        negate[BLOCKS, THREADS](device_view(array[index].transpose(axes)))
        cuda.synchronize()
        expected[index] *= -1
        assert same(array, expected)


@pytest.mark.parametrize(
    "name", ["whole", "empty", "0-d", "odd-sized", "Fortran", "read-only", "structured"]
)
def test_a_view_has_its_arrays_shape_dtype_and_bytes(name):
    array = VIEWS[name](counting((40, 30), "f4"))
    assert same(device_view(array).copy_to_host(), array)


@pytest.mark.parametrize("name", ["broadcast", "byte-swapped"])
def test_what_a_kernel_would_misread_is_refused(name):
    with pytest.raises(ValueError, match=r"broadcast|byte order"):
        device_view(VIEWS[name](counting((40, 30), "f4")))


def test_a_reversed_view_refuses_to_be_sliced():
    view = device_view(counting(10)[::-1])
    with pytest.raises(ValueError, match="slice the NumPy array first"):
        view[1:3]
    with pytest.raises(ValueError, match="slice the NumPy array first"):
        view[:] = 0


def test_memory_that_is_not_all_pinned_is_refused():
    array = noise(10_000)
    with pytest.raises(ValueError, match="not pinned"):
        device_view(array)
    with cuda.pinned(array[:-1]), pytest.raises(ValueError, match="not pinned"):
        device_view(array)


def test_past_4_gib_with_no_gpu_memory():
    array = np.empty(GiB + 100, "i4")
    array[-50:] = np.arange(50)
    with cuda.pinned(array):
        view = device_view(array)
        assert view.__cuda_array_interface__["shape"] == array.shape
        assert same(doubled(view[-50:]), 2 * array[-50:])


def test_mapped_arrays_and_files(tmp_path):
    mapped, file = cuda.mapped_array(100, "i4"), mapped_file(tmp_path, noise(5000, "i4"), "c")
    np.asarray(mapped)[:] = 4
    assert (doubled(device_view(mapped)[10:]) == 8).all()
    with cuda.pinned(file):
        assert same(doubled(device_view(file)), 2 * np.asarray(file))


def test_a_slice_of_a_view_keeps_the_array_alive():
    array = counting(100)
    alive, part = weakref.ref(array), device_view(array)[10:20]
    del array
    gc.collect()
    assert alive() is not None
    assert doubled(part).tolist() == list(range(22, 42, 2))
    del part
    gc.collect()
    assert alive() is None


def test_a_view_refuses_to_outlive_its_pin():
    array = noise(5000, "i4")
    with cuda.pinned(array):
        view = device_view(array)
        part = view[5:]
        assert same(doubled(view), 2 * array)
    for use in [doubled, cuda.as_cuda_array]:
        for each in (view, part):
            with pytest.raises(RuntimeError, match="no longer pinned"):
                use(each)
    cuda.synchronize()  # the context is unharmed


def test_cupy_and_pytorch_write_through_it():
    cupy, torch = pytest.importorskip("cupy"), pytest.importorskip("torch")
    array = counting(100)
    cupy.asarray(device_view(array))[:50].fill(0)
    torch.as_tensor(device_view(array), device="cuda")[50:].fill_(7)
    cuda.synchronize()
    assert array.tolist() == [0] * 50 + [7] * 50


def test_from_many_threads_and_one_that_never_used_cuda():
    array = counting((8, 100))
    with ThreadPoolExecutor(4) as threads:
        views = [
            *threads.map(device_view, array[1:]),
            on_a_new_thread(lambda: device_view(array[0])),
        ]
    assert same(np.stack([doubled(view) for view in views]), 2 * np.roll(array, -1, 0))


def test_after_fork():
    array = counting(5)
    assert "after fork" in error_after_fork(lambda: device_view(array))


def test_a_thousand_views_leak_nothing(monkeypatch):
    array = counting(100)
    assert_no_leak(lambda: device_view(array), monkeypatch)


@pytest.mark.parametrize(
    ("dtype", "seen_as"), [("float32", "f4"), ("bfloat16", "i2"), ("float8_e4m3fn", "i1")]
)
def test_a_tensor_is_seen_in_its_dtype_or_as_integers(dtype, seen_as):
    torch, data = pytest.importorskip("torch"), noise((40, 32))
    pinned = torch.tensor(data).pin_memory().view(getattr(torch, dtype))
    view = device_view(torch.nn.Parameter(pinned))
    assert same(view.copy_to_host(), data.view(seen_as))
    on_gpu = torch.as_tensor(view, device="cuda").view(pinned.dtype)
    assert on_gpu.shape == pinned.shape
    assert on_gpu.data_ptr() == view.__cuda_array_interface__["data"][0]


def test_a_kernel_changes_exactly_the_elements_of_a_sliced_tensor():
    torch = pytest.importorskip("torch")
    expected = torch.arange(1, 1201, dtype=torch.int32).reshape(40, 30)
    tensor = expected.pin_memory()
    negate[BLOCKS, THREADS](device_view(tensor[3::2, 5:].T))
    cuda.synchronize()
    expected[3::2, 5:] *= -1
    assert torch.equal(tensor, expected)


def test_a_lazy_view_is_refused_since_its_memory_holds_other_values():
    torch = pytest.importorskip("torch")
    tensor = torch.ones(4, dtype=torch.complex64, pin_memory=True)
    for lazy in (tensor.conj(), tensor.conj().imag):
        with pytest.raises(TypeError, match="resolve_conj"):
            device_view(lazy)


def test_an_array_of_ml_dtypes_keeps_its_dtype():
    ml_dtypes, array = pytest.importorskip("ml_dtypes"), counting(100)
    for dtype in (ml_dtypes.bfloat16, ml_dtypes.float8_e5m2):
        copy = device_view(array.view(dtype)).copy_to_host()
        assert (copy.dtype, copy.tobytes()) == (dtype, array.tobytes())
