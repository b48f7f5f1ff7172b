"""What every script must be, so that a reader can copy it alone."""

import ast
import ctypes
import functools
import mmap
import os
import re
import runpy
import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import msgspec
import pytest
from made_up_cgroups import CGROUPS, write_files
from support import ROOT, SCRIPTS, TWINS, function, python, third_party_imports

from pagelocked.sources.scripts import Example, experiment_lines

each_script = pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)


@functools.cache
def parsed(script):
    return ast.parse(script.read_text())


def test_all_scripts_end_with_the_same_footer():
    footers = {
        script.read_text().partition('\nif __name__ == "__main__":\n')[2] for script in SCRIPTS
    }
    assert len(footers) == 1
    assert "measure()" in footers.pop()


@pytest.mark.parametrize(
    "helper", ["size_that_fits", "mapping_name", "on_cores", "random_data", "ram_held"]
)
def test_a_helper_that_scripts_repeat_is_the_same_in_each(helper):
    functions = [node for script in SCRIPTS for node in parsed(script).body]
    assert (
        len({ast.unparse(node) for node in functions if getattr(node, "name", "") == helper}) == 1
    )


def test_the_helper_for_peers_differs_only_where_jax_needs_more():
    peers = {script: Example(script).declared.peers for script in SCRIPTS}
    kinds = {
        ("jax" in names, function(s.read_text(), "optional")) for s, names in peers.items() if names
    }
    assert len(kinds) == 2


@each_script
def test_a_script_imports_only_what_its_reader_has(script):
    beside = {snippet.stem for snippet in Example(script).snippets}
    assert third_party_imports(script) <= {"numpy", "numba", "cuda", *beside}
    assert all(f"{name}.py" in ast.get_docstring(parsed(script)) for name in beside)


@each_script
def test_a_script_declares_its_peers_and_a_numpy_that_works(script):
    calls = re.findall(r"(?:optional|installed)(?:\(|, \[)(.*?)[])]", ast.unparse(parsed(script)))
    used = {name for arguments in calls for name in re.findall(r"'(\w+)'", arguments)}
    assert {*Example(script).declared.peers} == used
    block = re.match(r"(?s)# /// script\n(.*?)# ///\n", script.read_text())[1]
    metadata = msgspec.toml.decode(re.sub(r"(?m)^# ?", "", block))
    project = msgspec.toml.decode((ROOT / "pyproject.toml").read_text())["project"]
    assert metadata["dependencies"][:2] == project["optional-dependencies"]["cu13"]
    assert metadata["requires-python"] == project["requires-python"]


REGISTERS = r"HostRegister|hostRegister|cuda\.(pinned|mapped)\b|from pin import"
# These record a refusal, or go on without what needs it.
BEAR_A_REFUSAL = {
    "camera_frames",
    "cuda_graphs",
    "host_memory_pools",
    "how_much_can_i_pin",
    "unified_memory_machines",
    "wsl_and_windows",
}


@each_script
def test_a_script_declares_that_it_registers_unless_it_bears_a_refusal(script):
    registers = bool(re.search(REGISTERS, ast.unparse(parsed(script))))
    assert Example(script).declared.registers == (registers and script.stem not in BEAR_A_REFUSAL)


@each_script
def test_a_script_leads_with_its_experiment(script):
    lines, tree = experiment_lines(script), parsed(script)
    defined = [node for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    assert defined[0].lineno in lines
    assert next(node for node in defined if node.name == "measure").lineno > lines[-1]


def test_experiments_are_short():
    long = [file.name for file in [*SCRIPTS, *TWINS] if len(experiment_lines(file)) > 52]
    assert long == ["libraries.py"]  # it has the same calls in four libraries


# Forks for each script and leaves at once, since loading and unloading numba would take the time.
RUN_EACH = """
import os, runpy, sys, numba.cuda
for script in sys.argv[1:]:
    if not os.fork():
        sys.path[0] = os.path.dirname(script)
        try:
            runpy.run_path(script, run_name="__main__")
        except SystemExit as refusal:
            print(os.path.basename(script), refusal.code, flush=True)
        os._exit(0)
    os.wait()
"""


def test_each_script_alone_refuses_the_simulator_in_one_line(tmp_path):
    copies = [tmp_path / script.stem / script.name for script in SCRIPTS]
    for script, copy in zip(SCRIPTS, copies, strict=True):
        copy.parent.mkdir()
        for file in [script, *Example(script).files_beside]:
            shutil.copy(file, copy.parent)
    env = {"NUMBA_ENABLE_CUDASIM": "1", "OPENBLAS_NUM_THREADS": "1"}
    done = python("-c", RUN_EACH, *copies, cwd=tmp_path, env=env)
    refusal = "The simulator is on: unset NUMBA_ENABLE_CUDASIM."
    assert done.stdout == "".join(f"{script.name} {refusal}\n" for script in SCRIPTS)


def test_a_script_in_a_checkout_finds_its_snippet():
    done = python("examples/is_it_pinned.py", env={"NUMBA_ENABLE_CUDASIM": "1"})
    assert done.stdout.startswith("The simulator is on")


@pytest.mark.parametrize(
    ("gpu", "available_kib", "cgroups", "expected"),
    [
        (2**37, 2**27, None, 2**30),
        (3 * 2**29, 2**27, None, 2**26),
        (2**37, 2**22, None, 2**28),
        *((2**37, 2**27, kind, 2**26) for kind in CGROUPS),
    ],
)
def test_sizes_shrink_to_fit(tmp_path, gpu, available_kib, cgroups, expected):
    meminfo = {"proc/meminfo": f"MemTotal: 1 kB\nMemAvailable:  {available_kib} kB\n"}
    write_files(tmp_path, meminfo | CGROUPS.get(cgroups, {}))
    cuda = Mock()
    cuda.current_context().get_memory_info().free = gpu

    def rooted(first, *rest):
        return Path(f"{tmp_path}{first}" if first[:1] == "/" else first, *rest)

    size_that_fits = runpy.run_path(str(ROOT / "examples/pinned_vs_pageable.py"))["size_that_fits"]
    size_that_fits.__globals__.update(cuda=cuda, re=re, Path=rooted)
    assert size_that_fits(2**30) == expected


LINUX_ONLY = r"sched_[gs]etaffinity|resource|'fork'|'/proc/|/dev/shm|MADV_|PROT_|CDLL\(None"
# These ask before they use it.
PORTABLE = {"pin_existing_array", "wsl_and_windows"}


@each_script
def test_away_from_linux_a_script_loads_and_says_if_it_is_not_applicable(script, monkeypatch):
    import numba.cuda

    monkeypatch.setattr(sys, "path", [*sys.path])
    runpy.run_path(str(script))  # the standard library must load as it is here
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setitem(sys.modules, "resource", None)
    monkeypatch.setattr(ctypes, "CDLL", None)
    monkeypatch.setattr(numba.cuda, "current_context", None)
    for module, names in [(os, "sched_.*|fork|geteuid"), (mmap, "MADV_.*|PROT_.*|MAP_.*")]:
        for name in filter(re.compile(names).fullmatch, dir(module)):
            monkeypatch.delattr(module, name)
    measure = runpy.run_path(str(script))["measure"]
    body = parsed(script).body
    code = "".join(ast.unparse(n) for n in body if getattr(n, "name", "") != "size_that_fits")
    if re.search(LINUX_ONLY, code) and script.stem not in PORTABLE:
        assert list(measure()) == ["not_applicable"]
