import shutil
import sys

import pytest
from stand_in import HERE, SNIPPETS, Gpus, compile_library, copy_snippet, import_copy
from support import require


@pytest.fixture(scope="session")
def stand_in_library(tmp_path_factory):
    require(shutil.which("gcc"), "gcc")
    library = tmp_path_factory.mktemp("stand-in") / "stand_in_driver.so"
    return compile_library(HERE / "stand_in_driver.c", library, "-Wl,-Bsymbolic")


@pytest.fixture(scope="session")
def built_snippet(tmp_path_factory, stand_in_library):
    folder = copy_snippet(tmp_path_factory.mktemp("snippet"), stand_in_library)
    compile_library(folder / "transfer.c", folder / "libtransfer.so")
    return folder


@pytest.fixture
def gpus(stand_in_library, monkeypatch, tmp_path):
    made_up = Gpus(stand_in_library)
    monkeypatch.setitem(sys.modules, "numba", made_up.as_numba())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    yield made_up
    made_up.start_afresh()
    assert not made_up.alive()


@pytest.fixture(scope="session")
def imported_snippet(built_snippet, stand_in_library):
    return import_copy(built_snippet, Gpus(stand_in_library))


@pytest.fixture
def engine(imported_snippet, gpus):
    """transfer.py, with its engine."""
    assert imported_snippet._engine()
    yield imported_snippet
    imported_snippet.release()


@pytest.fixture(params=["engine", "plain"])
def transfer(request, gpus, tmp_path):
    """transfer.py, with its engine and without."""
    if request.param == "engine":
        return request.getfixturevalue("engine")
    shutil.copy(SNIPPETS / "transfer.py", tmp_path)
    module = import_copy(tmp_path, gpus)
    with pytest.warns(RuntimeWarning, match="plain, slower copies"):
        assert not module._engine()
    return module
