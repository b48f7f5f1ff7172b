"""The tables that compare one series with its rivals."""

import re

from support import machine

from pagelocked.checking.figures import Figures
from pagelocked.record import Run, Timing
from pagelocked.rendering.evidence import Evidence


def test_a_best_rival_is_named_only_where_all_of_them_ran():
    seconds = {"ours": (1, 1), "rival, a": (3,), "rival, b": (5, 7)}
    timings = [Timing(s, x, x, [t]) for s, ts in seconds.items() for x, t in enumerate(ts, 1)]
    evidence = Evidence(Figures(machine(), [Run({}, timings)]))
    table = evidence.against("ours", "Time", {"Best": "rival, *", "B": "rival, b", "C": "absent"})
    cells = re.findall(r"\d\.0(?=\N{MULTIPLICATION SIGN})|not run", table)
    assert cells == ["3.0", "5.0", "not run", "not run", "7.0", "not run"]
