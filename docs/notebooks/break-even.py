# %% [markdown]
# # Notebook: latency, bandwidth and break-even sizes
#
# Every step of a transfer costs a fixed time, its latency, and a time for each byte. This notebook
# fits those two numbers to each record's profile, and works out from what size pinning pays. It ran
# when this site was built, and needs no GPU.
#
# To run it yourself, install Pagelocked where your Jupyter can import it. To add your own record,
# use `notebook.profiles("mine.json", having=STEPS)`. One that lacks a step is left out.

# %%
import numpy as np

from pagelocked import notebook, units

STEPS = ["pageable upload", "pinned upload", "register", "unregister"]
STEPS += ["allocate pinned", "free pinned"]
profiles = notebook.profiles(having=STEPS)

# %% [markdown]
# ## The fit
#
# The model is `seconds = latency + bytes / bandwidth`. Each point is weighted by its own time, or
# the largest size would decide everything. These are the driver's own calls: numba adds
# [a cost of its own](../questions/small-copies.html) to each.


# %%
def fit(profile, step):
    """Seconds for each byte, and latency."""
    sizes = profile.xs(step)
    seconds = np.array([profile.seconds(step, size) for size in sizes])
    return np.polyfit(sizes, seconds, 1, w=1 / seconds)


def worst_miss(profile, step):
    sizes = profile.xs(step)
    seconds = [profile.seconds(step, size) for size in sizes]
    return max(abs(np.polyval(fit(profile, step), sizes) / seconds - 1))


rows = []
for machine, profile in profiles.items():
    for step in STEPS:
        per_byte, latency = fit(profile, step)
        bandwidth = units.gbps(1 / per_byte) if per_byte > 0 else "no slope"
        miss = units.percent(worst_miss(profile, step))
        rows.append([f"{machine}: {step}", units.duration(latency), bandwidth, miss])
notebook.table(["Step", "Latency", "Bandwidth", "Worst miss"], rows)

# %% [markdown]
# Two numbers cannot describe CPU caches or huge pages, and the last column shows how far that puts
# the line from a measured point. [The chooser](../questions/pin-copy-or-map.html) interpolates
# between the points for that reason.

# %%
machine, profile = next(iter(profiles.items()))
speeds = {}
for step in ["pinned upload", "pageable upload"]:
    speeds[step] = {size: profile.rate(step, size) for size in profile.xs(step)}
    line = np.poly1d(fit(profile, step))
    speeds[f"{step}, fitted"] = {size: size / line(size) for size in speeds[step]}
notebook.speed_chart(speeds, f"Measured and fitted: {machine}", profile)

# %% [markdown]
# ## From what size a copy is worth its call
#
# At `latency * bandwidth` bytes, half of a copy's time is its latency. Gather smaller arrays into
# [one copy](../questions/small-copies.html).


# %%
def size_or_never(fixed, per_byte):
    """The size from which a saving on each byte outweighs a fixed cost."""
    if fixed * per_byte <= 0:  # the lines do not cross
        return "any size" if per_byte > fixed else "never"
    size = f"{units.number(fixed / per_byte / units.KiB)} KiB"
    return size if per_byte > 0 else f"only below {size}"


notebook.table(
    ["Machine", *STEPS[:2]],
    [
        [machine, *(size_or_never(*fit(profile, step)[::-1]) for step in STEPS[:2])]
        for machine, profile in profiles.items()
    ],
)

# %% [markdown]
# ## From what size pinning pays
#
# Pinning is paid once, and each upload saves the gap between a pageable and a pinned copy. Cost and
# saving are both straight lines, and the break-even size is where they cross.
#
# A newly allocated buffer is charged in full here, as if the ordinary array were free.
# [When not to pin](../questions/when-not-to-pin.html) also counts the ordinary array's page faults.

# %%
WAYS = {"pinned in place": STEPS[2:4], "newly allocated": STEPS[4:6]}
UPLOADS = [1, 2, 5, 10]


def break_even(profile, way, uploads):
    saving = uploads * (fit(profile, "pageable upload") - fit(profile, "pinned upload"))
    per_byte, fixed = saving - sum(fit(profile, step) for step in WAYS[way])
    return size_or_never(-fixed, per_byte)


notebook.table(
    ["Uploads", *UPLOADS],
    [
        [f"{machine}: {way}", *(break_even(profile, way, uploads) for uploads in UPLOADS)]
        for machine, profile in profiles.items()
        for way in WAYS
    ],
)
