import importlib.util
import os
import subprocess
import sys
import textwrap
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from cuda.bindings import driver
from gpu_support import (
    BLOCKS,
    SNIPPETS,
    THREADS,
    GiB,
    MiB,
    assert_no_leak,
    cuda_knows,
    each_view,
    error_after_fork,
    fill_late,
    is_idle,
    mapped_file,
    noise,
    on_a_new_thread,
    refuse_pinning,
    runs_cleanly,
    same,
    side_stream,
)
from numba import cuda
from pin import pin

pytestmark = pytest.mark.gpu


def ends_are_pinned(array):
    first, end = np.lib.array_utils.byte_bounds(array)
    return [cuda_knows(first), cuda_knows(end - 1)]


def is_usable(array):
    """Pinned, and a copy may span all of it."""
    return all(ends_are_pinned(array)) and same(cuda.to_device(array).copy_to_host(), array)


@each_view
def test_any_view_is_pinned_for_the_block_only(view):
    array = view(noise((300, 200), "f4"))
    with pin(array) as given:
        assert given is array
        assert all(ends_are_pinned(array)) == bool(array.size)
    assert not any(ends_are_pinned(array))
    assert same(array, view(noise((300, 200), "f4")))


def test_an_array_over_4_gib():
    array = np.empty(4 * GiB + 3, "u1")
    with pin(array):
        assert all(ends_are_pinned(array))
    assert not any(ends_are_pinned(array))


@pytest.mark.parametrize("mode", ["r", "c", "r+"])
def test_a_mapped_file_is_pinned_or_the_refusal_is_explained(mode, tmp_path):
    array = mapped_file(tmp_path, noise(MiB), mode)
    try:
        with pin(array):
            assert is_usable(np.asarray(array))
    except RuntimeError as error:
        assert mode == "r+"  # whether it can be depends on the file system
        assert "mapped for writing" in str(error)
    assert not any(ends_are_pinned(array))


@pytest.mark.parametrize("seed", range(8))
def test_blocks_nest_overlap_and_end_in_any_order(seed):
    rng, array, open_blocks = np.random.default_rng(seed), noise(20_000), []
    for _ in range(25):
        if open_blocks and rng.random() < 0.45:
            open_blocks.pop(rng.integers(len(open_blocks)))[1].close()
        else:
            start, stop = sorted(1000 * rng.choice(21, 2, replace=False))
            open_blocks.append((array[start:stop], ExitStack()))
            open_blocks[-1][1].enter_context(pin(array[start:stop]))
        assert all(is_usable(part) for part, _ in open_blocks)
    for _, block in open_blocks:
        block.close()
    assert not any(cuda_knows(array.ctypes.data + at) for at in range(0, array.size, 500))


def test_memory_that_other_code_pinned_stays_pinned():
    allocated, registered = cuda.pinned_array(1000), noise(10_000)
    with cuda.pinned(registered):
        with pin(allocated), pin(registered), pin(registered[7:90]):
            pass
        assert all(ends_are_pinned(allocated) + ends_are_pinned(registered))


def test_a_part_that_other_code_pinned_is_explained_and_nothing_is_lost():
    array = noise(30_000)
    with cuda.pinned(array[20_000:25_000]), pin(array[:10_000]):
        with pytest.raises(RuntimeError, match="Other code has pinned a part"), pin(array):
            pass
        assert is_usable(array[:10_000])
        assert is_usable(array[20_000:25_000])
    assert not any(ends_are_pinned(array))


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_unpins_even_while_its_traceback_is_kept(error):
    array = noise(10_000)
    with pytest.raises(error) as kept, pin(array):
        raise error
    assert kept.tb
    assert not any(ends_are_pinned(array))


def test_leaving_waits_for_a_copy_in_flight():
    array, stream = np.zeros(4 * MiB, "i4"), side_stream()
    device = cuda.to_device(array)
    with pin(array):
        fill_late[BLOCKS, THREADS, stream](device, 7)
        device.copy_to_host(array, stream=stream)
        assert not is_idle(stream)
    assert is_idle(stream)
    assert (array == 7).all()


def test_the_array_lives_as_long_as_it_is_pinned_and_no_longer():
    array = np.ones(10_000)
    alive = weakref.ref(array)
    with pin(array):
        del array
        assert alive() is not None
    assert alive() is None


def test_threads_pin_overlapping_parts_at_once():
    array = noise(MiB)

    def use(index):
        part = array[index * 10_000 :][:300_000]
        with pin(part):
            return same(cuda.to_device(part).copy_to_host(), part)

    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(use, range(60)))
    assert not any(cuda_knows(array.ctypes.data + at) for at in range(0, MiB, 10_000))


