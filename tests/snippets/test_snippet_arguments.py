"""Bad arguments are refused before CUDA is asked for anything, and the plans add up."""

from types import SimpleNamespace

import is_pinned
import numpy as np
import pin
import pinned_empty
import pipeline
import pytest
import transfer
import zero_copy

OBJECTS, FOUR = np.array([None] * 4), np.zeros(4, "f4")
FROZEN = np.frombuffer(bytes(16), "f4")


def on_gpu(shape=(4,), typestr="<f4", read_only=False, **more):
    interface = dict(shape=shape, typestr=typestr, data=(4096, read_only), version=3, **more)
    return SimpleNamespace(__cuda_array_interface__=interface)


def run(source, out, **options):
    return pipeline.pipeline(print, source, out, **options)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: transfer.upload(OBJECTS), "Python objects"),
        (lambda: transfer.upload(np.ma.array([1, 2], mask=[0, 1])), "mask would be lost"),
        (lambda: transfer.upload(on_gpu()), "already on the GPU"),
        (lambda: transfer.upload(FOUR, FOUR), "`out` must be an array on the GPU"),
        (lambda: transfer.upload(FOUR, on_gpu((2, 2))), r"shape \(4,\).*shape \(2, 2\)"),
        (lambda: transfer.upload(FOUR, on_gpu(typestr="<i4")), "float32.*int32"),
        (lambda: transfer.upload(FOUR, on_gpu(read_only=True)), "read-only"),
        (lambda: transfer.upload(FOUR, on_gpu(), threads=0), "at least 1"),
        (lambda: transfer.upload(FOUR, on_gpu(), threads=1.5), "integer"),
        (lambda: transfer.download(FOUR), "`device` must be an array on the GPU"),
        (lambda: transfer.download(on_gpu(), [0] * 4), "must be a NumPy array"),
        (lambda: transfer.download(on_gpu(), np.ma.zeros(4, "f4")), "not MaskedArray"),
        (lambda: transfer.download(on_gpu(), FROZEN), "read-only"),
        (lambda: transfer.download(on_gpu(), OBJECTS), "does not match"),
        (lambda: transfer.download(on_gpu(typestr="|O")), "Python objects"),
        (lambda: transfer.download(on_gpu(typestr="<V2")), "NumPy has no"),
        (lambda: transfer.download(on_gpu(mask=on_gpu())), "mask"),
        (lambda: transfer.download(on_gpu(strides=(8,))), "make it contiguous"),
        (lambda: pin.pin([1]).__enter__(), "not list"),
        (lambda: pin.pin(OBJECTS).__enter__(), "Python objects"),
        (lambda: is_pinned.is_pinned(b"1"), "not bytes"),
        (lambda: pinned_empty.pinned_empty(4, object), "Python objects"),
        (lambda: pinned_empty.pinned_empty((-2, -2)), "negative"),
        (lambda: pinned_empty.pinned_empty(2.5), "integer"),
        (lambda: zero_copy.device_view(OBJECTS), "Python objects"),
        (lambda: zero_copy.device_view(np.zeros(9, "u1")[1:].view("f4")), "aligned"),
        (lambda: run(OBJECTS, FOUR), "Python objects"),
        (lambda: run(FOUR, np.zeros(5)), "4 rows, and `out` has 5"),
        (lambda: run(FOUR, FROZEN), "read-only"),
        (lambda: run(FOUR, np.zeros(4, "f4, f4")[["f0"]]), "gaps between its fields"),
        (lambda: run(FOUR[:3], FOUR[1:]), "overlap"),
        (lambda: run(FOUR, np.zeros(8)[::2]), "`out` must have rows, in C order"),
        (lambda: run(np.zeros(4, [("x", ">f4", 2)]), FOUR), "native byte order"),
        (lambda: zero_copy.device_view(np.zeros(4, [("x", ">f4", 2)])), "native byte order"),
        (lambda: run(FOUR, FOUR, chunk_bytes=0), "at least 1"),
    ],
)
def test_a_bad_argument_is_named(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call()


def test_a_size_that_cannot_be_mapped_is_a_memory_error():
    with pytest.raises(MemoryError, match="Cannot allocate"):
        pinned_empty._map(2**62)


def random_views(seed):
    rng = np.random.default_rng(seed)
    for _ in range(200):
        array = np.empty(rng.integers(1, 5, rng.integers(1, 5)), rng.choice(["u1", "f8"]))
        steps = rng.choice([1, 2, -1], array.ndim, p=[0.8, 0.1, 0.1])
        yield array[tuple(slice(None, None, step) for step in steps)].transpose(
            rng.permutation(array.ndim)
        )


def test_a_span_is_what_numpy_says_it_is():
    for view in random_views(0):
        assert is_pinned._span(view) == np.lib.array_utils.byte_bounds(view)


@pytest.mark.parametrize(
    ("rows", "chunk_bytes", "expected"), [(100, 1, 1), (100, 239, 2), (100, 240, 3), (5, 2**40, 5)]
)
def test_a_pipeline_chunk_is_whole_rows_of_the_wider_end(rows, chunk_bytes, expected):
    narrow, wide = np.empty(rows), np.empty((rows, 10))
    assert pipeline._rows_per_chunk(narrow, wide, chunk_bytes) == expected
    assert pipeline._rows_per_chunk(wide, narrow, chunk_bytes) == expected


@pytest.mark.parametrize(
    ("group", "files", "cores"),
    [
        ("0::/", {}, None),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "800000 100000"}, 3),
        ("3:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "400", "cpu/cpu.cfs_period_us": "100"}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, None),
    ],
)
def test_a_containers_cpu_limit_is_found(tmp_path, group, files, cores):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": group, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert min(transfer._cpu_quotas(tmp_path), default=None) == cores


def test_a_field_named_mask_does_not_make_a_masked_array():
    records = np.recarray(0, [("mask", "u1")])
    device = on_gpu((0,), "|V1")
    device.dtype = records.dtype
    assert transfer.download(device, records) is records
    assert run(records, records) is records
