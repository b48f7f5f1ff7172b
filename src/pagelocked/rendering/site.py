"""`pagelocked build`: build beside the last site, and replace it only on success."""

import contextlib
import logging
import os
import tempfile
from pathlib import Path

from pagelocked import storage, terminal
from pagelocked.errors import PagelockedError
from pagelocked.project import Project

# Marks a folder as ours, and lists the only files in it that a later build may remove.
MANIFEST = ".pagelocked-site"


def build(project: Project, records: list[Path], out: Path) -> None:
    _refuse_foreign(project, out)
    for record in records:
        storage.load(record)  # so that a bad one gets one line, at once
    existed = out.exists()
    out.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=f"{MANIFEST}-", dir=out) as draft:
            with terminal.stdout.status("Building the site"):
                _run_mkdocs(project, records, Path(draft).resolve())
            _publish(Path(draft), out)
    finally:
        if not existed:
            with contextlib.suppress(OSError):
                out.rmdir()  # succeeds only when the build left it empty


def write_manifest(folder: Path) -> None:
    names = sorted(name for name in _files(folder) if not name.startswith("."))
    (folder / MANIFEST).write_text("\n".join(names), encoding="utf-8")


def _files(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def _refuse_foreign(project: Project, out: Path) -> None:
    if out.resolve().is_relative_to(project.docs.resolve()):
        raise PagelockedError(f"{out} is among the site's own sources: give --out another folder.")
    if not out.exists() or (out / MANIFEST).is_file():
        return
    if not out.is_dir() or any(not path.name.startswith(MANIFEST) for path in out.iterdir()):
        raise PagelockedError(
            f"{out} already holds files that pagelocked did not make: "
            "give --out a new or empty folder."
        )


def _run_mkdocs(project: Project, records: list[Path], draft: Path) -> None:
    os.environ["NO_MKDOCS_2_WARNING"] = "1"
    from mkdocs.commands.build import build as build_with_mkdocs
    from mkdocs.config import load_config
    from mkdocs.exceptions import Abort, MkDocsException

    logger, printer = logging.getLogger("mkdocs"), _Printer(logging.WARNING)
    logger.addHandler(printer)
    try:
        config = load_config(str(project.root / "mkdocs.yml"), strict=True, site_dir=str(draft))
        config.extra["records"] = [str(path) for path in records]
        config.plugins.on_startup(command="build", dirty=False)
        build_with_mkdocs(config)
    except Abort as error:
        raise PagelockedError("The build failed, and no site was written or changed.") from error
    except MkDocsException as error:
        raise PagelockedError(error.message) from error
    finally:
        logger.removeHandler(printer)


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        terminal.complain(record.getMessage())


def _publish(draft: Path, out: Path) -> None:
    manifest, new = out / MANIFEST, _files(draft) - {MANIFEST}
    old = set(manifest.read_text("utf-8").splitlines()) if manifest.exists() else set()
    manifest.touch()  # an interrupted first build must not leave a folder that looks foreign
    for name in new:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).replace(out / name)
    for name in (old - new) & _files(out):
        (out / name).unlink()
    (draft / MANIFEST).replace(manifest)
