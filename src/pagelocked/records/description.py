"""A record's machine and software, as rows of a table."""

from collections.abc import Sequence

from pagelocked import units
from pagelocked.records.schema import Machine, Record

NOT_REPORTED = "not reported"
FIRST_UNSUPPORTED_NUMPY = (2, 5)  # numba-cuda compiles no kernel under it


def hardware(machine: Machine) -> dict[str, str]:
    link = machine.link
    rows: dict[str, object] = {
        "GPU": machine.gpu,
        "GPU memory": (
            "shared with the CPU" if machine.integrated else units.size(machine.gpu_bytes)
        ),
        "Compute capability": machine.compute_capability,
        "Link under load": link and link.name,
        "Fastest link possible": link and f"PCIe {link.max_generation} x{link.max_width}",
        "CPU": machine.cpu,
        "Usable cores": machine.cores,
        "RAM": machine.ram_bytes and units.size(machine.ram_bytes),
        "NUMA nodes visible": machine.numa_nodes,
        "Transparent huge pages": machine.huge_pages,
        "Virtual machine": {True: "yes", False: "no", None: None}[machine.virtual],
    }
    return {name: NOT_REPORTED if value is None else str(value) for name, value in rows.items()}


def software(record: Record) -> dict[str, str]:
    """Results from different days may name several versions."""
    versions: dict[str, set[str]] = {}
    for result in filter(None, [record.profile, *record.examples.values()]):
        for name, version in result.versions.items():
            versions.setdefault(name, set()).add(version)
    return {name: ", ".join(sorted(versions[name])) for name in sorted(versions)}


def side_by_side(records: Sequence[Record]) -> dict[str, list[str]]:
    """Each part, with its value in every record."""
    columns = [software(record) | hardware(record.machine) for record in records]
    names = [*hardware(records[0].machine), *sorted({name for each in columns for name in each})]
    return {name: [each.get(name, NOT_REPORTED) for each in columns] for name in names}


def differing(rows: dict[str, list[str]]) -> dict[str, list[str]]:
    return {name: values for name, values in rows.items() if len(set(values)) > 1}
