"""Everything that would run on a GPU compiles without one."""

import ast
import runpy
import shutil
import subprocess
import sys
import textwrap
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from support import ROOT, SCRIPTS, TWINS, require

from pagelocked.measuring.running import twins
from pagelocked.sources.gpu_checks import GPU_BLOCK
from pagelocked.sources.scripts import PROFILE

GPU_TESTS = sorted(ROOT.glob("tests/gpu/*.py"))
SIGNATURES = {
    "async_copy_blocks.py:keep_busy": "void(int64)",
    "portability.py:read_last": "void(int64[::1], int64[::1])",
    "tegra_caching.py:write_slowly": "void(int64[::1])",
    "uva.py:add_one": "void(int32[::1], int64)",
    "uva.md:add_one": "void(int32[::1])",
    "zero_copy_vs_copy.py:add_up": "void(float32[:, ::1], float64[::1], int64, int64)",
    "zero-copy-vs-copy.md:look_up": "void(float32[:, ::1], int64[::1], float32[:, ::1])",
    "fast_upload.py:check_and_poison": "void(int32[::1], int32[::1], float64[::1])",
    "slow_pinning.py:check_and_poison": "void(int64[::1], int64[::1], float64[::1])",
    "pin_existing_array.py:check_and_poison": "void(int64[::1], int64[::1], float64[::1])",
    "overlap_copy_and_compute.py:check_and_poison": "void(uint32[::1], uint32[::1], float64[::1])",
    "overlap_copy_and_compute.py:scramble": "void(uint32[::1], uint32[::1], int64)",
    "overlap-copy-and-compute.md:square": "void(float32[::1], float32[::1])",
    "pinned_array_in_kernel.py:add_up": "void(int64[::1], int64[::1])",
    "pinned-array-in-kernel.md:add_one": "void(int32[::1])",
    "pipeline.md:negate": "void(float64[::1], float64[::1])",
    "wrong_data_after_async_copy.py:keep_busy": "void(int64)",
    "pytorch_pin_memory.py:keep_busy": "void(int64)",
    "freeing_stalls.py:keep_busy": "void(int64)",
    "host_memory_pools.py:keep_busy": "void(int64)",
    "libraries.py:add_one": "void(int32[::1])",
    "libraries.py:wait_for": "void(int32[::1])",
    "libraries.md:add_one": "void(int32[::1])",
    "error_messages.py:do_nothing": "void(uint8[::1])",
    "memory_kinds.py:add_up": "void(int32[::1], int64[::1])",
    "zero_copy_access_patterns.py:access": "void(uint32[::1], int32[::1], uint32[::1], boolean)",
    "zero_copy_access_patterns.py:chase": "void(uint32[::1], int64, int64[::1])",
    "zero-copy-access-patterns.md:move": "void(float32[:, ::1])",
    "signal_a_running_kernel.py:serve": "void(int64[::1], boolean)",
    "signal_a_running_kernel.py:answer_once": "void(int64[::1])",
    "signal_a_running_kernel.py:watch": "void(int64[::1], int64)",
    "signal-a-running-kernel.md:work_until_stopped": "void(int64[::1], int64[::1])",
    "memory_mapped_files.py:check_and_poison": "void(int64[::1], int64[::1], float64[::1])",
    "write_combined.py:compare": "void(int64[::1], int64[::1], float64[::1])",
    "small_copies.py:check_and_poison": "void(uint8[::1], uint8[::1], float64[::1])",
    "small_copies.py:fetch": "void(uint8[::1], uint8[::1])",
    "strided_copies.py:gather": "void(float32[:, ::1], float64[:, :])",
    "strided_copies.py:check_and_poison": (
        "void(float32[:, ::1], float32[::1], int64, int64, int64, float64[::1])"
    ),
    "camera_frames.py:invert": "void(int32[:, ::1], int32[:, ::1])",
    "camera_frames.py:check_and_poison": "void(int32[:, ::1], int32[:, ::1], float64[::1])",
    "cuda_graphs.py:keep_busy": "void(int64)",
    "pin_copy_or_map.py:read": "void(int32[::1], int64[::1])",
    "pin_copy_or_map.py:write": "void(int32[::1], int32[::1])",
    "pin_copy_or_map.py:read_part": "void(int32[::1], int64[::1], int32[::1])",
    "pin_copy_or_map.py:write_part": "void(int32[::1], int32[::1], int32[::1])",
    "machine_profile.py:read": "void(int32[::1], int64[::1])",
    "machine_profile.py:write": "void(int32[::1], int32[::1])",
    "your-gpu.py:add_up": "void(int32[::1], int64[::1])",
    "busy_stream.py:_delay": "void(int64)",
    "gpu_support.py:fill_late": "void(int32[::1], int64)",
    "gpu_support.py:double": "void(int32[::1], int32[:])",
    "test_pipeline.py:add_rows": "void(int16[:, ::1], int64[::1])",
    "test_zero_copy.py:negate": "void(int32[:, :])",
}

