"""Calls one script's `measure()` in this fresh process, and prints what it returns as JSON.

It first loads what the script will need, says so with a file, and waits for its input to close.
"""

import importlib
import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any


def plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's scalars and arrays
        return value.tolist()
    raise TypeError(f"measure() returned a {type(value).__name__}, which is not plain data")


def load_script(script: Path) -> ModuleType:
    """Leaves no bytecode beside it. Libraries may cache theirs: PyTorch takes long to compile."""
    sys.path.insert(0, str(script.parent))
    usual, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        return importlib.import_module(script.stem)
    finally:
        sys.dont_write_bytecode = usual


def load_libraries(peers: list[str], module: ModuleType) -> None:
    """None of this makes a context. What fails here is for the script to meet, and to judge."""
    for peer in peers:
        with suppress(Exception):
            importlib.import_module(peer)
    if cuda := sys.modules.get("numba.cuda"):
        with suppress(Exception):
            cuda.is_available()  # starts the driver
            if any(
                isinstance(each, cuda.dispatcher.CUDADispatcher) for each in vars(module).values()
            ):
                cuda.compile_ptx(lambda: None, (), cc=(7, 5))  # loads the compiler


def main(script: Path, ready: Path, peers: list[str]) -> None:
    with os.fdopen(os.dup(1), "w") as channel:
        os.dup2(2, 1)  # whatever the script prints must not mix with its result
        try:
            module = load_script(script)
            load_libraries(peers, module)
            ready.touch()
            sys.stdin.read()
            json.dump(module.measure(), channel, default=plain)
        except Exception as error:
            sys.exit(" ".join(f"{type(error).__name__}: {error}".split()))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
    os._exit(0)  # unloading PyTorch alone takes a second
