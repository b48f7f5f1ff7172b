"""Where CUDA cannot work, `measure` and a script alone each say why in one line."""

import ctypes.util
import shutil

import pytest
from support import ROOT, python

from pagelocked.measuring.machine import readiness

MEASURE = ["-m", "pagelocked", "measure"]
either = pytest.mark.parametrize("command", [MEASURE, ["uva.py"]], ids=["measure", "script"])


def assert_explains(command, folder, env, *words):
    shutil.copy(ROOT / "examples/uva.py", folder)
    done = python(*command, cwd=folder, env=env)
    assert done.returncode == (3 if command == MEASURE else 1)
    (line,) = done.stdout.splitlines()
    assert all(word in line for word in words), line
    assert not list(folder.glob("*.json"))


@either
@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="this machine has a driver")
def test_no_driver(command, tmp_path):
    assert_explains(command, tmp_path, {}, "No NVIDIA driver", "install")


@either
def test_an_old_driver(command, tmp_path, fake_driver):
    assert_explains(command, tmp_path, fake_driver(cuda=11080), "too old", "pdate")


@pytest.mark.skipif(readiness.release("cuda-bindings") < (13,), reason="CUDA 12 is installed")
@pytest.mark.parametrize(
    ("settings", "culprit"), [({"cuda": 12040}, "driver"), ({"sm": 70}, "GPU")]
)
def test_cuda_13_libraries_on_a_cuda_12_machine(tmp_path, fake_driver, settings, culprit):
    assert_explains(MEASURE, tmp_path, fake_driver(**settings), f"{culprit} is too old", "cu12")


@either
def test_no_gpu(command, tmp_path, fake_driver):
    assert_explains(command, tmp_path, fake_driver(gpus=0), "GPU", "CUDA_VISIBLE_DEVICES")


def test_the_simulator(tmp_path, fake_driver):
    env = fake_driver() | {"NUMBA_ENABLE_CUDASIM": "1"}
    assert_explains(MEASURE, tmp_path, env, "simulator", "unset NUMBA_ENABLE_CUDASIM")


@either
def test_numpy_2_5(command, tmp_path, fake_driver):
    (tmp_path / "numpy-2.5.0.dist-info").mkdir()
    (tmp_path / "numpy-2.5.0.dist-info/METADATA").write_text("Name: numpy\nVersion: 2.5.0\n")
    (tmp_path / "sitecustomize.py").write_text("import numpy, numba.cuda\ndel numpy.row_stack\n")
    assert_explains(
        command, tmp_path, fake_driver() | {"PYTHONPATH": str(tmp_path)}, "NumPy 2.5", "numpy<2.5"
    )


@pytest.mark.parametrize(
    ("settings", "extra"),
    [
        ({}, "cu13"),
        ({"cuda": 12090}, "cu12"),
        ({"sm": 70}, "cu12"),
        ({"sm": 75}, "cu13"),
        ({"gpus": 0}, ""),
    ],
)
def test_make_picks_the_cuda_that_suits_the_driver_and_the_gpu(fake_driver, settings, extra):
    done = python(
        "-S", "src/pagelocked/measuring/machine/cuda_driver.py", env=fake_driver(**settings)
    )
    assert done.stdout == f"{extra}\n"


@pytest.mark.parametrize(("required", "summary"), [("", "1 skipped"), ("1", "1 error")])
def test_a_gpu_test_skips_with_a_reason_unless_a_gpu_is_required(fake_driver, required, summary):
    env = fake_driver(gpus=0) | {"PAGELOCKED_REQUIRE_GPU": required}
    done = python("-m", "pytest", "-p", "no:cacheprovider", "docs/questions/uva.md", env=env)
    assert summary in done.stdout
    assert "No GPU is visible" in done.stdout
