"""The profile in every record: the short one, and the steps that the chooser adds up.

A step is timed through numba and the snippets, as the chooser's code calls them. Series may be
added; those here must keep their meaning.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import product
from typing import Any

import numpy as np
from numba import cuda

from pagelocked.measuring.machine import short_profile
from pagelocked.measuring.machine.short_profile import Samples
from pagelocked.snippets.pin import pin
from pagelocked.snippets.pinned_empty import pinned_empty
from pagelocked.snippets.transfer import download, upload
from pagelocked.snippets.zero_copy import device_view

# Closer together from 1 MiB, where caches end, huge pages begin and more threads join in.
SIZES = [2**power for power in (12, 14, 16, 18, 20, 21, 22, 23, 24, 25, 26)]
STRATEGIES = ["plain", "threads", "buffer", "pin", "map"]
REGISTERING = ["pin", "map"]  # left out where the driver forbids it
BLOCKS, THREADS = 1024, 256
BURST = 4  # re-reads are queued back to back, so that a launch hides behind the kernel before it

# The array that kernels get, and the calls that bring it to them and back.
Route = tuple[Any, Callable[[], object], Callable[[], object]]


@cuda.jit
def read(array: Any, totals: Any) -> None:
    total = 0
    for index in range(cuda.grid(1), array.size, cuda.gridsize(1)):
        total += array[index]
    totals[cuda.grid(1)] += total


@cuda.jit
def write(array: Any, source: Any) -> None:
    for index in range(cuda.grid(1), array.size, cuda.gridsize(1)):
        array[index] = source[index]


@contextmanager
def route(strategy: str, host: np.ndarray, device: Any) -> Iterator[Route]:
    with ExitStack() as undo:
        if strategy in REGISTERING:
            undo.enter_context(pin(host))
        if strategy == "map":
            yield device_view(host), lambda: None, lambda: None
        elif strategy == "threads":
            yield device, lambda: upload(host, out=device), lambda: download(device, out=host)
        elif strategy == "buffer":
            held = [pinned_empty(host.shape, host.dtype)]
            undo.callback(held.clear)  # freeing it is part of the cost

            def send() -> None:
                held[0][:] = host
                device.copy_to_device(held[0])

            yield device, send, lambda: np.copyto(host, device.copy_to_host(held[0]))
        else:
            yield device, lambda: device.copy_to_device(host), lambda: device.copy_to_host(host)


class OneSize:
    def __init__(self, data: np.ndarray, samples: Samples, can_register: bool) -> None:
        self.can_register = can_register
        self.data, self.host, self.samples = data, data.copy(), samples
        self.source, self.device = cuda.to_device(data), cuda.device_array_like(data)
        self.totals, self.reads = cuda.to_device(np.zeros(BLOCKS * THREADS, np.int64)), 0

    def time_all(self) -> None:
        rounds, further = (2, 1) if self.data.nbytes > 2**24 else (5, 3)
        strategies = [each for each in STRATEGIES if self.can_register or each not in REGISTERING]
        for turn, way, strategy in product(range(rounds), ["upload", "download"], strategies):
            cuda.cudadrv.driver.device_memset(self.device, 0, self.data.nbytes)
            if poisoned := way == "download" and not turn:
                self.host.fill(0)
            self.time_transfers(strategy, way, further)
            if poisoned and not np.array_equal(self.host, self.data):
                raise RuntimeError(f"wrong bytes after a download by the strategy {strategy!r}")
        self.time_re_reads("device", self.source)
        if self.can_register:
            with pin(self.host):
                self.time_re_reads("mapped", device_view(self.host))
        if self.totals.copy_to_host().sum() != self.reads * self.data.sum():
            raise RuntimeError("a kernel read wrong bytes")

    def time_transfers(self, strategy: str, way: str, further: int) -> None:
        """A transfer includes the kernel that first reads or writes it. The first also sets up."""
        cuda.synchronize()
        marks = [time.perf_counter()]
        with route(strategy, self.host, self.device) as (array, send, fetch):
            for _ in range(1 + further):
                if way == "upload":
                    send()
                    self.read_through(array, 1)
                else:
                    write[BLOCKS, THREADS](array, self.source)
                    cuda.synchronize()
                    fetch()
                marks.append(time.perf_counter())
        tidying = time.perf_counter() - marks[-1]
        first, *others = np.diff(marks)
        self.samples[f"{strategy}: first {way}", self.data.nbytes].append(first + tidying)
        self.samples[f"{strategy}: further {way}", self.data.nbytes].append(sum(others) / further)

    def time_re_reads(self, kind: str, array: Any) -> None:
        for _ in range(5):
            start = time.perf_counter()
            self.read_through(array, BURST)
            seconds = (time.perf_counter() - start) / BURST
            self.samples[f"{kind} re-read", self.data.nbytes].append(seconds)

    def read_through(self, array: Any, times: int) -> None:
        for _ in range(times):
            read[BLOCKS, THREADS](array, self.totals)
        cuda.synchronize()
        self.reads += times


def measure() -> dict[str, Any]:
    profile = short_profile.measure()
    nbytes = profile["facts"]["array bytes"]
    can_register = not profile["facts"]["registering refused"]
    samples: Samples = defaultdict(list)
    data = np.random.default_rng(0).integers(1, 2**16, nbytes // 4, np.int32)
    OneSize(data[:1024], defaultdict(list), can_register).time_all()  # compiles
    download(upload(data[: 2**25]))  # 128 MiB at most: starts the threads, and pins their slots
    for size in [size for size in SIZES if size < nbytes] + [nbytes]:
        OneSize(data[: size // 4], samples, can_register).time_all()
    profile["timings"] += short_profile.as_timings(samples)
    return profile
