"""Runs a copy of transfer.py in this process, against stand_in_driver.c in place of CUDA."""

import ctypes
import importlib.util
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver

HERE = Path(__file__).parent
SNIPPETS = HERE.parents[1] / "snippets"
KiB, MiB = 2**10, 2**20
SETTINGS = dict(pin_limit=-1, calls_until_failure=0, is_stalled=0, has_other_addresses=0)
TALLIES = dict(copies=0, pageable_copies=0, context_waits=0)
ALIVE = "live_events", "retains", "pushed_contexts", "pending_copies"


def compile_library(source, library, *flags):
    command = ["gcc", "-std=c11", "-O2", "-shared", "-fPIC", *flags, source, "-ldl", "-lpthread"]
    subprocess.run([*command, "-o", library], check=True)
    library.chmod(0o700)
    return library


def copy_snippet(folder, stand_in):
    folder.mkdir(0o700, exist_ok=True)
    source = (SNIPPETS / "transfer.c").read_text()
    assert source.count('"libcuda.so.1"') == 1
    (folder / "transfer.c").write_text(source.replace("libcuda.so.1", str(stand_in)))
    (folder / "transfer.py").write_text((SNIPPETS / "transfer.py").read_text())
    return folder


def import_copy(folder, gpus):
    spec = importlib.util.spec_from_file_location("transfer_copy", folder / "transfer.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.driver = Bindings(gpus)
    return module


def noise(shape, dtype="u1", seed=0):
    """No byte is zero, so that none can pass for one that was never written."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    data = np.frombuffer(np.random.default_rng(seed).bytes(size), "u1") | 1
    return np.ndarray(shape, dtype, data)


def same(one, other):
    return (one.shape, one.dtype, one.tobytes()) == (other.shape, other.dtype, other.tobytes())


class DeviceArray:
    """`memory` is the NumPy array that the stand-in takes for the GPU's."""

    def __init__(self, memory, stream=None):
        self.memory, self.dtype = memory, memory.dtype
        interface = {**memory.__array_interface__, "version": 3, "stream": stream}
        self.__cuda_array_interface__ = interface


class Gpus:
    """The stand-in's controls. Its settings and counts are items: `gpus["copies"]`."""

    def __init__(self, path):
        self.path, self.library, self.kept = path, ctypes.CDLL(str(path)), []
        self.library.stand_in_stream.restype = ctypes.c_void_p
        self.library.stand_in_context.restype = ctypes.c_void_p

    def __getitem__(self, name):
        return ctypes.c_long.in_dll(self.library, name).value

    def __setitem__(self, name, value):
        ctypes.c_long.in_dll(self.library, name).value = value

    def call(self, name, *arguments):
        wide = [ctypes.c_void_p(each) if isinstance(each, int) else each for each in arguments]
        return getattr(self.library, name)(*wide)

    def adopt(self, memory, gpu=0, pool=False):
        self.kept.append(memory)
        self.call("stand_in_allocate", memory.ctypes.data, memory.nbytes, gpu, pool)
        return memory

    def holding(self, data, stream=None, **where):
        return DeviceArray(self.adopt(data.copy("K"), **where), stream)

    def blank_like(self, data, **options):
        return self.holding(np.zeros(data.shape, data.dtype), **options)

    def pin(self, memory):
        self.kept.append(memory)
        self.call("stand_in_pin", memory.ctypes.data, memory.nbytes)

    def stream(self, gpu=0, number=1):
        return self.call("stand_in_stream", gpu, number)

    def write_late(self, stream, device, data):
        self.kept.append(data)
        addresses = device.memory.ctypes.data, data.ctypes.data
        self.call("stand_in_write_late", stream, *addresses, data.nbytes)

    def as_numba(self):
        def device_array(shape, dtype, order):
            return DeviceArray(self.adopt(np.zeros(shape, dtype, order)))

        return SimpleNamespace(cuda=SimpleNamespace(device_array=device_array))

    def alive(self):
        return {name: self[name] for name in ALIVE if self[name]}

    def start_afresh(self):
        for name, value in (SETTINGS | TALLIES).items():
            self[name] = value
        for gpu, number in np.ndindex(2, 3):
            self.call("cuStreamSynchronize", self.stream(gpu, number))
        while self.kept:
            memory = self.kept.pop()
            self.call("stand_in_forget", memory.ctypes.data, memory.nbytes)


class Bindings:
    """What transfer.py uses of `cuda.bindings.driver`."""

    CUresult, CUpointer_attribute = driver.CUresult, driver.CUpointer_attribute

    def __init__(self, gpus):
        def plain(name):
            return lambda *arguments: (driver.CUresult(gpus.call(name, *arguments)),)

        def giving(name, place=0):
            def call(*arguments):
                arguments, result = list(arguments), ctypes.c_void_p()
                arguments.insert(place, ctypes.byref(result))
                return (*plain(name)(*arguments), result.value or 0)

            return call

        self.gpus = gpus
        self.cuCtxGetCurrent = giving("cuCtxGetCurrent")
        self.cuCtxPopCurrent = giving("cuCtxPopCurrent_v2")
        self.cuCtxPushCurrent = plain("cuCtxPushCurrent_v2")
        self.cuCtxSynchronize = plain("cuCtxSynchronize")
        self.cuDevicePrimaryCtxRelease = plain("cuDevicePrimaryCtxRelease_v2")
        self.cuDevicePrimaryCtxRetain = giving("cuDevicePrimaryCtxRetain")
        self.cuMemcpyAsync = plain("cuMemcpyAsync")
        self.cuStreamGetCtx = giving("cuStreamGetCtx", 1)
        self.cuStreamSynchronize = plain("cuStreamSynchronize")
        self.cuInit = lambda _: (driver.CUresult.CUDA_SUCCESS,)
        self.cuDeviceGetCount = lambda: (driver.CUresult.CUDA_SUCCESS, 2)
        self.cuDevicePrimaryCtxGetState = lambda _: (driver.CUresult.CUDA_SUCCESS, 0, 1)

    def cuPointerGetAttribute(self, name, address):
        """Unlike the call for several attributes, it refuses ordinary memory."""
        kind, value = ctypes.c_size_t(), ctypes.c_size_t()
        names = (ctypes.c_int * 2)(2, int(name))
        values = (ctypes.c_void_p * 2)(ctypes.addressof(kind), ctypes.addressof(value))
        error = self.gpus.call("cuPointerGetAttributes", 2, names, values, address)
        return driver.CUresult(error or int(not kind.value)), value.value
