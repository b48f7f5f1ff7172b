import gc
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from lab import Lab
from support import Demo, python, require

FAKE_DRIVER = r"""
#include <stdlib.h>
#include <string.h>
static int setting(const char *name) { return atoi(getenv(name)); }
int cuInit(unsigned flags) { return setting("FAKE_GPUS") ? 0 : 100; }
int cuDriverGetVersion(int *version) { *version = setting("FAKE_CUDA"); return 0; }
int cuDeviceGetCount(int *count) { *count = setting("FAKE_GPUS"); return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
  *value = attribute == 75 ? setting("FAKE_SM") / 10 : setting("FAKE_SM") % 10;
  return 0;
}
int cuGetProcAddress_v2(const char *name, void **function, int v, unsigned long flags, void *s) {
  *function = !strcmp(name, "cuInit") ? (void *)cuInit
            : !strcmp(name, "cuDriverGetVersion") ? (void *)cuDriverGetVersion : NULL;
  return 0;
}
"""


def pytest_configure(config):
    """Only in xdist's workers, so that the tests on a GPU run in an ordinary Python."""
    if hasattr(config, "workerinput"):
        import shared_work  # it needs MkDocs' libraries, which a machine that measures may lack

        gc.set_threshold(50_000)
        shared_work.share()
        paths = [str(Path(__file__).with_name("quick_start")), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        os.environ["OPENBLAS_NUM_THREADS"] = "1"  # its idle threads spin


def pytest_collection_finish(session):
    if hasattr(session.config, "workerinput"):
        gc.freeze()  # or each collection would walk through all that the tests have imported


@pytest.fixture
def demo(tmp_path):
    return Demo(tmp_path / "a bóok")


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """The real site. `make test` has built it already, and names its folder."""
    if built := os.environ.get("PAGELOCKED_SITE"):
        return Path(built).resolve()
    out = tmp_path_factory.mktemp("www") / "site"
    done = python("-m", "mkdocs", "build", "--strict", "--site-dir", out)
    assert done.returncode == 0, done.stdout
    return out


@pytest.fixture(scope="session")
def fake_driver(tmp_path_factory):
    """Gives the environment in which a stand-in libcuda reports these things, and does no more."""
    folder = tmp_path_factory.mktemp("driver")
    command = [require(shutil.which("gcc"), "gcc"), "-shared", "-fPIC", "-xc", "-"]
    subprocess.run(
        [*command, "-o", folder / "libcuda.so.1"], input=FAKE_DRIVER.encode(), check=True
    )
    return lambda cuda=13000, gpus=1, sm=90: {
        "LD_LIBRARY_PATH": str(folder),
        "FAKE_CUDA": str(cuda),
        "FAKE_GPUS": str(gpus),
        "FAKE_SM": str(sm),
    }


@pytest.fixture
def lab(demo, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return Lab(demo)
