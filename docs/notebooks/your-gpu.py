# %% [markdown]
# # Notebook: try it on your GPU
#
# Run these cells in order, in any Jupyter that has an NVIDIA GPU. They time pageable and pinned
# copies, work out when pinning pays, and race a copy against zero-copy. They take a few seconds,
# and pin at most 256 MiB.
#
# They need no Pagelocked, only `pip install 'numba-cuda[cu13]' 'numpy<2.5' matplotlib`. Use `cu12`
# for an older driver, or a GPU before Turing.

# %%
import time

import matplotlib.pyplot as plt
import numpy as np
from numba import cuda

if not hasattr(np, "row_stack"):
    raise RuntimeError("NumPy 2.5 breaks numba-cuda: pip install 'numpy<2.5', then restart.")
if not cuda.is_available():
    raise RuntimeError("No usable GPU: check nvidia-smi and CUDA_VISIBLE_DEVICES.")

MiB = 2**20
free = cuda.current_context().get_memory_info().free
sizes = [4**power for power in range(6, 15) if 4**power <= free // 16]
data = np.random.default_rng(0).integers(1, 2**16, sizes[-1] // 4, np.int32)
print(cuda.get_current_device().name)


def seconds(function, *arguments, repeats=7):
    """The median wall time, with the GPU finished, after one call to warm up."""
    samples = []
    for _ in range(1 + repeats):
        cuda.synchronize()
        start = time.perf_counter()
        function(*arguments)
        cuda.synchronize()
        samples.append(time.perf_counter() - start)
    return np.median(samples[1:])


# %% [markdown]
# ## Pageable against pinned
#
# The same array is uploaded as it is, and then while `cuda.pinned` holds its pages in place. Small
# copies mostly time Python, so expect the lines to part only as the arrays grow.


# %%
def upload_seconds(host):
    device = cuda.to_device(np.zeros_like(host))
    took = seconds(device.copy_to_device, host)
    assert np.array_equal(device.copy_to_host(), host), "wrong bytes"
    return took


def pin_and_unpin(host):
    with cuda.pinned(host):
        pass


pageable, pinned, pinning = [], [], []
for size in sizes:
    host = data[: size // 4].copy()
    pageable.append(upload_seconds(host))
    pinning.append(seconds(pin_and_unpin, host, repeats=3))
    with cuda.pinned(host):
        pinned.append(upload_seconds(host))

figure, axes = plt.subplots()
axes.semilogx(np.divide(sizes, MiB), np.divide(sizes, pinned) / 1e9, "o-", label="pinned")
axes.semilogx(np.divide(sizes, MiB), np.divide(sizes, pageable) / 1e9, "s--", label="pageable")
axes.set(xlabel="Size (MiB)", ylabel="Upload speed (GB/s)", ylim=0)
axes.legend()
plt.show()

# %% [markdown]
# ## When pinning pays
#
# Pinning is paid once, and each upload saves a little. A saving of under a fifth is too close to
# the noise to divide by.

# %%
for size, slow, fast, cost in zip(sizes, pageable, pinned, pinning, strict=True):
    uploads = np.ceil(cost / (slow - fast)) if fast < 0.8 * slow else None
    verdict = f"uploads to break even: {uploads:.0f}" if uploads else "no clear gain"
    print(f"{size / MiB:8.3f} MiB: pinning takes {cost * 1e3:6.2f} ms; {verdict}")

# %% [markdown]
# ## Copy, or map?
#
# A kernel can read pinned memory in place. Then every pass crosses the link again, where a copy
# crosses it once.


# %%
@cuda.jit
def add_up(array, totals):
    total = 0
    for index in range(cuda.grid(1), array.size, cuda.gridsize(1)):
        total += array[index]
    totals[cuda.grid(1)] = total


def in_place(passes):
    for _ in range(passes):
        add_up[1024, 256](mapped, totals)


def on_a_copy(passes):
    device.copy_to_device(np.asarray(mapped))
    for _ in range(passes):
        add_up[1024, 256](device, totals)


mapped = cuda.mapped_array_like(data)
np.asarray(mapped)[:] = data
device = cuda.to_device(np.zeros_like(data))
for passes in (1, 2, 8):
    for way in (in_place, on_a_copy):
        totals = cuda.to_device(np.zeros(1024 * 256, np.int64))
        took = seconds(way, passes, repeats=3)
        assert totals.copy_to_host().sum() == data.sum(), "wrong sum"
        print(f"passes: {passes}, {way.__name__:9} {took * 1e3:7.2f} ms")

# %% [markdown]
# For a verdict on these numbers, run `pagelocked doctor`. For every page with your GPU's numbers,
# run `pagelocked measure`.
