"""The chooser's model: a strategy takes the sum of its steps, each read from a record's profile.

`docs/assets/chooser.js` does the same sum over the same steps, and a test keeps the two equal.
"""

from bisect import bisect_left
from typing import NamedTuple

Curve = list[tuple[float, float]]  # bytes and seconds, by size

TITLES = {
    "plain": "Copy it as it is",
    "threads": "Copy it with transfer.py",
    "buffer": "Copy it through a pinned buffer",
    "pin": "Pin it in place, and copy",
    "map": "Pin it in place, and map",
}
DIRECTIONS = ("upload", "download")


class Workload(NamedTuple):
    nbytes: float
    direction: str
    transfers: int
    re_reads: int


def steps(strategy: str, direction: str) -> tuple[str, str, str]:
    """The profile's series for the first transfer, for each further one, and for a re-read."""
    re_read = "mapped re-read" if strategy == "map" else "device re-read"
    return f"{strategy}: first {direction}", f"{strategy}: further {direction}", re_read


SERIES = sorted({name for each in TITLES for way in DIRECTIONS for name in steps(each, way)})


def interpolate(curve: Curve, nbytes: float) -> float:
    """Flat below the smallest size, straight between two, and on along the last line."""
    if nbytes <= curve[0][0]:
        return curve[0][1]
    above = min(bisect_left(curve, (nbytes, 0)), len(curve) - 1)
    (left, low), (right, high) = curve[above - 1], curve[above]
    seconds = low + (high - low) * (nbytes - left) / (right - left)
    return max(seconds, high) if nbytes > right else seconds


def predict(curves: dict[str, Curve], workload: Workload) -> dict[str, float]:
    nbytes, direction, transfers, re_reads = workload
    counts = 1, transfers - 1, transfers * re_reads
    return {
        strategy: sum(
            count * interpolate(curves[name], nbytes)
            for count, name in zip(counts, steps(strategy, direction), strict=True)
        )
        for strategy in TITLES
    }
