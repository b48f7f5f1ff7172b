"""The arrays and the trees that people have in PyTorch, CuPy and JAX."""

import copy
import os

import numpy as np
import pytest
from gpu_support import MiB, fill_late, noise, same
from numba import cuda
from transfer import download, download_all, upload, upload_all

pytestmark = pytest.mark.gpu

NOT_IN_NUMPY = ["bfloat16", "float8_e4m3fn", "float8_e5m2"]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def jax():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    return pytest.importorskip("jax")


def bytes_of(tensor):
    import torch

    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize("rows", [0, 3, 3000])
@pytest.mark.parametrize("name", [*NOT_IN_NUMPY, "float16", "complex64", "int64"])
def test_tensors_of_any_dtype(torch, name, rows):
    host = torch.from_numpy(noise((3000, 1024))).view(getattr(torch, name))[:rows]
    for device in (upload(host, torch.empty_like(host, device="cuda")), upload_all(host)):
        assert (device.dtype, device.shape, device.is_cuda) == (host.dtype, host.shape, True)
        assert bytes_of(device) == bytes_of(host)
        for back in (download(device, torch.empty_like(host)), download_all(device)):
            assert (back.dtype, back.shape, back.is_cpu) == (host.dtype, host.shape, True)
            assert bytes_of(back) == bytes_of(host)
    is_tensor = name in NOT_IN_NUMPY
    assert isinstance(download(device), torch.Tensor if is_tensor else np.ndarray)
    assert torch.is_tensor(upload(host)) == is_tensor


@pytest.mark.parametrize("name", NOT_IN_NUMPY)
def test_ml_dtypes_arrays_meet_tensors_numba_and_jax(torch, jax, name):
    host = noise((700, 600), getattr(pytest.importorskip("ml_dtypes"), name))
    tensor = upload(host, torch.empty(host.shape, dtype=getattr(torch, name), device="cuda"))
    assert bytes_of(tensor) == host.tobytes()
    for back in (
        download(tensor, np.zeros_like(host)),
        download(upload(host)),
        download(jax.device_put(host)),
    ):
        assert (back.dtype, back.tobytes()) == (host.dtype, host.tobytes())


@pytest.mark.parametrize("with_stream", [False, True])
def test_a_jax_array_is_waited_for_and_never_written(jax, with_stream):
    count_up = jax.jit(lambda x: jax.lax.fori_loop(0, 2000, lambda _, y: y * 3 % 7, x))
    ones, stream = jax.numpy.ones(MiB, "int32"), cuda.stream() if with_stream else None
    count_up(ones).block_until_ready()
    assert (download(count_up(ones), stream=stream) == pow(3, 2000, 7)).all()
    with pytest.raises(ValueError, match="read-only"):
        upload(np.zeros(MiB, "i4"), ones)


def test_each_array_of_a_tree_comes_back_in_its_own_library(torch, jax):
    cupy, data = pytest.importorskip("cupy"), noise(1000, "i4")
    on_cpu = jax.device_put(data, jax.devices("cpu")[0])
    tree = upload_all({"arrays": [data, torch.from_numpy(data), on_cpu], "other": ("text", 3)})
    assert isinstance(tree["arrays"][0], cuda.devicearray.DeviceNDArray)
    assert tree["arrays"][1].is_cuda
    assert tree["arrays"][2].device.platform == "gpu"
    tree["arrays"].append(cupy.asarray(data))
    back = download_all(tree)
    assert [*map(type, back["arrays"])] == [np.ndarray, torch.Tensor, np.ndarray, np.ndarray]
    assert all(same(np.asarray(each), data) for each in back["arrays"])
    assert back["other"] == ("text", 3)


@pytest.mark.parametrize("in_a_tree", [False, True])
def test_an_upload_into_a_saved_tensor_fails_the_backward_pass(torch, in_a_tree):
    weight, x = torch.ones(4, device="cuda", requires_grad=True), torch.ones(4, device="cuda")
    y = (weight * x).sum()
    upload_all([torch.zeros(4)], [x]) if in_a_tree else upload(np.full(4, 2, "f4"), x)
    with pytest.raises(RuntimeError, match="inplace operation"):
        y.backward()


def test_a_download_into_a_saved_tensor_does_too(torch):
    weight, x = torch.ones(4, requires_grad=True), torch.ones(4)
    y = (weight * x).sum()
    download(torch.zeros(4, device="cuda"), x)
    with pytest.raises(RuntimeError, match="inplace operation"):
        y.backward()


def test_parameters_and_inference_tensors(torch):
    weight = torch.nn.Parameter(torch.ones(4, device="cuda"))
    assert upload(torch.nn.Parameter(torch.arange(4.0)), weight) is weight
    assert download(weight).tolist() == [0, 1, 2, 3]
    with torch.inference_mode():
        out = torch.zeros(4, device="cuda")
        assert upload(torch.ones(4), out).tolist() == [1] * 4


