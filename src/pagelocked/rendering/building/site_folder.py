"""The folder that holds a site, in which only what a build wrote is ever replaced or removed."""

import hashlib
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pagelocked.errors import PagelockedError

# Marks a folder as ours. Each line is a file's SHA-256 and its name, as `sha256sum` prints them.
MANIFEST = ".pagelocked-site"


@contextmanager
def scratch_within(out: Path) -> Iterator[Path]:
    """There, so that publishing only renames."""
    missing = [folder for folder in [out, *out.parents] if not os.path.lexists(folder)]
    if not missing and not (out / MANIFEST).is_file():  # noqa: SIM102
        if not out.is_dir() or any(not path.name.startswith(MANIFEST) for path in out.iterdir()):
            raise PagelockedError(
                f"{out} is neither empty nor a site that pagelocked made: "
                "give --out a new or empty folder."
            )
    out.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=f"{MANIFEST}-", dir=out) as scratch:
            yield Path(scratch)
    finally:
        for folder in missing:
            with suppress(OSError):
                folder.rmdir()  # succeeds only when the build left it empty


def write_manifest(site: Path) -> None:
    names = (path.relative_to(site).as_posix() for path in site.rglob("*") if path.is_file())
    _write(site, ((_digest(site / name), name) for name in names if not name.startswith(".")))


def publish(draft: Path, out: Path) -> None:
    old, new = _read(out), _read(draft)
    names = {name for _, name in new}

    def is_ours(name: str) -> bool:
        path = out / name
        if not path.is_file() or Path(os.path.realpath(path)) != out.resolve() / name:
            return False
        return ("", name) in old or (_digest(path), name) in old | new

    folders = {folder for name in names for folder in Path(name).parents[:-1]}
    in_the_way = [out / name for name in names if os.path.lexists(out / name) and not is_ours(name)]
    in_the_way += [p for p in map(out.joinpath, folders) if p.is_symlink() or p.is_file()]
    if in_the_way:
        raise PagelockedError(
            f"{min(in_the_way)} is not as pagelocked left it, and the build would replace it: "
            "move it away, or give --out another folder."
        )
    _write(out, old | new)  # an interruption leaves files of both builds
    for name in filter(is_ours, {name for _, name in old} - names):
        (out / name).unlink()
    for name in names:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).replace(out / name)
    (draft / MANIFEST).replace(out / MANIFEST)


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _read(site: Path) -> set[tuple[str, str]]:
    """A manifest from an earlier release has names alone."""
    lines = (site / MANIFEST).read_text("utf-8") if (site / MANIFEST).exists() else ""
    return set(re.findall(r"(?m)^([0-9a-f]{64})? *(.+)", lines))


def _write(site: Path, entries: Iterable[tuple[str, str]]) -> None:
    lines = sorted(f"{digest}  {name}\n" for digest, name in entries)
    (site / MANIFEST).write_text("".join(lines), encoding="utf-8")
