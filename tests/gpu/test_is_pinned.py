import numpy as np
import pytest
from cuda.bindings import driver
from gpu_support import (
    GiB,
    each_view,
    error_after_fork,
    mapped_file,
    noise,
    on_a_new_thread,
    runs_cleanly,
)
from is_pinned import is_pinned
from numba import cuda

pytestmark = pytest.mark.gpu


@each_view
def test_a_view_is_as_pinned_as_its_array(view):
    pinned, pageable = view(cuda.pinned_array((64, 48), "f4")), view(noise((64, 48), "f4"))
    assert is_pinned(pinned) is True
    assert is_pinned(pageable) is (pageable.size == 0)


def test_every_byte_counts():
    array, rng = noise(40_000), np.random.default_rng(0)
    marks = [0, 4999, 5000, 5001, 8999, 9000, 9001, 12_999, 13_000, 13_001, 20_000, 30_000, 39_999]
    pinned = np.zeros(array.size, bool)
    pinned[5000:13_000] = pinned[20_000:30_000] = True
    with cuda.pinned(array[5000:9000], array[9000:13_000], array[20_000:30_000]):
        for _ in range(300):
            start, stop = sorted(rng.choice(marks, 2, replace=False))
            part = array[start:stop][:: rng.choice([1, -1])]
            assert is_pinned(part) == pinned[start:stop].all(), (start, stop)
    assert not is_pinned(array[5000:9000])


def test_an_array_over_4_gib():
    array = np.empty(4 * GiB + 4096, "u1")
    with cuda.pinned(array[:8192]):
        assert not is_pinned(array)
    with cuda.pinned(array[:-1]):
        assert is_pinned(array[:-1])
        assert not is_pinned(array)


def test_other_kinds_of_memory(tmp_path):
    torch, cupyx = pytest.importorskip("torch"), pytest.importorskip("cupyx")
    assert is_pinned(torch.empty(1001, pin_memory=True).numpy())
    assert is_pinned(cupyx.empty_pinned(1001))
    assert is_pinned(cuda.mapped_array(1001))
    assert not is_pinned(mapped_file(tmp_path, noise(5000), "r"))


def test_from_a_thread_that_never_used_cuda():
    pinned = cuda.pinned_array(10)
    assert on_a_new_thread(lambda: [is_pinned(pinned), is_pinned(noise(10))]) == [True, False]


def test_after_fork():
    pinned = cuda.pinned_array(10)
    assert "after fork" in error_after_fork(lambda: is_pinned(pinned))


def test_it_opens_no_context():
    code = """
        import numpy as np
        from cuda.bindings import driver
        from is_pinned import is_pinned
        print(is_pinned(np.ones(3)), driver.cuDevicePrimaryCtxGetState(0)[2])
    """
    assert runs_cleanly(code) == "False 0"


@pytest.mark.parametrize("dtype", ["float32", "bool", "bfloat16", "float8_e4m3fn"])
def test_a_tensor_in_any_dtype(dtype):
    torch = pytest.importorskip("torch")
    pinned = torch.empty((6, 8), dtype=getattr(torch, dtype), pin_memory=True)
    parameter = torch.nn.Parameter(pinned, requires_grad=pinned.is_floating_point())
    assert all(map(is_pinned, [pinned, pinned.T[1:], pinned[2, 3], parameter]))
    assert not is_pinned(torch.empty((6, 8), dtype=pinned.dtype))


def test_asking_leaves_a_tensor_resizable():
    tensor = pytest.importorskip("torch").ones(3)
    assert not is_pinned(tensor)
    assert tensor.resize_(1000).numel() == 1000


def test_a_tensor_without_plain_host_memory_is_refused():
    torch = pytest.importorskip("torch")

    class Wrapper(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    cut_short = torch.ones(9)[5:]
    cut_short.untyped_storage().resize_(8)
    for tensor in [
        torch.empty(3, device="cuda"),
        torch.empty(3, device="meta"),
        torch.ones(3).to_sparse(),
        torch.Tensor._make_wrapper_subclass(Wrapper, (3,), strides=(1,), storage_offset=1),
        cut_short,
    ]:
        with pytest.raises(TypeError, match="not a GPU, meta, sparse"):
            is_pinned(tensor)


def test_a_range_reported_in_device_addresses(monkeypatch):
    array, shift = noise(30_000), 2**50
    describe, translate = driver.cuPointerGetAttributes, driver.cuMemHostGetDevicePointer

    def shifted_range(*arguments):
        error, (kind, first, size) = describe(*arguments)
        return error, [kind, int(first or 0) + shift, size]

    def shifted_pointer(*arguments):
        error, pointer = translate(*arguments)
        return error, None if error else int(pointer) + shift

    parts = [array[:20_000], array[9_000:11_000], array[:20_001]]
    with cuda.pinned(array[:10_000], array[10_000:20_000]), monkeypatch.context() as patch:
        patch.setattr(driver, "cuPointerGetAttributes", shifted_range)
        patch.setattr(driver, "cuMemHostGetDevicePointer", shifted_pointer)
        assert on_a_new_thread(lambda: list(map(is_pinned, parts))) == [True, True, False]
