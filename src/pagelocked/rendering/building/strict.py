"""One strict MkDocs build. Run as a program, it prints each fault on a line."""

import io
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path


def faults_of_build(root: Path, out: Path, records: Sequence[Path] = ()) -> list[str]:
    os.environ["NO_MKDOCS_2_WARNING"] = "1"
    from mkdocs.commands.build import build
    from mkdocs.config import load_config
    from mkdocs.exceptions import MkDocsException

    logger, warnings = logging.getLogger("mkdocs"), logging.StreamHandler(io.StringIO())
    warnings.setLevel(logging.WARNING)
    logger.addHandler(warnings)
    try:
        config = load_config(str(root / "mkdocs.yml"), strict=True, site_dir=str(out))
        config.extra["records"] = [str(path) for path in records]
        config.plugins.on_startup(command="build", dirty=False)
        build(config)
    except MkDocsException as error:
        return warnings.stream.getvalue().splitlines() or [error.message]
    finally:
        logger.removeHandler(warnings)
    return []


if __name__ == "__main__":
    root, out, *records = map(Path, sys.argv[1:])
    if faults := faults_of_build(root, out, records):
        print(*faults, sep="\n")
        sys.exit(1)
