"""The profile's facts: what else may explain its rates. One that cannot be read is left out."""

from pathlib import Path

from cuda.bindings import driver
from numba import cuda

from pagelocked.measuring import host, nvidia_smi


def before_any_context() -> dict[str, int]:
    """At this point, whatever keeps the GPU busy is another process."""
    facts: dict[str, int] = {"WSL": host.is_wsl()}
    gpu = cuda.cudadrv.driver.driver.get_device(0)
    busy = nvidia_smi.ask(gpu.uuid, ["utilization.gpu"]).get("utilization.gpu", "")
    return facts | ({"percent busy beforehand": int(busy)} if busy.isdigit() else {})


def numa_placement() -> dict[str, int]:
    attribute = getattr(driver.CUdevice_attribute, "CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID", None)
    error, home = driver.cuDeviceGetAttribute(attribute, 0) if attribute else (True, -1)
    pinned = cuda.pinned_array(2**20)
    pinned.fill(1)
    nodes = {
        "GPU's node": -1 if error else home,
        "pinned memory's node": host.node_of(pinned.ctypes.data, Path("/proc/self/numa_maps")),
    }
    return {name: node for name, node in nodes.items() if node >= 0}
