"""Whatever the array, the right bytes or a clear error."""

import numpy as np
import pytest
from gpu_support import DTYPES, VIEWS, GiB, MiB, each_view, mapped_file, noise, same
from numba import cuda
from transfer import download, upload

pytestmark = pytest.mark.gpu

each_path = pytest.mark.parametrize(
    "shape", [(40, 30), (240, 210), (2100, 2002)], ids=["direct", "one thread", "threads"]
)


@each_path
@each_view
def test_any_view_goes_up_and_comes_back(view, shape):
    host = view(noise(shape, "f4"))
    device = upload(host)
    assert same(device.copy_to_host(), host)
    assert same(download(device), host)
    for order in "CF":
        out = cuda.device_array(host.shape, device.dtype, order=order)
        assert upload(host, out) is out
        assert same(out.copy_to_host(), host)


@each_path
@pytest.mark.parametrize("name", VIEWS)
def test_a_download_fills_a_view_and_nothing_around_it(name, shape):
    whole, expected = np.zeros(shape, "f4"), np.zeros(shape, "f4")
    out, data = VIEWS[name](whole), VIEWS[name](noise(shape, "f4"))
    device = upload(data)
    if name in ("broadcast", "read-only", "byte-swapped"):
        with pytest.raises(ValueError, match=r"`out` (is read-only|does not match)"):
            download(device, out)
    else:
        assert download(device, out) is out
        VIEWS[name](expected)[...] = data
    assert same(whole, expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_random_shapes_of_every_dtype(dtype):
    rng = np.random.default_rng(np.dtype(dtype).num)
    for rows in (0, 1, 17, 900, 30_000):
        shape = (rows, *map(int, rng.integers(1, 12, rng.integers(3))))
        host = noise(shape, dtype, rows).transpose(rng.permutation(len(shape)))
        device = upload(host)
        assert same(device.copy_to_host(), host)
        assert same(download(device), host)
    for nbytes in (50_000, 33 * MiB):
        host = noise(nbytes // np.dtype(dtype).itemsize, dtype)
        assert same(download(upload(host)), host)


@pytest.mark.parametrize("threads", [None, 1, 2, 7, 100])
def test_chunk_edges_at_any_alignment(threads):
    rng, data = np.random.default_rng(threads or 0), noise(78 * MiB)
    device, host = cuda.device_array_like(data), np.empty_like(data)
    for megabytes in (1 / 32, 1 / 16, 2, 8, 18, 32, 48, 55, 72):
        size = int(megabytes * MiB) + int(rng.integers(-1, 2))
        start = 2 * MiB + -data.ctypes.data % (2 * MiB) + int(rng.choice([-1, 0, 1, 77_777]))
        around, part = slice(start - 99, start + size + 99), slice(start, start + size)
        expected = np.pad(data[part], 99)
        host[around] = 0
        device[around].copy_to_device(host[around])
        upload(data[part], device[part], threads=threads)
        assert np.array_equal(device[around].copy_to_host(), expected)
        download(device[part], host[part], threads=threads)
        assert np.array_equal(host[around], expected)


@pytest.mark.parametrize("rows", [4, 6000, 5 * MiB])
def test_a_view_of_some_fields_neither_changes_nor_invents_the_others(rows):
    records = np.zeros(rows, [("x", "f4"), ("y", "f4")])
    records["x"] = 3
    upload(np.full(records.nbytes, 0xAB, "u1"))
    device = upload(records[["x"]])
    assert same(device.view("u8").copy_to_host(), records.view("u8"))
    records[:] = (0, 7)
    download(device, records[["x"]])
    assert (records["x"] == 3).all() and (records["y"] == 7).all()


def test_an_array_over_4_gib():
    host = np.arange(GiB // 2 + 1001)
    device = upload(host)
    assert same(device[-MiB:].copy_to_host(), host[-MiB:])
    assert np.array_equal(download(device), host)


def test_mapped_files(tmp_path):
    data = noise(36 * MiB)
    device = upload(mapped_file(tmp_path, data, "r"))
    download(device, mapped_file(tmp_path, 0 * data, "r+")).flush()
    assert same(np.fromfile(tmp_path / "data", "u1"), data)


@pytest.mark.parametrize("size", [10_000, 36 * MiB])
@pytest.mark.parametrize(
    "parts", [[(0, 4)], [(0, 2)], [(2, 4)], [(1, 2)], [(0, 2), (2, 4)]], ids=str
)
def test_pinned_and_partly_pinned_memory(size, parts):
    host, data = noise(size), noise(size)
    with cuda.pinned(*(host[size * a // 4 : size * b // 4] for a, b in parts)):
        device = upload(host)
        host[:] = 0
        download(device, host)
    assert same(device.copy_to_host(), data)
    assert same(host, data)


@pytest.mark.parametrize(
    "host", [np.ones(7, "f4"), np.ones((2, 3), "f4"), np.ones(6, "i4"), np.ones(6, object)]
)
def test_a_mismatch_is_refused_before_anything_is_written(host):
    device = cuda.to_device(np.zeros(6, "f4"))
    for call in (lambda: upload(host, device), lambda: download(device, host)):
        with pytest.raises((TypeError, ValueError), match=r"does not match|Python objects"):
            call()
    assert (host == 1).all()
    assert not device.copy_to_host().any()


def test_a_numba_array_with_short_rows_or_repeats_is_refused():
    matrix = cuda.to_device(noise((8, 8)))
    repeated = cuda.to_device(np.broadcast_to(noise(8), (8, 8)))
    for device in (matrix[:, ::2], matrix[::-1], repeated):
        with pytest.raises(ValueError, match="make it contiguous"):
            download(device)


@each_path
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_cupy_and_pytorch_arrays(library, shape):
    module, host = pytest.importorskip(library), noise(shape, "i4")
    options = {"device": "cuda"} if library == "torch" else {}
    for transposed in (False, True):
        out = module.zeros(shape[::-1] if transposed else shape, dtype=module.int32, **options)
        out = out.T if transposed else out
        assert upload(host, out) is out
        assert same(out.cpu().numpy() if library == "torch" else out.get(), host)
        assert same(download(out), host)
    with pytest.raises(ValueError, match="make it contiguous"):
        download(out[::2, ::2])


def test_memory_from_a_stream_ordered_pool():
    cupy, host = pytest.importorskip("cupy"), noise(33 * MiB)
    out = cupy.ndarray(host.shape, host.dtype, cupy.cuda.malloc_async(host.nbytes))
    assert same(download(upload(host, out)), host)


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("row", [100, 4099, MiB + 1])
def test_slices_with_long_rows_at_either_end(row, pinned):
    data = noise((3, 5, 3, row))
    host = (cuda.pinned_array if pinned else np.empty)(data.shape, "u1")
    for here, there in [(np.s_[:, :, 1], np.s_[:, :, 2]), (np.s_[::-1, 1:4, 0], np.s_[:, 2:, 1])]:
        host[...], expected = data, np.zeros_like(data)
        device, expected[there] = cuda.to_device(expected), data[here]
        upload(host[here], device[there])
        assert same(device.copy_to_host(), expected)
        host[...] = expected[...] = 0
        download(device[there], host[here])
        expected[here] = data[here]
        assert same(host, expected)


def test_a_field_that_is_a_big_endian_array():
    host = np.zeros(3, [("id", "<i4"), ("values", ">f4", 2)])
    host["values"] = [1.5, 2.5]
    assert upload(host).view("f4").copy_to_host().tolist() == [0, 1.5, 2.5] * 3
