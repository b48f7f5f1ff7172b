"""Describes this machine as JSON. It runs as a child, so that the runner holds no CUDA context."""

import json
import platform
import shutil
import subprocess
import sys
from typing import Any

from pagelocked.measuring import cuda_driver, host, readiness

LINK_FIELDS = {
    "generation": "pcie.link.gen.current",
    "width": "pcie.link.width.current",
    "max_generation": "pcie.link.gen.max",
    "max_width": "pcie.link.width.max",
}
PEERS = {"cupy": ["cupy", "cupy-cuda12x", "cupy-cuda13x"], "torch": ["torch"], "jax": ["jax"]}


def ask_under_load(uuid: str, fields: list[str]) -> dict[str, str]:
    """An idle link drops to a lower generation, so keep it busy while nvidia-smi looks."""
    from numba import cuda

    if not shutil.which("nvidia-smi"):
        return {}
    pinned = cuda.pinned_array(2**20)
    device = cuda.to_device(pinned)
    for _ in range(200):
        device.copy_to_device(pinned)
    query = [
        "nvidia-smi",
        f"--id={uuid}",
        f"--query-gpu={','.join(fields)}",
        "--format=csv,noheader",
    ]
    with subprocess.Popen(query, stdout=subprocess.PIPE, text=True) as smi:
        while smi.poll() is None:
            device.copy_to_device(pinned)
        answers = smi.communicate()[0].strip().split(", ")
    return dict(zip(fields, answers, strict=False)) if smi.returncode == 0 else {}


def describe() -> dict[str, Any]:
    from numba import cuda

    context = cuda.current_context()
    gpu = context.device
    name = gpu.name.decode() if isinstance(gpu.name, bytes) else gpu.name
    smi = ask_under_load(gpu.uuid, ["driver_version", *LINK_FIELDS.values()])
    link = {
        key: int(smi[field]) for key, field in LINK_FIELDS.items() if smi.get(field, "").isdigit()
    }
    cuda_version = cuda_driver.query().cuda_version
    packages = ("numpy", "numba", "numba-cuda", "cuda-bindings")
    return {
        "machine": {
            "label": name.removeprefix("NVIDIA "),
            "gpu": name,
            "compute_capability": float("{}.{}".format(*gpu.compute_capability)),
            "gpu_bytes": context.get_memory_info().total,
            "integrated": bool(gpu.INTEGRATED),
            "link": link if len(link) == len(LINK_FIELDS) and not gpu.INTEGRATED else None,
            **host.describe(),
        },
        "versions": {
            # A kernel's suffix can name whoever built it.
            "kernel": f"{platform.system()} {platform.release().partition('-')[0]}",
            "driver": smi.get("driver_version", "unknown"),
            "driver CUDA": f"{cuda_version // 1000}.{cuda_version % 1000 // 10}",
            "python": platform.python_version(),
            **{package: readiness.installed(package) for package in packages},
            **{
                name: version
                for name, distributions in PEERS.items()
                for version in filter(None, map(readiness.installed, distributions))
            },
        },
    }


if __name__ == "__main__":
    if "--count" in sys.argv:
        driver = cuda_driver.query()
        count = len(driver.compute_capabilities)
        print(json.dumps({"problem": driver.problem} if driver.problem else {"count": count}))
    else:
        problem = readiness.obstacle()
        print(json.dumps({"problem": problem} if problem else describe()))
