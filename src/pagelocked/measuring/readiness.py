"""Can this process measure? If not, why not, and what should the user do?"""

import os
from importlib import metadata

from pagelocked.measuring import cuda_driver

SIMULATOR = "The CUDA simulator is on, and it measures nothing: unset NUMBA_ENABLE_CUDASIM."
NUMBA_CUDA = "numba-cuda is not installed either: install pagelocked with the extra cu12 or cu13."
FIRST_UNSUPPORTED_NUMPY = (2, 5)
NUMPY = "numba-cuda cannot compile kernels under NumPy 2.5 or later: pip install 'numpy<2.5'."


def installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def release(package: str) -> tuple[int, ...]:
    return tuple(int(part) for part in (installed(package) or "0.0").split(".")[:2])


def lacking_packages() -> list[str]:
    """What would still stand in the way once there is a GPU."""
    if not installed("numba-cuda"):
        return [] if cuda_driver.query().problem is None else [NUMBA_CUDA]
    return [NUMPY] if release("numpy") >= FIRST_UNSUPPORTED_NUMPY else []


def obstacle(kernels: bool = True) -> str | None:
    if os.environ.get("NUMBA_ENABLE_CUDASIM", "0") not in ("", "0"):
        return SIMULATOR
    if kernels and installed("numba-cuda") and release("numpy") >= FIRST_UNSUPPORTED_NUMPY:
        return NUMPY
    driver = cuda_driver.query()
    if driver.problem:
        return driver.problem
    extra = driver.extra()
    install = f"pip install 'numba-cuda[{extra}]' 'numpy<2.5'"
    if not installed("numba-cuda"):
        return f"Measuring needs numba-cuda, which is not installed: {install}."
    if release("cuda-bindings") >= (13,) and extra == "cu12":
        too_old = "NVIDIA driver" if driver.cuda_version < 13000 else "GPU"
        return f"The {too_old} is too old for the installed CUDA 13 libraries: {install}."

    from numba import config

    return SIMULATOR if vars(config)["ENABLE_CUDASIM"] else None  # set in a config file