def test_from_a_thread_that_never_used_cuda():
    array = noise(10_000)

    def use():
        with pin(array):
            return ends_are_pinned(array)

    assert on_a_new_thread(use) == [True, True]


def test_after_fork():
    assert "after fork" in error_after_fork(lambda: pin(noise(100)).__enter__())


def test_a_refusal_names_its_cause_and_leaves_no_error_behind(monkeypatch):
    torch, array = pytest.importorskip("torch"), noise(10_000)
    with cuda.pinned(array[50:60]), pytest.raises(RuntimeError), pin(array):
        pass
    with monkeypatch.context() as patch:
        refuse_pinning(patch)
        with pytest.raises(RuntimeError, match=r"OUT_OF_MEMORY.*WSL"), pin(array):
            pass
    assert torch.ones(3, device="cuda").sum().item() == 3
    assert not driver.cuCtxSynchronize()[0]
    with pin(array):
        assert torch.from_numpy(array).is_pinned()


def test_a_thousand_blocks_leak_nothing(monkeypatch):
    def use():
        with pin(np.ones(8192)):
            pass

    assert_no_leak(use, monkeypatch)


def test_python_exits_cleanly_from_inside_a_block():
    code = """
        import sys, numpy as np
        from pin import pin
        block = pin(np.ones(10**6))
        block.__enter__()
        print("numba" in sys.modules)
    """
    assert runs_cleanly(code) == "False"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e5m2"])
def test_a_parameter_in_any_dtype(dtype):
    torch = pytest.importorskip("torch")
    data = torch.tensor(noise((40, 64)))
    parameter = torch.nn.Parameter(data.view(getattr(torch, dtype)))
    ends = [data.data_ptr(), data.data_ptr() + data.nbytes - 1]
    with pin(parameter) as given:
        assert given is parameter
        assert all(map(cuda_knows, ends))
        on_gpu = parameter.detach().to("cuda", non_blocking=True)
    assert not any(map(cuda_knows, ends))
    assert torch.equal(on_gpu.cpu().view(torch.uint8), data)
    assert parameter.untyped_storage().resizable()


def test_a_parameters_memory_lives_on_when_its_data_is_replaced():
    torch, array = pytest.importorskip("torch"), np.ones(10_000)
    parameter, alive = torch.nn.Parameter(torch.from_numpy(array)), weakref.ref(array)
    del array
    with pin(parameter):
        parameter.data = torch.zeros(1, dtype=torch.float64)  # as `model.cuda()` does
        assert alive() is not None
    assert alive() is None


def test_an_array_of_ml_dtypes():
    ml_dtypes = pytest.importorskip("ml_dtypes")
    for dtype in (ml_dtypes.bfloat16, ml_dtypes.float8_e5m2):
        with pin(noise(5000, dtype)) as array:
            assert all(ends_are_pinned(array.view("u1")))
        assert not any(ends_are_pinned(array.view("u1")))


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
def test_a_jax_array_on_the_cpu():
    code = """
        import jax.numpy as jnp
        from cuda.bindings import driver
        from pin import pin
        kind = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
        array = jnp.ones(5000, "bfloat16")
        last = array.unsafe_buffer_pointer() + array.nbytes - 1
        with pin(array) as given:
            print(given is array, not driver.cuPointerGetAttribute(kind, last)[0])
        print(not driver.cuPointerGetAttribute(kind, last)[0])
    """
    done = subprocess.run(  # JAX starts threads, warns at every fork, and logs as it pleases
        [sys.executable, "-B", "-c", textwrap.dedent(code)],
        cwd=SNIPPETS,
        env={**os.environ, "JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.stdout.split() == ["True", "True", "False"], done.stderr


def test_an_array_that_could_not_be_unpinned_is_kept_until_it_can_be(monkeypatch):
    array = np.ones(10_000)
    address, alive = array.ctypes.data, weakref.ref(array)
    with monkeypatch.context() as patch:
        refusal = driver.CUresult.CUDA_ERROR_UNKNOWN
        patch.setattr(driver, "cuMemHostUnregister", lambda _: (refusal,))
        with pin(array):
            del array
    assert alive() is not None
    assert cuda_knows(address)
    with pin(np.ones(10)):
        pass
    assert alive() is None
    assert not cuda_knows(address)


def test_it_does_not_keep_its_callers_context_open():
    code = """
        import numpy as np
        from cuda.bindings import driver
        from pin import pin
        driver.cuInit(0)
        driver.cuDevicePrimaryCtxRetain(0)
        with pin(np.ones(1000)):
            pass
        print(driver.cuDevicePrimaryCtxGetState(0)[2])
        driver.cuDevicePrimaryCtxRelease(0)
        print(driver.cuDevicePrimaryCtxGetState(0)[2])
    """
    assert runs_cleanly(code).split() == ["1", "0"]