# All that the Tegra twin may use of CUDA. Each of these is in CUDA 6.5.
CUDA_6_5 = """
#include <stddef.h>
enum cudaError_t { cudaSuccess };
enum { cudaHostAllocDefault, cudaMemAttachGlobal };
struct cudaDeviceProp { int integrated, managedMemory; };
const char *cudaGetErrorString(cudaError_t);
cudaError_t cudaMemGetInfo(size_t *, size_t *);
cudaError_t cudaGetDeviceProperties(cudaDeviceProp *, int);
cudaError_t cudaHostAlloc(void **, size_t, unsigned);
cudaError_t cudaMallocManaged(void **, size_t, unsigned);
"""


def find_kernels():
    """Each kernel's name, with the code that defines it and runs nothing."""
    files = [*SCRIPTS, *GPU_TESTS, PROFILE.script, *ROOT.glob("docs/notebooks/*.py")]
    sources = [(file.name, file.read_text()) for file in files]
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        sources += [
            (page.name, textwrap.dedent(b["code"])) for b in GPU_BLOCK.finditer(page.read_text())
        ]
    for file, source in sources:
        tree = ast.parse(source)
        if file.endswith(".md") or "# %%" in source:
            definitions = ast.Import | ast.ImportFrom | ast.FunctionDef
            tree.body = [node for node in tree.body if isinstance(node, definitions)]
        for node in ast.walk(tree):
            if any("cuda.jit" in ast.unparse(each) for each in getattr(node, "decorator_list", [])):
                yield f"{file}:{node.name}", compile(tree, "<kernel>", "exec")


KERNELS = dict(find_kernels())


def test_every_kernel_has_a_signature():
    assert KERNELS.keys() == SIGNATURES.keys()


@pytest.mark.parametrize("sm", [75, 87, 90])
@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_compiles_to_machine_code(name, sm, monkeypatch):
    from cuda.bindings import nvjitlink
    from numba import cuda

    gpu = SimpleNamespace(compute_capability=divmod(sm, 10))  # asked for by what a kernel calls
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: gpu)
    namespace = {"__name__": __name__, "__file__": __file__}
    exec(KERNELS[name], namespace)
    kernel = namespace[name.partition(":")[2]]
    ptx = cuda.compile_ptx(kernel, SIGNATURES[name], cc=divmod(sm, 10))[0].encode()
    linker = nvjitlink.create(1, [f"-arch=sm_{sm}"])
    nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx, len(ptx), name)
    nvjitlink.complete(linker)
    cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
    nvjitlink.get_linked_cubin(linker, cubin)
    nvjitlink.destroy(linker)
    assert cubin.startswith(b"\x7fELF")
    assert kernel.__name__.encode() in cubin


@pytest.mark.parametrize("sm", [75, 87, 90])
def test_the_kernel_of_copy_blocks_compiles_for_each_word(sm, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", MagicMock())
    blocks = SimpleNamespace(**runpy.run_path(str(ROOT / "snippets/blocks.py")))
    for word in blocks._WORDS.values():
        options = [f"-arch=sm_{sm}", f"-DWORD={word}", f"-DPER_LAUNCH={blocks._PER_LAUNCH}"]
        assert blocks._binary(options).startswith(b"\x7fELF")


@pytest.mark.parametrize("twin", TWINS, ids=lambda path: path.stem)
def test_a_twin_compiles_and_links(twin, tmp_path):
    nvcc = require(twins.find_nvcc(), "nvcc")
    program, older = tmp_path / twin.stem, (75, 87) if "__global__" in twin.read_text() else ()
    # In one command, so that the host's half is compiled once.
    others = [f"-gencode=arch=compute_{sm},code=sm_{sm}" for sm in older]
    subprocess.run([*twins.compile_command(nvcc, twin, 9.0, program), *others], check=True)
    assert program.read_bytes().startswith(b"\x7fELF")


def test_the_tegra_twin_suits_a_tk1(tmp_path):
    compiler = [require(shutil.which("g++"), "g++"), "-m32", "-std=c++98", "-fsyntax-only", "-xc++"]
    has_32_bit = subprocess.run([*compiler, "-"], input=b"#include <vector>\n#include <stdio.h>")
    require(has_32_bit.returncode == 0, "g++-multilib")
    (tmp_path / "cuda_runtime.h").write_text(CUDA_6_5)
    warnings = ["-pedantic", "-Wall", "-Wextra", "-Wconversion", "-Werror"]
    source = ROOT / "examples/cuda/tegra_caching.cu"
    done = subprocess.run(
        [*compiler, *warnings, "-I", tmp_path, source], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
