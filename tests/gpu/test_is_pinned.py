import numpy as np
import pytest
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
