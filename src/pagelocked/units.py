"""Numbers as people read them. Rates are decimal (GB/s); sizes are binary (MiB)."""

import math
from fractions import Fraction

KiB, MiB, GiB = 2**10, 2**20, 2**30


def number(value: float, digits: int = 2) -> str:
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError(f"{value!r} is not a finite number")
    rounded = float(f"{value:.{digits}g}")
    decimals = digits - 1 - math.floor(math.log10(abs(rounded))) if rounded else 0
    return f"{rounded or 0:,.{max(0, decimals)}f}"


def count(value: float) -> str:
    number(value)
    return f"{round(value):,}"


def gbps(bytes_per_second: float, digits: int = 2) -> str:
    return f"{number(bytes_per_second / 1e9, digits)}\N{NO-BREAK SPACE}GB/s"


def duration(seconds: float, digits: int = 2) -> str:
    rounded = abs(float(f"{seconds:.{digits}g}"))
    scales = [(1, "s"), (1e-3, "ms"), (1e-6, "µs")]
    scale, unit = next((pair for pair in scales if rounded >= pair[0]), (1e-9, "ns"))
    return f"{number(seconds / scale, digits)}\N{NO-BREAK SPACE}{unit}"


def size(nbytes: float) -> str:
    scales = [(GiB, "GiB"), (MiB, "MiB"), (KiB, "KiB")]
    scale, unit = next((pair for pair in scales if abs(nbytes) >= pair[0]), (1, "B"))
    text = number(nbytes / scale, 3) if abs(nbytes / scale) < 100 else count(nbytes / scale)
    return f"{text.rstrip('0').rstrip('.') if '.' in text else text}\N{NO-BREAK SPACE}{unit}"


def times(ratio: float) -> str:
    return f"{number(ratio)}×"


def percent(share: float) -> str:
    return f"{count(100 * share)}%"


def fraction(value: float) -> str:
    return str(Fraction(value).limit_denominator(10**6))
