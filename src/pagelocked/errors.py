"""Errors that reach the user as one line, without a traceback."""

import difflib
from collections.abc import Iterable


class PagelockedError(Exception):
    """Its arguments are sentences: the cause first, then any advice."""

    exit_code = 1

    def __str__(self) -> str:
        return " ".join(self.args)


class CudaUnusableError(PagelockedError):
    exit_code = 3


class MissingNumberError(PagelockedError):
    pass


class NotRunError(MissingNumberError):
    """What a claim needs beside its script did not run, so the claim is not applicable."""


def suggest(name: str, known: Iterable[str]) -> str:
    """The known names nearest to a wrong one, or else all of them."""
    names = sorted(known)
    near = difflib.get_close_matches(name, names) or [each for each in names if name in each]
    if near:
        return f"Did you mean {' or '.join(map(repr, near[:3]))}?"
    return f"Known: {', '.join(map(repr, names)) or 'none'}."
