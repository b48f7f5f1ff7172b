# /// script
# requires-python = ">=3.10"
# dependencies = ["numba-cuda[cu13]>=0.30,<0.31", "numpy<2.5"]
# ///
"""Can the CPU talk to a running kernel through mapped memory, and is that faster than a launch?"""

import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from cuda.bindings import driver
from numba import cuda, void
from numba.core.cgutils import ir  # llvmlite's
from numba.cuda.extending import intrinsic

ASKED, QUESTION, ANSWERED, ANSWER = 0, 16, 32, 48  # slots of the box, a cache line or more apart
STOP, POLLS = -1, 1_000_000  # a kernel ends after POLLS polls, come what may

# --- The experiment ---


def mapped_box() -> tuple[Any, np.ndarray]:
    """The same slots of host memory, for the kernel and for the CPU."""
    mapped = cuda.mapped_array(64, np.int64)
    return cuda.as_cuda_array(mapped), np.asarray(mapped)


@cuda.jit
def serve(box: Any, fences: bool) -> None:
    """The GPU's side: one thread that keeps running, and doubles each question."""
    served = 0
    for _ in range(POLLS):
        asked = volatile_load(box[ASKED:])
        if asked == STOP:
            return
        if asked != served:
            if fences:
                cuda.threadfence_system()  # the flag is read before the question
            box[ANSWER] = 2 * volatile_load(box[QUESTION:])
            if fences:
                cuda.threadfence_system()  # the answer arrives before the flag
            volatile_store(box[ANSWERED:], asked)
            served = asked


def ask_by_flag(host: Any, turn: int, question: int) -> Any:
    """The CPU's side, which makes no CUDA call."""
    host[QUESTION] = question
    host[ASKED] = turn  # x86 keeps stores in order, so the question is there already
    wait_until(lambda: host[ANSWERED] == turn)
    return host[ANSWER]


