"""That the doctor gets every reading. What it makes of them is tested on saved records."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.gpu


def doctor(*arguments):
    command = [sys.executable, "-m", "pagelocked", "doctor", "--json", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_it_measures_and_says_the_same_of_the_record_that_it_saves(tmp_path):
    fresh = doctor("--out", tmp_path / "quick.json")
    assert len(fresh["rates"]) == 5
    assert set(fresh["not_checked"]) <= {"busy-gpu", "far-node"}  # not every system tells these
    assert doctor(tmp_path / "quick.json") == fresh
