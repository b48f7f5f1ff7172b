"""How transfer.py finds or builds its engine, and what it does without one."""

import codecs
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import pytest
from stand_in import SNIPPETS, Bindings, MiB, copy_snippet, import_copy, noise, same

pytestmark = pytest.mark.xdist_group("stand-in")

DATA = noise(MiB)
# Its last argument is the output. It writes that in two steps, for a rival to find half done.
QUICK_COMPILER = """#!/bin/sh
for output; do :; done
echo >> '{log}'
head -c 5000 '{library}' > "$output"
sleep "${{PAUSE:-0}}"
cat '{library}' > "$output"
"""


class Reader:
    """One who has copied the snippet, and whose compiler only counts and hands over a library."""

    def __init__(self, root, gpus, library):
        self.gpus, self.library, self.log = gpus, library, root / "log"
        self.folder, self.cache = (
            copy_snippet(root / "a cópy", gpus.path),
            root / "cache/pagelocked",
        )
        self.source, self.prebuilt = self.folder / "transfer.c", self.folder / "libtransfer.so"
        self.compiler = root / "cc"
        self.compiler.write_text(QUICK_COMPILER.format(log=self.log, library=library))
        self.compiler.chmod(0o700)
        self.log.touch()

    def builds(self):
        return len(self.log.read_text())

    def cached(self):
        (library,) = self.cache.iterdir()
        return library

    def warnings_of_a_fresh_start(self):
        transfer, self.gpus["pageable_copies"] = import_copy(self.folder, self.gpus), 0
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert same(transfer.download(transfer.upload(DATA)), DATA)
        transfer.release()
        assert bool(self.gpus["pageable_copies"]) == bool(caught)
        return [str(each.message) for each in caught]

    def gets_the_engine(self):
        return not self.warnings_of_a_fresh_start()


@pytest.fixture
def reader(tmp_path, gpus, built_snippet, monkeypatch):
    made = Reader(tmp_path, gpus, built_snippet / "libtransfer.so")
    monkeypatch.setenv("CC", str(made.compiler))
    return made


def is_loaded(path):
    return str(path) in Path("/proc/self/maps").read_text()


def test_a_file_saved_on_windows_is_compiled_once_into_a_private_cache(reader, monkeypatch):
    reader.source.write_bytes(codecs.BOM_UTF8 + reader.source.read_bytes().replace(b"\n", b"\r\n"))
    usual = os.umask(0)
    try:
        with monkeypatch.context() as patch:
            patch.delenv("CC")
            assert reader.gets_the_engine()
    finally:
        os.umask(usual)
    assert is_loaded(reader.cached())
    assert not (reader.cache.stat().st_mode | reader.cached().stat().st_mode) & 0o077
    assert reader.gets_the_engine() and reader.builds() == 0


def test_a_changed_source_is_built_again(reader):
    assert reader.gets_the_engine()
    reader.source.write_text(f"{reader.source.read_text()}\n")
    assert reader.gets_the_engine() and reader.builds() == 2


def test_eight_processes_may_start_at_once(reader):
    code = "import sys, transfer; print(flush=True); sys.stdin.read(); assert transfer._engine()"
    command, pipes = (
        [sys.executable, "-c", code],
        dict.fromkeys(["stdin", "stdout"], subprocess.PIPE),
    )
    env = {**os.environ, "PAUSE": "0.1", "OPENBLAS_NUM_THREADS": "1"}
    ranks = [subprocess.Popen(command, cwd=reader.folder, env=env, **pipes) for _ in range(8)]
    for rank in ranks:
        rank.stdout.readline()
        rank.stdout.close()
    for rank in ranks:
        rank.stdin.close()
    assert [rank.wait(60) for rank in ranks] == [0] * 8
    builds = reader.builds()
    assert reader.gets_the_engine() and is_loaded(reader.cached()) and reader.builds() == builds


def test_a_home_that_cannot_be_written_leaves_nothing_behind(reader, monkeypatch, tmp_path):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(reader.log))  # a file, since permissions would not stop root
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    assert reader.gets_the_engine()
    assert is_loaded(scratch) and not any(scratch.iterdir())


