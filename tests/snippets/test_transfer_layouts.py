"""Whatever the layout at either end, the bytes that NumPy would copy and no others."""

import itertools

import numpy as np
import pytest
from stand_in import DeviceArray, KiB, MiB, noise, same

pytestmark = pytest.mark.xdist_group("stand-in")


def any_view(rng, shape, oddness):
    """Returns the shape of an array, and how to take a view of the given shape from it."""
    order = rng.permutation(len(shape)) if rng.random() < oddness else np.arange(len(shape))
    whole, slices = [], []
    for axis in order:
        step = int(rng.choice([2, -1])) if rng.random() < oddness / 2 else 1
        before, after = rng.integers(3, size=2) if rng.random() < 0.4 else (0, 0)
        whole.append(before + shape[axis] * abs(step) + after)
        slices.append((slice(before, whole[-1] - after), slice(None, None, step)))
    margins, steps = ((*(pair[end] for pair in slices), ...) for end in (0, 1))
    return tuple(whole), lambda array: array[margins][steps].transpose(np.argsort(order))


def is_dense(view):
    orders = itertools.permutations(range(view.ndim))
    return any(view.transpose(axes).flags.c_contiguous for axes in orders)


@pytest.mark.parametrize("upward", [True, False], ids=["up", "down"])
def test_random_layouts_at_both_ends(transfer, gpus, upward):
    rng, refused, strided = np.random.default_rng(upward), 0, 0
    for seed in range(250):
        shape = [int(rng.choice([0, 1, 2, 3, 5, 9], p=[0.02, 0.18, *[0.2] * 4])) for _ in range(4)]
        shape = [*shape[: rng.integers(4)], int(rng.choice([1, 7, 70, 600]))][: rng.integers(8)]
        dtype = rng.choice(["u1", "f4", "c16", "S70"][: 3 + (np.prod(shape) < 2000)])
        ends = any_view(rng, shape, 0.4), any_view(rng, shape, 0.15)
        (source_shape, source_view), (out_shape, out_view) = ends if upward else ends[::-1]
        source, out = noise(source_shape, dtype, seed), np.zeros(out_shape, dtype)
        expected = out.copy()
        gpus.adopt(out if upward else source, seed % 2, pool=seed % 3 == 0)
        if seed % 4 == 0:
            pinned = (source if upward else out).reshape(-1)
            gpus.pin(pinned[: pinned.size // (1 + seed % 8 // 4)])
        device = DeviceArray(out_view(out) if upward else source_view(source))
        try:
            if upward:
                transfer.upload(source_view(source), device)
            else:
                transfer.download(device, out_view(out))
                assert same(transfer.download(device), device.memory), seed
        except ValueError as error:
            assert "make it contiguous" in str(error) and not is_dense(device.memory), seed
            refused += 1
        else:
            out_view(expected)[...] = source_view(source)
            strided += not is_dense(device.memory)
        assert same(out, expected), seed
        assert not gpus.alive()
        gpus.start_afresh()
    assert refused > 10 and strided > 10


@pytest.mark.parametrize("size", [1000, 50_000, 5 * MiB + 1])
@pytest.mark.parametrize("parts", [[], [(0, 4)], [(0, 2)], [(1, 2)], [(0, 2), (2, 4)]], ids=str)
def test_pinned_and_partly_pinned_memory(transfer, gpus, size, parts):
    host, data = noise(size), noise(size)
    for start, stop in parts:
        gpus.pin(host[size * start // 4 : size * stop // 4])
    device = transfer.upload(host, threads=3)
    host[:] = 0
    assert transfer.download(device, host, threads=3) is host
    assert same(device.memory, data) and same(host, data)


def test_a_broadcast_source_is_written_out(transfer):
    for row in (3, 300 * KiB):
        host = np.broadcast_to(noise(row), (4, row))
        assert same(transfer.upload(host).memory, host)


def test_a_new_array_keeps_the_order_of_its_axes(transfer, gpus):
    assert transfer.upload(noise((5, 7)).T).memory.flags.f_contiguous
    channels_last = gpus.holding(noise((2, 5, 7, 3)).transpose(0, 3, 1, 2))
    assert transfer.download(channels_last).strides == channels_last.memory.strides


@pytest.mark.parametrize("is_pinned", [True, False])
def test_a_slice_with_long_rows_is_not_packed_first(engine, gpus, monkeypatch, is_pinned):
    volume = noise((4, 3, 256 * KiB))
    if is_pinned:
        gpus.pin(volume)
    monkeypatch.delattr(engine, "_assign")
    device = engine.upload(volume[:, 1])
    engine.download(device, volume[:, 2])
    assert same(volume[:, 2], volume[:, 1])
    assert not is_pinned or gpus["copies"] == 2


def test_a_numba_array_that_repeats_itself_is_refused(transfer, gpus):
    device = gpus.holding(noise((8, 8)))
    device.strides = 0, 1
    with pytest.raises(ValueError, match="make it contiguous"):
        transfer.download(device)


def test_a_view_of_some_fields_leaves_the_others(transfer):
    records = np.full(100, np.array((3, 4), "f4, f4"))
    device = transfer.upload(records[["f0"]])
    records[:] = 0, 7
    transfer.download(device, records[["f0"]])
    assert records.tolist() == [(3, 7)] * 100