@intrinsic
def volatile_load(typing: Any, array: Any) -> Any:
    """array[0] of an int64 array, fetched anew every time. numba has no such load of its own."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = context.make_array(array)(context, builder, arguments[0]).data
        kind = ir.FunctionType(ir.IntType(64), [address.type])
        return builder.asm(kind, "ld.volatile.b64 $0, [$1];", "=l,l,~{memory}", [address], True)

    return array.dtype(array), generate


# --- Sweeps and bookkeeping ---

STORES = 500
WAYS_TO_POLL = ["volatile load", "plain load", "ldcv", "atomic"]


@intrinsic
def volatile_store(typing: Any, array: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = [context.make_array(array)(context, builder, arguments[0]).data, arguments[1]]
        kind = ir.FunctionType(ir.VoidType(), [each.type for each in operands])
        builder.asm(kind, "st.volatile.b64 [$0], $1;", "l,l,~{memory}", operands, True)

    return void(array, array.dtype), generate


@cuda.jit
def answer_once(box: Any) -> None:
    box[ANSWER] = 2 * box[QUESTION]


@cuda.jit
def watch(box: Any, way: int) -> None:
    """Counts the changes that it sees in the flag."""
    volatile_store(box[ANSWERED:], 1)
    last = changes = 0
    for _ in range(POLLS):
        if way == 0:
            flag = volatile_load(box[ASKED:])
        elif way == 1:
            flag = box[ASKED]
        elif way == 2:
            flag = cuda.ldcv(box, ASKED)
        else:
            flag = cuda.atomic.add(box, ASKED, 0)
        if flag == STOP:
            break
        last, changes = flag, changes + (flag != last)
    box[ANSWER] = changes


def wait_until(done: Callable[[], bool]) -> None:
    deadline = time.perf_counter() + 10
    while not done():
        if time.perf_counter() > deadline:
            raise TimeoutError("The kernel did not answer.")


def try_polling(way: str, box: Any, host: Any) -> dict[str, Any]:
    ended, stores, undone = cuda.event(), 0, 0
    watch[1, 1](box, WAYS_TO_POLL.index(way))
    ended.record()
    wait_until(lambda: host[ANSWERED] == 1)
    while stores < STORES and not ended.query():
        host[ASKED] = stores = stores + 1
        later = time.perf_counter() + 10e-6
        while time.perf_counter() < later:
            pass
        undone += host[ASKED] != stores
    while not ended.query():  # again and again, since this store may be undone too
        host[ASKED] = STOP
    return {f"{way}: stores": stores, f"{way}: seen": host[ANSWER], f"{way}: undone": undone}


def measure() -> dict[str, Any]:
    warnings.filterwarnings("ignore", ".*Grid size")  # these kernels are meant to have one thread
    box, array = mapped_box()
    host: Any = array.data  # a memoryview is quicker to index than an array
    launch = answer_once[1, 1]
    launch(box)
    cuda.synchronize()

    # The same compiled kernel for the driver, to which a numba array is these seven arguments.
    function = int(answer_once.overloads[answer_once.signatures[0]].library.get_cufunc().handle)
    values = np.array([0, 0, 64, 8, box.__cuda_array_interface__["data"][0], 64, 8], np.uint64)
    pointers = values.ctypes.data + 8 * np.arange(7, dtype=np.uint64)
    arguments = driver.CUfunction(function), 1, 1, 1, 1, 1, 1, 0, 0, pointers.ctypes.data, 0

    def ask_by_driver(host: Any, turn: int, question: int) -> Any:
        host[QUESTION] = question
        error = driver.cuLaunchKernel(*arguments)[0] or driver.cuStreamSynchronize(0)[0]
        assert not error, error
        return host[ANSWER]

    def ask_by_numba(host: Any, turn: int, question: int) -> Any:
        host[QUESTION] = question
        launch(box)
        cuda.synchronize()
        return host[ANSWER]

    ways = {"flag": ask_by_flag, "flag, no fences": ask_by_flag}
    ways |= {"driver": ask_by_driver, "numba": ask_by_numba}
    questions = np.random.default_rng(0).integers(1, 2**60, 2000).tolist()
    samples, counts = defaultdict(list), Counter[str]()
    with cuda.defer_cleanup():  # a free would wait for the kernel, which is waiting for us
        for way, ask in list(ways.items()) * 8:
            array[:], trips = 0, []
            if ask is ask_by_flag:
                serve[1, 1](box, way == "flag")
            deadline = time.perf_counter() + 0.02  # on a shared GPU, few trips may fit
            for turn, question in enumerate(questions, 1):
                start = time.perf_counter()
                answer = ask(host, turn, question)
                trips.append(time.perf_counter() - start)
                counts.update({f"{way}: trips": 1, f"{way}: wrong": int(answer != 2 * question)})
                if start > deadline:
                    break
            host[ASKED] = STOP
            cuda.synchronize()
            samples[way].append(float(np.median(trips)))

        facts: dict[str, Any] = {"array bytes": array.nbytes, **counts}
        facts["native atomics"] = bool(cuda.get_current_device().HOST_NATIVE_ATOMIC_SUPPORTED)
        for way in WAYS_TO_POLL:
            array[:] = 0
            facts |= try_polling(way, box, host)

    # The first sample of each was the warm-up.
    timings = [dict(series=s, x=1, bytes=0, seconds=t[1:]) for s, t in samples.items()]
    return {"facts": facts, "timings": timings}


if __name__ == "__main__":
    from cuda.bindings.driver import CUDA_VERSION, cuDriverGetVersion

    if cuda.config.ENABLE_CUDASIM:
        raise SystemExit("The simulator is on: unset NUMBA_ENABLE_CUDASIM.")
    if not hasattr(np, "row_stack"):
        raise SystemExit("NumPy 2.5 breaks numba-cuda: pip install 'numpy<2.5'.")
    if not cuda.is_available():
        raise SystemExit("No NVIDIA driver or GPU: install a driver, or fix CUDA_VISIBLE_DEVICES.")
    if cuDriverGetVersion()[1] // 1000 < CUDA_VERSION // 1000:
        raise SystemExit("The NVIDIA driver is too old: update it, or use numba-cuda[cu12].")
    result = measure()
    for name, value in result.get("facts", result).items():
        print(f"{name}: {value}")
    for row in result.get("timings", []):
        took = np.median(row["seconds"])
        speed = f"{row['bytes'] / took / 1e9:8.2f} GB/s" if row["bytes"] else ""
        print(f"{row['series']:48} at {row['x']:<11} {took * 1e6:12.3f} us {speed}")
