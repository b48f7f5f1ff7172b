"""Can this process measure? If not, why not, and what should the user do?"""

import os
from importlib import metadata

from pagelocked.measuring.machine import cuda_driver
from pagelocked.records.description import FIRST_UNSUPPORTED_NUMPY
from pagelocked.terminal import python_command

SIMULATOR = "The CUDA simulator is on, and it measures nothing: unset NUMBA_ENABLE_CUDASIM."
NUMPY = "numba-cuda cannot compile kernels under NumPy 2.5 or later: run {}."


def installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def release(package: str) -> tuple[int, ...]:
    return tuple(int(part) for part in (installed(package) or "0.0").split(".")[:2])


def obstacles(kernels: bool = True) -> list[str]:
    """The first one, and then whatever would still stand in the way once there is a GPU."""
    if os.environ.get("NUMBA_ENABLE_CUDASIM", "0") not in ("", "0"):
        return [SIMULATOR]
    driver, has_numba = cuda_driver.query(), installed("numba-cuda")
    bad_numpy = has_numba and release("numpy") >= FIRST_UNSUPPORTED_NUMPY
    numpy = [NUMPY.format(python_command("pip", "install", "numpy<2.5"))] if bad_numpy else []
    if driver.problem:
        numba = "numba-cuda is missing too: install pagelocked with the extra cu12 or cu13."
        return [driver.problem, *(numpy if has_numba else [numba])]
    if numpy and kernels:
        return numpy
    install = python_command("pip", "install", f"numba-cuda[{driver.extra()}]", "numpy<2.5")
    if not has_numba:
        return [f"Measuring needs numba-cuda, which is not installed: run {install}."]
    if release("cuda-bindings") >= (13,) and driver.extra() == "cu12":
        too_old = "NVIDIA driver" if driver.cuda_version < 13000 else "GPU"
        return [f"The {too_old} is too old for the installed CUDA 13 libraries: run {install}."]

    from numba import config

    return [SIMULATOR] if vars(config)["ENABLE_CUDASIM"] else []  # set in a config file
