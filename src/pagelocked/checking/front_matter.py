"""Reading a page's front matter."""

import re
from pathlib import Path
from typing import TypeVar

import msgspec
import yaml

from pagelocked.errors import PagelockedError

Shape = TypeVar("Shape")


def read_page(path: Path, shape: type[Shape]) -> tuple[Shape, str, str]:
    """Its front matter, its title and its Markdown."""
    page = f"{path.parent.name}/{path.name}"
    parts = re.fullmatch(r"---\n(.*?)\n---\n(.*)", path.read_text("utf-8-sig"), re.DOTALL)
    title = parts and re.search(r"^# (.+)", parts[2], re.MULTILINE)
    if not parts or not title:
        raise PagelockedError(f"{page} needs front matter, then a `# ` title.")
    try:
        return msgspec.convert(yaml.safe_load(parts[1]), shape), title[1], parts[2]
    except (yaml.YAMLError, msgspec.ValidationError) as error:
        raise PagelockedError(f"{page}, front matter: {' '.join(str(error).split())}") from error
