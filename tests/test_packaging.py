"""The installed product, away from the checkout."""

import subprocess
import sys
import venv
from importlib.metadata import metadata

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from support import ROOT, python


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    venv.create(folder, with_pip=True)
    return folder / "bin"


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_a_plain_install_builds_the_site_from_any_folder(way, programs, tmp_path):
    if way == "wheel":
        run(programs / "pip", "wheel", "--no-deps", ROOT, cwd=tmp_path)
        (source,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        source = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    run(programs / "pip", "uninstall", "--yes", "pagelocked", cwd=tmp_path)
    run(programs / "pip", "install", source, cwd=tmp_path)
    (installed,) = programs.parent.glob("lib/*/site-packages/pagelocked")
    before = sorted(installed.rglob("*"))
    run(programs / "pagelocked", "build", cwd=tmp_path)
    assert "H200" in (tmp_path / "site/questions/uva.html").read_text()
    assert sorted(installed.rglob("*")) == before
    assert "verified on H100" in (tmp_path / "site/snippets/transfer.html").read_text()
    find = "import importlib.util as u; assert u.find_spec('pagelocked.snippets.transfer')"
    run(programs / "python", "-c", find, cwd=tmp_path)
    assert not (installed.parent / "numba").exists()


def test_the_runner_imports_neither_mkdocs_nor_cuda():
    code = "import sys, pagelocked.cli, pagelocked.measuring.runner, pagelocked.checking.report\n"
    code += "print(sys.modules.keys() & {'mkdocs', 'matplotlib', 'numba', 'cuda'})"
    assert python("-c", code).stdout == "set()\n"


def test_the_pins_for_this_python_install_on_its_first_release_too():
    """Distributions keep early ones: Debian 12 has 3.11.2."""
    first = "{}.{}.0".format(*sys.version_info)
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    for pin in (Requirement(line) for line in lines if "==" in line):
        if not pin.marker or all(map(pin.marker.evaluate, [{}, {"python_full_version": first}])):
            assert first in SpecifierSet(metadata(pin.name).get("Requires-Python", "")), pin
