"""What goes into a record about its machine, and what stays out."""

import pytest
from made_up_cgroups import CGROUPS, write_files

from pagelocked.measuring.machine import host
from pagelocked.measuring.running.privacy import scrub
from pagelocked.records.schema import Link


@pytest.mark.parametrize(
    ("text", "scrubbed"),
    [
        ("/dev/zero (deleted)", "/dev/zero (deleted)"),
        ("/dev/nvmap", "/dev/nvmap"),
        ("/dev/shm/secret (deleted)", "<path> (deleted)"),
        ("No such file: '/data/a b/c d'", "No such file: '<path>'"),
        ("in /data/my project/x.cu: error", "in <path> error"),
        (r"C:\Users\someone\x.py failed", "<path> failed"),
        ("GPU-01234567-89ab-cdef-0123-456789abcdef is lost", "<uuid> is lost"),
        ("12 GB/s and/or less", "12 GB/s and/or less"),
    ],
)
def test_what_identifies_a_machine_is_scrubbed(text, scrubbed):
    assert scrub(text) == scrubbed


@pytest.mark.parametrize(
    ("generation", "width", "gbps"), [(2, 8, 4), (3, 16, 15.75), (5, 16, 63.02)]
)
def test_the_ceiling_of_a_link(generation, width, gbps):
    assert Link(generation, width, 5, 16).ceiling == pytest.approx(gbps * 1e9, rel=1e-3)


@pytest.mark.parametrize(("address", "node"), [(0x1800, 0), (0x2000, 1), (0x3001, -1), (0x10, -1)])
def test_an_address_is_on_the_node_with_most_of_its_mappings_pages(tmp_path, address, node):
    maps = tmp_path / "numa_maps"
    assert host.node_of(address, maps) == -1
    maps.write_text(
        "1000 default N0=3\n2000 default N0=2 N1=10 kernelpagesize_kB=4\n3000 default\n"
    )
    assert host.node_of(address, maps) == node


def test_missing_files_leave_gaps(tmp_path):
    described = host.describe(tmp_path)
    assert (described["ram_bytes"], described["virtual"]) == (None, None)
    assert host.memory_limits(tmp_path) == []


@pytest.mark.parametrize("kind", CGROUPS)
def test_a_limit_on_any_group_above_the_process_counts(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda _: range(64))
    write_files(tmp_path, CGROUPS[kind])
    assert (host.describe(tmp_path)["cores"], min(host.memory_limits(tmp_path))) == (3, 2**31 - 1)
