"""The installed product, away from the checkout."""

import subprocess
import sys
from importlib.metadata import metadata

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from support import ROOT, SNIPPETS, python

pytestmark = pytest.mark.xdist_group("packaging")  # groups start first, and this one is long


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr


def uv(*arguments, cwd):
    """It installs in a tenth of pip's time."""
    run(sys.executable, "-m", "uv", *arguments, "--python", sys.executable, cwd=cwd)


def files_in(folder):
    return sorted(path.relative_to(folder) for path in folder.rglob("*"))


def test_a_plain_install_builds_the_site_from_any_folder(tmp_path, site):
    uv("build", "--wheel", ROOT, "--out-dir", ".", cwd=tmp_path)
    uv("venv", "env", cwd=tmp_path)
    programs, (wheel,) = tmp_path / "env/bin", tmp_path.glob("*.whl")
    run(
        sys.executable, "-m", "uv", "pip", "install", wheel, "-p", programs / "python", cwd=tmp_path
    )
    (installed,) = tmp_path.glob("env/lib/*/site-packages/pagelocked")
    before = files_in(installed)
    run(programs / "pagelocked", "build", cwd=tmp_path)
    assert "H200" in (tmp_path / "site/questions/uva.html").read_text()
    assert [path for path in files_in(installed) if "__pycache__" not in path.parts] == before
    assert not list(installed.glob("book/**/__pycache__"))
    assert '"chip holds">verified on' in (tmp_path / "site/snippets/transfer.html").read_text()
    ours, theirs = ((each / "llms-full.txt").read_text() for each in (site, tmp_path / "site"))
    assert theirs.count("This code ran on") == ours.count("This code ran on")
    for file in [*SNIPPETS, *ROOT.glob("snippets/*.c")]:
        for folder in (installed / "book/snippets", tmp_path / "site/snippets"):
            assert (folder / file.name).read_bytes() == file.read_bytes()
    find = "import importlib.util as u; assert u.find_spec('pagelocked.snippets.transfer')"
    run(programs / "python", "-c", find, cwd=tmp_path)
    assert not (installed.parent / "numba").exists()


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_an_install_from_git_has_every_file_of_the_package_and_of_the_book(tmp_path):
    uv("pip", "install", "--no-deps", "--target", ".", f"git+{ROOT.as_uri()}", cwd=tmp_path)
    parts = ["src/pagelocked", "docs", "examples", "snippets", "results", "mkdocs.yml"]
    listing = ["git", "ls-tree", "-r", "--name-only", "HEAD", *parts]
    committed = subprocess.check_output(listing, cwd=ROOT, text=True).splitlines()
    places = [name[4:] if name[:4] == "src/" else f"pagelocked/book/{name}" for name in committed]
    assert len(places) > 200
    assert [name for name in places if not (tmp_path / name).is_file()] == []
    assert (tmp_path / "bin/pagelocked").is_file()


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
