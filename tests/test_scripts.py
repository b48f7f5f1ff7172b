"""What every script must be, so that a reader can copy it alone."""

import ast
import re
import runpy
from unittest.mock import Mock

import pytest
from support import ROOT, SCRIPTS, python, third_party_imports

from pagelocked.project import Example

each_script = pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)


def test_all_scripts_end_with_the_same_footer():
    footers = {
        script.read_text().partition('\nif __name__ == "__main__":\n')[2] for script in SCRIPTS
    }
    assert len(footers) == 1
    assert "measure()" in footers.pop()


@pytest.mark.parametrize(
    "helper", ["size_that_fits", "mapping_name", "optional", "on_cores", "random_data"]
)
def test_a_helper_that_scripts_repeat_is_the_same_in_each(helper):
    functions = [node for script in SCRIPTS for node in ast.parse(script.read_text()).body]
    assert (
        len({ast.unparse(node) for node in functions if getattr(node, "name", "") == helper}) == 1
    )


@each_script
def test_a_script_imports_only_what_its_reader_has(script):
    beside = {snippet.stem for snippet in Example(script).snippets}
    assert third_party_imports(script) <= {"numpy", "numba", "cuda", *beside}
    assert all(f"{name}.py" in ast.get_docstring(ast.parse(script.read_text())) for name in beside)


@each_script
def test_a_script_alone_refuses_the_simulator_in_one_line(script, tmp_path):
    for file in [script, *Example(script).snippets]:
        (tmp_path / file.name).write_text(file.read_text())
    done = python(script.name, cwd=tmp_path, env={"NUMBA_ENABLE_CUDASIM": "1"})
    assert done.returncode == 1
    assert done.stdout == "The simulator is on: unset NUMBA_ENABLE_CUDASIM.\n"


def test_a_script_in_a_checkout_finds_its_snippet():
    done = python("examples/is_it_pinned.py", env={"NUMBA_ENABLE_CUDASIM": "1"})
    assert done.stdout.startswith("The simulator is on")


@pytest.mark.parametrize(
    ("gpu", "available_kib", "container", "expected"),
    [
        (2**37, 2**27, "max", 2**30),
        (3 * 2**29, 2**27, "max", 2**26),
        (2**37, 2**22, "max", 2**28),
        (2**37, 2**27, str(2**31 - 1), 2**26),
    ],
)
def test_sizes_shrink_to_fit(tmp_path, gpu, available_kib, container, expected):
    (tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    (tmp_path / "proc").mkdir()
    (tmp_path / "sys/fs/cgroup/memory.max").write_text(container)
    (tmp_path / "proc/meminfo").write_text(f"MemTotal: 1 kB\nMemAvailable:  {available_kib} kB\n")
    cuda = Mock()
    cuda.current_context().get_memory_info().free = gpu
    size_that_fits = runpy.run_path(str(ROOT / "examples/pinned_vs_pageable.py"))["size_that_fits"]
    size_that_fits.__globals__.update(cuda=cuda, re=re, Path=lambda path: tmp_path / path[1:])
    assert size_that_fits(2**30) == expected
