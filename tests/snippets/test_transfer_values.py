"""Any dtype and any library's array arrives exactly, or is refused with the cause."""

import ctypes

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
from stand_in import noise, same

pytestmark = pytest.mark.xdist_group("stand-in")

BIG = 2**53 + 1  # the first integer that a float64 cannot hold
NUMPY_DTYPES = "M8[s]", "c16", "f2", "U3", [("x", "f4"), ("when", "m8[D]")], [("v", "i2", (3,))]
ML_DTYPES = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


@pytest.mark.parametrize("dtype", [*NUMPY_DTYPES, *ML_DTYPES], ids=lambda d: str(np.dtype(d)))
def test_any_dtype_goes_up_and_comes_back(engine, dtype):
    data = noise((2, 20_000), dtype)
    for host in (data, data.T, data[:, ::2], data[0, 0, ...], data[:0]):
        device = engine.upload(host)
        assert same(device.memory, host)
        assert same(engine.download(device), host)


def test_dtypes_of_one_size_are_told_apart(engine, gpus):
    dtypes = [*ML_DTYPES, "f2", "V2", "u1", "V1"]
    for source in dtypes:
        for target in dtypes:
            if source is not target:
                with pytest.raises(ValueError, match="does not match"):
                    engine.upload(noise(4, source), gpus.holding(noise(4, target)))


@pytest.mark.parametrize("dtype", [">i4", [("v", ">i4", (2,))], [("in", [("v", ">i4", (2,))])]])
def test_big_endian_values_arrive_in_the_gpus_order(engine, dtype):
    host = np.arange(6, dtype=">i4").view(dtype)
    assert engine.upload(host).memory.view("i4").tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("host", "cause"),
    [
        (pd.Series([BIG, None], dtype="Int64"), "missing values of this Int64"),
        (pd.array([1, None], dtype="Int8"), "missing values of this Int8"),
        (pd.Series([1, None], dtype="category"), "missing values"),
        (pd.Series([True, None], dtype="boolean"), "Python objects"),
        (pd.DataFrame({"id": [BIG], "x": [0.5]}), "int64 would change as float64"),
        (pd.DataFrame({"id": pd.array([1, None], "Int64")}), "missing values|Python objects"),
        (pd.DataFrame({"id": [1], "name": ["a"]}), "Python objects"),
        ([BIG, 0.5], "int64 would change as float64"),
        ([[0.5], [np.int64(BIG)]], "int64 would change as float64"),
        ([np.array([2**63 + 1], "u8"), np.array([-1])], "uint64 would change as float64"),
        ([1, "a"], "int64 would change as <U"),
        ([np.ma.array([1], mask=[1])], "mask would be lost"),
        ([2**70], "Python objects"),
    ],
)
def test_a_conversion_that_would_lose_something_is_refused(engine, host, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        engine.upload(host)


class ArrowBooleans:
    """As PyArrow does, it refuses even to say where it is, if DLPack cannot describe it."""

    def __array__(self, dtype=None, copy=None):
        return np.array([True, False])

    def __dlpack_device__(self):
        raise TypeError("Bit-packed boolean data type not supported by DLPack.")


@pytest.mark.parametrize(
    "host",
    [
        pd.Series([0.5, np.nan]),
        pd.Series([BIG, 2], dtype="Int64"),
        pd.DataFrame({"id": [1, 2], "x": [0.5, np.nan]}),
        [1, 0.5, True],
        [np.ones(2, "f4"), np.arange(2)],
        ["a", "bc"],
        [],
        range(3),
        2.5,
        np.float32(2),
        bytearray(b"abc"),
        ArrowBooleans(),
    ],
    ids=lambda host: type(host).__name__,
)
def test_an_exact_conversion_is_made(engine, host):
    assert same(engine.upload(host).memory, np.asarray(host))


class Producer:
    """Speaks DLPack alone, as JAX does for bfloat16. NumPy fills in the capsule."""

    def __init__(self, memory, bits=None):
        self.memory, self.shape, self.dtype, self.streams = memory, memory.shape, memory.dtype, []
        self.bits = bits or 8 * memory.itemsize

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream):
        self.streams.append(stream)
        capsule = self.memory.view(f"u{self.memory.itemsize}").__dlpack__()
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ctypes.c_uint64.from_address(tensor).value -= 256  # data
        ctypes.c_uint64.from_address(tensor + 40).value += 256  # byte_offset
        ctypes.c_uint8.from_address(tensor + 21).value = self.bits
        return capsule


@pytest.mark.parametrize("dtype", ["f4", *ML_DTYPES])
def test_an_array_that_speaks_only_dlpack_is_downloaded(engine, gpus, dtype):
    memory = gpus.adopt(noise((6, 200), dtype))
    for view in (memory, memory.T, memory[1::2, 5:], memory[0, 1, ...]):
        assert same(engine.download(Producer(view)), view)


def test_a_producer_is_told_the_stream(engine, gpus):
    array = Producer(gpus.adopt(noise(8)))
    for stream in (None, 0, gpus.stream()):
        engine.download(array, stream=stream)
    assert array.streams == [None, None, gpus.stream()]  # DLPack forbids 0


def test_an_array_that_does_not_say_it_is_writable_is_not_written(engine, gpus):
    with pytest.raises(ValueError, match="read-only"):
        engine.upload(noise(8), Producer(gpus.adopt(noise(8))))


def test_elements_that_share_a_byte_are_refused(engine, gpus):
    with pytest.raises(TypeError, match="int4 share their bytes"):
        engine.download(Producer(gpus.adopt(noise(8, ml_dtypes.int4)), bits=4))


@pytest.mark.parametrize("dtype", [np.dtype("f4"), "the library's own"], ids=["numpy", "own"])
def test_an_older_interface_beside_dlpack_works_both_ways(engine, gpus, dtype):
    array, data = Producer(gpus.adopt(np.zeros(8, "f4"))), noise(8, "f4")
    array.__cuda_array_interface__ = {**array.memory.__array_interface__, "version": 2}
    array.dtype = dtype
    assert same(engine.download(engine.upload(data, array)), data)
