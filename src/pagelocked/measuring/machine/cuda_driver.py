"""What the NVIDIA driver says about itself, without a context.

Standard library only: `make` runs this file before anything is installed, to learn whether to
install for CUDA 12 or 13. It prints `cu12`, `cu13`, or nothing when there is no usable GPU.
"""

import ctypes
import sys
from dataclasses import dataclass

NO_DEVICE = 100
COMPUTE_CAPABILITY_MAJOR, COMPUTE_CAPABILITY_MINOR = 75, 76


@dataclass(frozen=True)
class Driver:
    cuda_version: int = 0  # 13020 is CUDA 13.2
    compute_capabilities: tuple[float, ...] = ()
    problem: str | None = None

    def extra(self) -> str:
        """CUDA 13 needs a driver to match, and cannot compile for GPUs older than Turing."""
        fits_13 = self.cuda_version >= 13000 and self.compute_capabilities[0] >= 7.5
        return "cu13" if fits_13 else "cu12"


def query() -> Driver:
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return Driver(
            problem="No NVIDIA driver was found: install one, or use a machine with a GPU."
        )

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        getattr(library, function)(ctypes.byref(answer), *arguments)
        return answer.value

    version = ask("cuDriverGetVersion")
    if version < 12000:
        return Driver(
            problem=f"The NVIDIA driver is too old: it supports CUDA {version // 1000}."
            f"{version % 1000 // 10}. Update it to one for CUDA 12 or later."
        )
    error = library.cuInit(0)
    if error not in (0, NO_DEVICE):
        return Driver(problem=f"The NVIDIA driver did not start (error {error}): check nvidia-smi.")
    capabilities = tuple(
        ask("cuDeviceGetAttribute", COMPUTE_CAPABILITY_MAJOR, device)
        + ask("cuDeviceGetAttribute", COMPUTE_CAPABILITY_MINOR, device) / 10
        for device in range(0 if error else ask("cuDeviceGetCount"))
    )
    if not capabilities:
        return Driver(problem="No GPU is visible: check nvidia-smi and CUDA_VISIBLE_DEVICES.")
    return Driver(version, capabilities)


if __name__ == "__main__":
    found = query()
    print("" if found.problem else found.extra())