def test_tensors_whose_memory_is_not_their_values_are_refused(torch):
    with pytest.raises(ValueError, match="resolve_conj"):
        download(torch.full((4,), 1j, device="cuda").conj())
    for size in (1, 4):
        with pytest.raises(ValueError, match="resolve_neg"):
            download_all(torch.full((size,), 1j, device="cuda").conj().imag, torch.zeros(size))
    with pytest.raises(TypeError, match="sparse"):
        download_all(torch.eye(4, device="cuda").to_sparse(), torch.eye(4))
    with pytest.raises(TypeError, match="on the GPU"):
        download(torch.ones(4))
    with pytest.raises(TypeError, match=r"\['w'\].*meta"):
        upload_all({"w": torch.ones(4, device="meta")})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_channels_last_keeps_its_order_and_meets_any_other(torch, dtype):
    plain = torch.randn(8, 16, 32, 64).to(getattr(torch, dtype))
    host = plain.to(memory_format=torch.channels_last)
    device = upload_all(host)
    assert device.stride() == download_all(device).stride() == host.stride()
    assert torch.as_tensor(download(device)).stride() == host.stride()
    assert torch.equal(download(device, torch.zeros_like(plain)), plain)
    assert torch.equal(upload(plain, torch.zeros_like(device)).cpu(), plain)


def test_a_bfloat16_transformer_gives_the_same_logits(torch):
    torch.manual_seed(0)
    layers = [torch.nn.TransformerEncoderLayer(512, 8, batch_first=True) for _ in range(4)]
    model = torch.nn.Sequential(torch.nn.Embedding(5000, 512), *layers, torch.nn.Linear(512, 5000))
    model[-1].weight = model[0].weight
    model, tokens = model.bfloat16().eval(), torch.randint(5000, (2, 64), device="cuda")
    state, reference = model.state_dict(), copy.deepcopy(model).cuda()
    sent = upload_all(state)
    assert sent["0.weight"] is sent["5.weight"]
    assert sent._metadata == state._metadata
    assigned, filled = copy.deepcopy(model).to("meta"), copy.deepcopy(reference)
    assigned.load_state_dict(sent, assign=True)
    with torch.no_grad():
        torch._foreach_zero_(list(filled.parameters()))
        upload_all(state, filled.state_dict())
        assert torch.equal(assigned(tokens), reference(tokens))
        assert torch.equal(filled(tokens), reference(tokens))
    back = download_all(sent)
    assert back["0.weight"] is back["5.weight"]
    assert all(torch.equal(back[name], state[name]) for name in state)


def test_an_optimisers_state_goes_into_the_same_buffers_twice_and_comes_back(torch):
    weight = torch.nn.Parameter(torch.ones(100_000, device="cuda"))
    optimiser, saved = torch.optim.Adam([weight]), None
    for step in (1, 2):
        weight.grad = torch.full_like(weight, step)
        optimiser.step()
        before, saved = saved, download_all(optimiser.state_dict(), saved)
    state = saved["state"][0]
    assert state["exp_avg"] is before["state"][0]["exp_avg"]
    assert torch.equal(state["exp_avg"], optimiser.state[weight]["exp_avg"].cpu())
    assert state["step"] == 2
    state["step"] = state["step"].clone()  # it passed through, so it is still the optimiser's own
    optimiser.step()
    upload_all(saved, optimiser.state_dict())
    assert torch.equal(optimiser.state[weight]["exp_avg"].cpu(), state["exp_avg"])
    assert optimiser.state[weight]["step"] == 2


def test_many_small_tensors_from_the_caching_allocator(torch):
    sizes = np.random.default_rng(0).choice([1, 512, 1000, 4096, 2**16, 2**18, MiB + 1], 600)
    host = [torch.from_numpy(noise(size, seed=seed)) for seed, size in enumerate(sizes)]
    host[::7] = [tensor.pin_memory() for tensor in host[::7]]
    device = upload_all(host)
    assert torch.equal(torch.cat(device).cpu(), torch.cat(host))
    assert torch.equal(torch.cat(download_all(device)), torch.cat(host))


@pytest.mark.parametrize("as_handle", [False, True])
def test_a_new_tensor_on_a_side_stream_gets_no_memory_that_is_still_in_use(torch, as_handle):
    side, host = torch.cuda.Stream(), torch.arange(MiB, dtype=torch.int32)
    upload_all(host, stream=side)  # so that nothing below has to allocate, which would wait
    freed = torch.empty_like(host, device="cuda")
    fill_late[256, 128](cuda.as_cuda_array(freed), 5)
    del freed
    device = upload_all(host, stream=side.cuda_stream if as_handle else side)
    torch.cuda.synchronize()
    assert torch.equal(device.cpu(), host)