@pytest.mark.parametrize(
    "damage",
    [lambda good: b"", lambda good: good[:5000], lambda good: good[:900] + bytes(99) + good[999:]],
    ids=["empty", "cut short", "changed"],
)
def test_a_damaged_library_is_replaced(reader, damage):
    assert reader.gets_the_engine()
    library, good = reader.cached(), reader.cached().read_bytes()
    library.unlink()  # this process has it mapped
    library.write_bytes(damage(good))
    library.chmod(0o700)
    assert reader.gets_the_engine()
    assert library.read_bytes() == good


@pytest.mark.parametrize("what", ["library is a folder", "library is a link", "cache is a file"])
def test_something_else_in_the_caches_place_is_worked_around(reader, what, tmp_path):
    assert reader.gets_the_engine()
    place = reader.cache if what.startswith("cache") else reader.cached()
    place.rename(tmp_path / "moved")
    make = {"folder": place.mkdir, "file": place.touch, "link": lambda: place.symlink_to("gone")}
    make[what.split()[-1]]()
    assert reader.gets_the_engine() and reader.builds() > 1


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777], ids=oct)
def test_a_cache_that_others_can_write_is_not_used(reader, mode):
    assert reader.gets_the_engine()
    reader.cache.chmod(mode)
    assert reader.gets_the_engine() and reader.builds() == 2


def test_a_cached_library_that_others_can_write_is_replaced(reader):
    assert reader.gets_the_engine()
    reader.cached().chmod(0o666)
    assert reader.gets_the_engine() and reader.builds() == 2


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_another_users_cache_is_not_used(reader):
    assert reader.gets_the_engine()
    os.chown(reader.cache, 12345, -1)
    assert reader.gets_the_engine() and reader.builds() == 2


@pytest.mark.parametrize("has_source", [True, False])
def test_a_prebuilt_library_needs_no_compiler(reader, has_source):
    shutil.copy(reader.library, reader.prebuilt)
    if not has_source:
        reader.source.unlink()
    assert reader.gets_the_engine() and reader.builds() == 0
    assert is_loaded(reader.prebuilt)


@pytest.mark.parametrize("flaw", ["older than the source", "in a shared folder", "no library"])
def test_a_doubtful_prebuilt_library_is_passed_over(reader, flaw):
    shutil.copy(reader.library, reader.prebuilt)
    if flaw == "older than the source":
        os.utime(reader.prebuilt, (0, 0))
    elif flaw == "in a shared folder":
        reader.folder.chmod(0o777)
    else:
        reader.prebuilt.write_text("text")
    assert reader.gets_the_engine() and reader.builds() == 1
    assert not is_loaded(reader.prebuilt)


@pytest.mark.parametrize(
    ("compiler", "cause"),
    [
        (None, "No such file"),
        ("echo 'no stdlib.h' >&2; exit 1", "no stdlib.h"),
        (r"printf 'en-t\352te manquant' >&2; exit 1", "manquant"),
    ],
    ids=["missing", "failing", "failing in Latin-1"],
)
def test_without_a_compiler_it_copies_plainly_and_warns_once(reader, compiler, cause):
    reader.compiler.write_text(f"#!/bin/sh\n{compiler}\n")
    if not compiler:
        reader.compiler.unlink()
    (warning,) = reader.warnings_of_a_fresh_start()
    assert cause in warning and "plain, slower copies" in warning


def test_without_the_c_file_it_copies_plainly_and_warns_once(reader):
    reader.source.unlink()
    (warning,) = reader.warnings_of_a_fresh_start()
    assert "transfer.c" in warning and "No such file" in warning


def test_pasted_into_a_notebook_it_warns_and_copies(gpus):
    cell = {"__name__": __name__}
    exec((SNIPPETS / "transfer.py").read_text(), cell)
    cell["driver"] = Bindings(gpus)
    with pytest.warns(RuntimeWarning, match="plain, slower copies"):
        assert same(cell["download"](gpus.holding(DATA)), DATA)
