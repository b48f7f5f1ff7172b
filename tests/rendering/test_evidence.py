"""The cells and tables in which a page shows its figures."""

import re

import pytest
from support import machine

from pagelocked.records.figures import Figures
from pagelocked.records.schema import Run, Timing
from pagelocked.rendering.evidence.figures import Evidence


def test_a_best_rival_is_named_only_where_all_of_them_ran():
    seconds = {"ours": (1, 1), "rival, a": (3,), "rival, b": (5, 7)}
    timings = [Timing(s, x, x, [t]) for s, ts in seconds.items() for x, t in enumerate(ts, 1)]
    evidence = Evidence(Figures(machine(), [Run({}, timings)]))
    table = evidence.against("ours", "Time", {"Best": "rival, *", "B": "rival, b", "C": "absent"})
    cells = re.findall(r"\d\.0(?=\N{MULTIPLICATION SIGN})|not run", table)
    assert cells == ["3.0", "5.0", "not run", "not run", "7.0", "not run"]


@pytest.mark.parametrize(
    ("seconds", "spread", "shown"),
    [(13.6, 0.02, "13.6"), (13.6, 0.05, "14"), (53.6, 0.02, "54"), (93.6, 0.008, "93.6")],
)
def test_a_cell_is_not_rounded_by_more_than_its_spread(seconds, spread, shown):
    samples = [seconds * (1 + step * spread) for step in (-2, -1, 0, 1, 2)]
    evidence = Evidence(Figures(machine(), [Run({}, [Timing("step", 1, 1, samples)])]))
    assert evidence.cell("step").split()[0] == shown
