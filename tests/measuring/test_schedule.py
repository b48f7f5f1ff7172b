"""What the runner may overlap, and what it may not."""

import json
import os
from itertools import pairwise

import pytest
from lab import UNTIMED, Lab
from support import machine

from pagelocked.measuring.running import schedule
from pagelocked.units import GiB

TIMED = """
import os, time
time.sleep(0.3)
loaded = time.time()
def measure():
    start = time.time()
    time.sleep(0.1)
    return {"facts": {"loaded": loaded, "start": start, "end": time.time(), "pid": os.getpid()}}
"""
# Returns only once six processes are inside `measure` together.
MEETING = (
    UNTIMED
    + """
import os, time
from pathlib import Path
def measure():
    folder = Path(__file__).parent
    (folder / f"{os.getpid()}.here").touch()
    while len(list(folder.glob("*.here"))) < 6:
        time.sleep(0.02)
    return {"facts": {"end": time.time()}}
"""
)


def measured(demo, at_once=5, limit=60, **scripts):
    lab = Lab(demo)
    for name, source in scripts.items():
        (demo.root / f"examples/{name}.py").write_text(source)
    lab.measure(*scripts, "--out", lab.out, "--timeout", limit, env={"FAKE_AT_ONCE": str(at_once)})
    return lab.results()


@pytest.mark.parametrize(("at_once", "early"), [(0, 1), (1, 3), (3, 6), (5, 9)])
def test_nothing_loads_or_runs_while_a_timed_script_measures(demo, at_once, early):
    results = measured(demo, at_once, a=TIMED, b=TIMED, c=TIMED)
    runs = sorted((r.facts for each in results.values() for r in each.runs), key=lambda f: f["end"])
    assert len({run["pid"] for run in runs}) == 9
    assert all(first["end"] < second["start"] for first, second in pairwise(runs))
    assert sum(run["loaded"] < runs[0]["start"] for run in runs) == early  # the profile has a place
    assert not [1 for a in runs for b in runs if a["start"] < b["loaded"] < a["end"] + 0.3]


def test_untimed_scripts_run_once_together_and_before_the_timed_ones(demo):
    results = measured(demo, at_once=2, b=TIMED, **dict.fromkeys("acdefg", MEETING))
    ends = [run.facts["end"] for name in "acdefg" for run in results[name].runs]
    assert len(ends) == 6
    assert max(ends) < results["b"].runs[0].facts["start"]


@pytest.mark.parametrize(("at_once", "most"), [(0, 1), (1, 3)])
def test_untimed_scripts_keep_within_the_processes_that_there_is_room_for(demo, at_once, most):
    script = f"{UNTIMED}{TIMED}"
    results = measured(demo, at_once, **dict.fromkeys("abcd", script))
    runs = [run.facts for each in results.values() for run in each.runs]
    assert len(runs) == 4
    assert max(sum(a["loaded"] <= b["end"] <= a["end"] for a in runs) for b in runs) <= most


def test_declared_peers_are_loaded_before_a_script_measures(demo):
    script = (
        '# /// script\n# tool.pagelocked.peers = ["absent", "colorsys"]\n# ///\n'
        "import sys\n"
        "def measure(): return {'facts': {'loaded': 'colorsys' in sys.modules}}\n"
    )
    results = measured(demo, a=script, b=script.partition("# ///\n")[2])
    assert [results[name].runs[0].facts["loaded"] for name in "ab"] == [True, False]


def test_a_timing_taken_beside_others_is_refused(demo):
    result = json.dumps({"timings": [{"series": "a", "x": 1, "bytes": 1, "seconds": [1]}]})
    script = f"{UNTIMED}def measure(): return {result}\n"
    assert "may not declare `timed = false`" in measured(demo, a=script)["a"].failure


def test_a_script_that_shrank_for_its_waiting_neighbours_is_measured_again(demo):
    script = (
        "from pathlib import Path\n"
        "def measure():\n"
        "    seen = Path(__file__).with_name('seen')\n"
        "    x = 2 if seen.exists() else 1\n"
        "    seen.touch()\n"
        "    return {'timings': [{'series': 'a', 'x': x, 'bytes': 1, 'seconds': [1]}]}\n"
    )
    assert [run.timings[0].x for run in measured(demo, a=script)["a"].runs] == [2, 2, 2]


def test_an_untimed_script_that_needs_the_gpu_to_itself_is_measured_again_alone(demo):
    script = (
        f"{UNTIMED}import fcntl, time\n"
        "def measure():\n"
        f"    with open({str(demo.page)!r}) as gpu:\n"
        "        fcntl.flock(gpu, fcntl.LOCK_EX | fcntl.LOCK_NB)\n"
        "        time.sleep(0.5)\n"
        "    return {'facts': {'a': 1}}\n"
    )
    results = measured(demo, a=script, b=script)
    assert [len(results[name].runs) for name in "ab"] == [1, 1]


def test_a_script_that_never_loads_is_stopped_before_its_neighbour_is_timed(demo):
    pids = demo.root / "pids"
    stuck = f"import os, time\nprint(os.getpid(), file=open({str(pids)!r}, 'a'))\ntime.sleep(99)"
    count = (
        "import os\n"
        "def measure():\n"
        f"    alive = [os.path.exists('/proc/' + pid.strip()) for pid in open({str(pids)!r})]\n"
        "    return {'facts': {'alive': sum(alive)}}\n"
    )
    results = measured(demo, limit=4, a=count, b=stuck)
    assert [run.facts["alive"] for run in results["a"].runs] == [0, 0, 0]
    assert "time limit" in results["b"].failure


def test_a_script_that_cannot_be_imported_costs_only_its_own_result(demo):
    results = measured(demo, a="import missing_library", b=TIMED)
    assert "No module named 'missing_library'" in results["a"].failure
    assert results["b"].outcome == "measured"


@pytest.mark.parametrize(
    ("cores", "ram", "gpu", "expected"),
    [(64, 999, 80, 5), (6, 999, 80, 2), (2, 999, 80, 0), (16, 15, 80, 0), (16, 999, 8, 0)],
)
def test_a_small_machine_runs_one_process_at_a_time(monkeypatch, cores, ram, gpu, expected):
    monkeypatch.setattr(schedule.host, "memory_limits", lambda: [2**50, ram * GiB])
    assert schedule.examples_at_once(machine(cores=cores, gpu_bytes=gpu * GiB)) == expected


def test_a_library_keeps_its_bytecode_and_the_book_gets_none(demo, tmp_path):
    lab, libraries = Lab(demo), tmp_path / "libraries"
    libraries.mkdir()
    (libraries / "heavy.py").touch()
    (demo.root / "examples/helper.py").touch()
    demo.script.write_text(
        "import helper\ndef measure():\n import heavy\n return {'facts': {'a': 1}}"
    )
    paths = os.pathsep.join([str(libraries), os.environ.get("PYTHONPATH", "")])
    env = {"PYTHONPATH": paths, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": ""}
    assert lab.measure("demo", "--out", lab.out, env=env).returncode == 0
    assert list(libraries.glob("__pycache__/heavy.*.pyc"))
    assert not list(demo.root.rglob("*.pyc"))
