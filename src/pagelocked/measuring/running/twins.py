"""Compiling a C++ twin, and reading what it prints."""

import os
import re
import shutil
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pagelocked.measuring.running import process
from pagelocked.sources.c_halves import c_halves_of

COMPILE_LIMIT = 180
_TIMING = re.compile(r"(.+): (within )?(\d+) bytes in (\S+) s(?:, \S+ GB/s)?")


def find_nvcc() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("nvcc") or shutil.which("nvcc", path=toolkit)


def nvcc_version(nvcc: str, env: Mapping[str, str]) -> str:
    match = re.search(r", V([\d.]+)", process.run([nvcc, "--version"], env, COMPILE_LIMIT))
    return match[1] if match else "unknown"


def compile_command(nvcc: str, source: Path, capability: float, program: Path) -> list[str | Path]:
    inputs: list[str | Path] = [source]
    if halves := c_halves_of(source):  # in C++, including one gives only its declarations
        inputs = ["-I", halves[0].parent, source, *halves, "-ldl", "-lpthread"]
    return [nvcc, "-O2", f"-arch=sm_{round(capability * 10)}", *inputs, "-o", program]


def parse(output: str) -> dict[str, Any]:
    """Into the shape that `measure()` returns. A line is one fact or one sample:

    name: value
    series: N bytes in T s            N bytes were moved
    series: within N bytes in T s     a latency, over a working set of N bytes
    """
    facts: dict[str, Any] = {}
    samples = defaultdict(list)
    for line in output.splitlines():
        if timing := _TIMING.fullmatch(line):
            series, latency, size, seconds = timing.groups()
            samples[series, int(size), 0 if latency else int(size)].append(float(seconds))
        elif ": " in line:
            name, _, value = line.rpartition(": ")
            is_integer = re.fullmatch(r"-?\d+", value)
            facts[name] = (
                int(value) if is_integer else {"true": True, "false": False}.get(value, value)
            )
        else:
            raise ValueError(f"the line {line!r} is neither a fact nor a timing")
    timings = [dict(series=s, x=x, bytes=n, seconds=t) for (s, x, n), t in sorted(samples.items())]
    return {"facts": facts, "timings": timings}
