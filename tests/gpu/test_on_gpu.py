"""What only a GPU can show about the scripts and the runner."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from numba import cuda

from pagelocked.sources.scripts import Example

pytestmark = pytest.mark.gpu

ROOT = Path(__file__).parents[2]
RUNS = "examples/*.py"
SCRIPTS = sorted(ROOT.glob(RUNS))
NOBODY = {"user": 65534, "group": 65534, "extra_groups": []}


def run(*arguments, **options):
    return run_program([sys.executable, *arguments], **options)


def run_program(command, env=None, **options):
    return subprocess.run(
        command,
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=300,
        **options,
    )


@pytest.fixture(scope="module")
def ordinary_user():
    """Root ignores `ulimit -l`, so step down wherever another user can run this Python."""
    try:
        return NOBODY if run("-c", "import numpy", cwd="/", **NOBODY).returncode == 0 else {}
    except PermissionError:
        return {}


def run_alone(script, user):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o777)
        for file in [script, *Example(script).files_beside]:
            shutil.copyfile(file, Path(folder, file.name))
        command = ["/bin/sh", "-c", 'ulimit -l 64 && exec "$0" "$1"', sys.executable, script.name]
        return run_program(command, cwd=folder, env={"HOME": folder}, **user)


@pytest.fixture(scope="module")
def runs(ordinary_user):
    """On a GPU that is nearly full, so that the scripts must shrink; then several fit at once."""
    context = cuda.current_context()
    spare = max(0, context.get_memory_info().free - 8 * 2**30)
    ballast = cuda.device_array(0 if context.device.INTEGRATED else spare, "u1")
    with ThreadPoolExecutor(5 if ballast.size else 1) as threads:
        done = list(threads.map(lambda script: run_alone(script, ordinary_user), SCRIPTS))
    for index, script in enumerate(SCRIPTS):  # its neighbours may have taken what it saw free
        if done[index].returncode and re.search("(?i)out.?of.?memory", done[index].stderr):
            done[index] = run_alone(script, ordinary_user)
    del ballast
    context.memory_manager.deallocations.clear()
    return dict(zip(SCRIPTS, done, strict=True))


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_a_script_runs_alone_for_an_ordinary_user(script, runs):
    done = runs[script]
    assert done.returncode == 0, done.stderr
    assert re.search(r"^array bytes: \d+$", done.stdout, re.MULTILINE)
    assert "Warning" not in done.stderr, done.stderr


@pytest.mark.parametrize(
    "command", [["examples/uva.py"], ["-m", "pagelocked", "measure"]], ids=["script", "measure"]
)
def test_a_hidden_gpu_is_explained_in_one_line(command):
    done = run(*command, cwd=ROOT, env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode != 0
    assert "CUDA_VISIBLE_DEVICES" in done.stderr
    assert len(done.stderr.splitlines()) == 1


def test_a_device_that_does_not_exist_is_refused():
    done = run("-m", "pagelocked", "measure", "--device", "99", cwd=ROOT)
    assert done.returncode == 1
    assert "There is no device 99" in done.stderr
