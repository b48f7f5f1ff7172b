"""Awkward arrays and awkward callers, for the snippets' GPU tests."""

import os
import re
import signal
import subprocess
import sys
import textwrap
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from cuda.bindings import driver
from numba import cuda

MiB, GiB = 2**20, 2**30
SNIPPETS = Path(__file__).parents[2] / "snippets"
STRUCT = np.dtype([("id", "i4"), ("weight", "f8"), ("flag", "u1")])
DTYPES = ["u1", "i2", "f2", "f4", "i8", "f8", "c16", "M8[ns]", "S3", STRUCT]
BLOCKS, THREADS = 256, 128


def noise(shape, dtype="u1", seed=0):
    dtype = np.dtype(dtype)
    nbytes = int(np.prod(shape)) * dtype.itemsize
    words = np.random.default_rng(seed).integers(1, 2**63, nbytes // 8 + 1)
    return words.view("u1")[:nbytes].view(dtype).reshape(shape)


def same(one, other):
    """Bit for bit, so that NaN equals itself; byte order aside."""
    one, other = (np.asarray(a).astype(a.dtype.newbyteorder("="), "C") for a in (one, other))
    return (one.shape, one.dtype) == (other.shape, other.dtype) and one.tobytes() == other.tobytes()


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


# Each takes a C-ordered float32 matrix.
VIEWS = {
    "whole": lambda a: a,
    "empty": lambda a: a[:0],
    "0-d": lambda a: a[1, 1, ...],
    "odd-sized": lambda a: a.reshape(-1).view("u1")[3:-2],
    "Fortran": lambda a: a.T,
    "permuted": lambda a: a.reshape(2, -1, a.shape[1]).transpose(1, 0, 2),
    "strided": lambda a: a[:, ::2],
    "column": lambda a: a[:, 1],
    "reversed": lambda a: a[::-1, ::-1],
    "broadcast": lambda a: np.broadcast_to(a[0], a.shape),
    "read-only": read_only,
    "structured": lambda a: a.view([("x", "f4"), ("n", "i2", 2)]),
    "byte-swapped": lambda a: a.view(a.dtype.newbyteorder()),
}
each_view = pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)


def mapped_file(folder, data, mode):
    data.tofile(folder / "data")
    return np.memmap(folder / "data", data.dtype, mode, shape=data.shape)


@cuda.jit
def fill_late(array, value):
    """Takes about 50 ms, so that a caller who does not wait always loses the race."""
    for _ in range(50):
        cuda.nanosleep(1_000_000)
    for index in range(cuda.grid(1), array.size, cuda.gridsize(1)):
        array[index] = value


@cuda.jit
def double(source, out):
    for index in range(cuda.grid(1), source.size, cuda.gridsize(1)):
        out[index] = 2 * source[index]


def side_stream():
    """Non-blocking, as PyTorch's are: the default stream does not wait for it."""
    cuda.current_context()
    error, stream = driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
    assert not error
    return cuda.external_stream(int(stream))


def is_idle(stream):
    return not driver.cuStreamQuery(int(stream))[0]


def cuda_knows(address):
    return not driver.cuPointerGetAttribute(
        driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address
    )[0]


def on_a_new_thread(call):
    """The thread has never used CUDA, and must be left with no context."""

    def checked():
        result = call()
        assert int(driver.cuCtxGetCurrent()[1]) == 0
        return result

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(checked).result(60)


def error_after_fork(call):
    """What the call raises in a forked child; empty if it returns or hangs."""
    cuda.current_context()
    reader, writer = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that forking with threads is unwise
        pid = os.fork()
    if not pid:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            call()
        except Exception as error:
            os.write(writer, f"{type(error).__name__}: {error}".encode())
        finally:
            os._exit(0)
    os.close(writer)
    assert os.waitpid(pid, 0)[1] == 0
    with os.fdopen(reader) as pipe:
        return pipe.read()


def refuse_pinning(monkeypatch):
    """As WSL does once its allowance is spent."""
    refusal = driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
    monkeypatch.setattr(driver, "cuMemHostRegister", lambda *_: (refusal,))
    monkeypatch.setattr(driver, "cuMemHostAlloc", lambda *_: (refusal, None))


def runs_cleanly(code):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        cwd=SNIPPETS,
        env={**os.environ, "PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


def status(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def resident_bytes():
    return 1024 * status("VmRSS")


def assert_no_leak(call, monkeypatch):
    """Over a thousand calls: host memory, threads, and whatever was asked of the driver."""
    context, alive = cuda.current_context(), dict.fromkeys(["stream", "event", "pin", "array"], 0)

    def count(name, kind, step):
        real = getattr(driver, name)

        def counted(*arguments):
            result = real(*arguments)
            alive[kind] += 0 if result[0] else step
            return result

        monkeypatch.setattr(driver, name, counted)
        vars(cuda.driver.driver).pop(name, None)  # numba keeps what it has looked up

    def settle():
        context.deallocations.clear()
        context.memory_manager.deallocations.clear()
        return resident_bytes(), status("Threads"), dict(alive)

    for kind, make, end in [
        ("stream", "cuStreamCreate", "cuStreamDestroy"),
        ("event", "cuEventCreate", "cuEventDestroy"),
        ("pin", "cuMemHostRegister", "cuMemHostUnregister"),
        ("array", "cuMemAlloc", "cuMemFree"),
    ]:
        count(make, kind, 1)
        count(end, kind, -1)
    for _ in range(20):
        call()
    memory, threads, held = settle()
    for _ in range(1000):
        call()
    memory_after, threads_after, held_after = settle()
    assert memory_after - memory < 16 * MiB
    assert threads_after <= threads
    assert all(held_after[kind] <= held[kind] for kind in held), (held, held_after)
