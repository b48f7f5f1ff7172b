"""What a transfer waits for, and in which context it runs."""

from types import SimpleNamespace

import numpy as np
import pytest
from cuda.bindings import driver
from stand_in import MiB, noise, same

pytestmark = pytest.mark.xdist_group("stand-in")

each_path = pytest.mark.parametrize("data", [noise(100), noise(MiB)], ids=["direct", "staged"])
SMALL = noise(100)


def is_busy(gpus, stream):
    """Starts slow work on the stream. The function returned says whether it is still undone."""
    spare = gpus.blank_like(SMALL)
    gpus.write_late(stream, spare, SMALL)
    return lambda: not spare.memory.any()


@each_path
@pytest.mark.parametrize("named", [None, 1, 2])
def test_without_a_stream_of_its_own_an_array_waits_for_every_stream(transfer, gpus, data, named):
    device = gpus.blank_like(data, stream=named, gpu=1)
    gpus.write_late(gpus.stream(1), device, data)
    assert same(transfer.download(device), data)
    gpus.write_late(gpus.stream(1), device, data)
    transfer.upload(np.zeros_like(data), device)
    assert not (gpus.alive() or device.memory.any())


@each_path
@pytest.mark.parametrize("named_by", ["the array", "the caller"])
def test_a_named_stream_is_waited_for_and_no_other(transfer, gpus, data, named_by):
    stream, others = gpus.stream(), [is_busy(gpus, gpus.stream(0, n)) for n in (0, 2)]
    options = {"stream": stream} if named_by == "the caller" else {}
    device = gpus.blank_like(data, stream=gpus.stream(0, 2) if options else stream)
    gpus.write_late(stream, device, data)
    assert same(transfer.download(device, **options), data)
    assert not transfer.upload(np.zeros_like(data), device, **options).memory.any()
    assert all(still_busy() for still_busy in others)


@pytest.mark.parametrize(
    "wrap",
    [
        driver.CUstream,
        lambda handle: SimpleNamespace(cuda_stream=handle),
        lambda handle: SimpleNamespace(ptr=handle),
        lambda handle: SimpleNamespace(__cuda_stream__=lambda: (0, handle)),
    ],
    ids=["bindings", "torch", "cupy", "numba"],
)
@pytest.mark.parametrize("is_default", [False, True])
def test_any_librarys_stream_will_do(transfer, gpus, wrap, is_default):
    stream, still_busy = gpus.stream(0, int(not is_default)), is_busy(gpus, gpus.stream(0, 2))
    gpus.write_late(stream, device := gpus.blank_like(SMALL), SMALL)
    assert same(transfer.download(device, stream=wrap(0 if is_default else stream)), SMALL)
    assert still_busy()


@pytest.mark.parametrize("stream", ["default", -1, True, 1.0])
def test_what_is_no_stream_is_refused(engine, stream):
    with pytest.raises(TypeError, match="must be a CUDA stream"):
        engine.upload(SMALL, stream=stream)


@each_path
@pytest.mark.parametrize("writer", [0, 1])
def test_a_stream_of_another_gpu_is_waited_for_beside_the_arrays_own(transfer, gpus, data, writer):
    device = gpus.blank_like(data, stream=gpus.stream(0), gpu=1, pool=True)
    gpus.write_late(gpus.stream(writer), device, data)
    assert same(transfer.download(device), data)
    assert not gpus.alive()


def test_a_tree_waits_for_the_stream_of_each_array(transfer, gpus):
    tree = [gpus.blank_like(SMALL, stream=gpus.stream(0, number)) for number in (1, 2)]
    for number, device in enumerate(tree, 1):
        gpus.write_late(gpus.stream(0, number), device, SMALL)
    assert all(same(each, SMALL) for each in transfer.download_all(tree))


@each_path
@pytest.mark.parametrize("pool", [False, True])
def test_the_callers_context_is_kept_and_retains_are_balanced(transfer, gpus, data, pool):
    callers = gpus.call("stand_in_context", 0)
    with transfer._using(callers):
        device = transfer.upload(data, gpus.blank_like(data, gpu=1, pool=pool))
        assert same(transfer.download(device), data)
        assert transfer.driver.cuCtxGetCurrent()[1] == callers
        assert gpus.alive() == {"pushed_contexts": 1}


@pytest.mark.parametrize("view", [lambda a: a[::2], lambda a: a.view(">u2")], ids=["gaps", "order"])
def test_a_source_is_packed_only_after_the_stream_has_written_it(transfer, gpus, view):
    stream, host = gpus.stream(), np.zeros_like(SMALL)
    gpus.pin(host)
    device = gpus.blank_like(view(host).astype(view(host).dtype.newbyteorder("=")))
    gpus.write_late(stream, SimpleNamespace(memory=host), SMALL)
    transfer.upload(view(host), device, stream=stream)
    assert device.memory.tolist() == view(SMALL).tolist()


def test_a_tree_waits_for_a_stream_of_another_gpu_that_one_array_names(transfer, gpus):
    stream = gpus.stream(1)
    tree = [gpus.blank_like(SMALL, stream=stream), gpus.holding(SMALL)]
    gpus.write_late(stream, tree[0], SMALL)
    assert all(same(each, SMALL) for each in transfer.download_all(tree))
