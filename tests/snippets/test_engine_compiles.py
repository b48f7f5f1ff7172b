"""transfer.c suits strict compilers, both processors, and C++."""

import platform
import shutil
import subprocess

import pytest
from stand_in import SNIPPETS
from support import require

STRICT = "-Wall", "-Wextra", "-Wconversion", "-pedantic", "-Werror"
FROM_CPP = """
#include <vector>
#include "transfer.c"
extern "C" void stand_in_allocate(void *, size_t, int, bool);
int main() {
  std::vector<char> host(1 << 20, 7), device(host.size());
  stand_in_allocate(device.data(), device.size(), 0, false);
  transfer_span span = {host.data(), device.data(), host.size(), 1, 0, 0};
  return transfer_upload(&span, 1, nullptr) || device != host || transfer_release();
}
"""


@pytest.mark.parametrize("processor", ["x86_64", "aarch64"])
def test_it_compiles_without_warnings(processor, tmp_path):
    names = [f"{processor}-linux-gnu-gcc", f"{processor}-conda-linux-gnu-gcc"]
    if processor == platform.machine():
        names.insert(0, "gcc")
    gcc = require(next(filter(shutil.which, names), None), f"gcc for {processor}")
    command = [gcc, "-std=c11", "-O2", *STRICT, "-c", SNIPPETS / "transfer.c"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.xdist_group("stand-in")
def test_it_is_its_own_header_in_cpp(built_snippet, stand_in_library, tmp_path):
    (tmp_path / "main.cpp").write_text(FROM_CPP)
    compiler = [require(shutil.which("g++"), "g++"), "-std=c++11", *STRICT, "-I", SNIPPETS]
    libraries = built_snippet / "libtransfer.so", stand_in_library
    subprocess.run([*compiler, "main.cpp", *libraries], cwd=tmp_path, check=True)
    subprocess.run([tmp_path / "a.out"], check=True, timeout=60)
