"""A page's claims, and what one machine's figures say of them."""

import fnmatch
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Annotated, Any

import msgspec
from jinja2 import StrictUndefined, TemplateError, Undefined, nodes
from jinja2.environment import TemplateExpression
from jinja2.sandbox import SandboxedEnvironment

from pagelocked import units
from pagelocked.choosing.predictions import CHOOSER_FUNCTIONS, Chooser
from pagelocked.errors import NotRunError, PagelockedError, suggest
from pagelocked.records.figures import Figures, Readings
from pagelocked.records.schema import Link, Machine
from pagelocked.sources.pages import Question

FUNCTIONS = ("rate", "seconds", "xs", "fact", "has", "fastest", "speedup", "least_speedup")
NAMES = (*FUNCTIONS, "machine", "twin", "chooser")
CONSTANTS = {"KiB": units.KiB, "MiB": units.MiB, "GiB": units.GiB}
_JINJA = SandboxedEnvironment(undefined=StrictUndefined)
_ATTRIBUTES = {
    "machine": Machine.__struct_fields__,
    "link": (*Link.__struct_fields__, "ceiling"),
    "twin": FUNCTIONS,
    "chooser": CHOOSER_FUNCTIONS,
}
EVALUATION_ERRORS = (PagelockedError, TemplateError, ArithmeticError, TypeError, ValueError)


class Claim(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    says: str
    check: str
    when: str = "true"
    # The source of a claim about hardware that no shipped record covers.
    documented: Annotated[str, msgspec.Meta(pattern=r"^https?://\S+$")] | None = None


class Outcome(Enum):
    HOLDS = "holds"
    DIFFERS = "differs"
    INCONCLUSIVE = "inconclusive"
    NOT_APPLICABLE = "not applicable"
    BROKEN = "cannot be checked"


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    detail: str = ""


def read_claims(question: Question) -> list[Claim]:
    shape: Any = Annotated[list[Claim], msgspec.Meta(min_length=1)]
    try:
        return list(msgspec.convert(question.front.claims, shape))
    except msgspec.ValidationError as error:
        raise PagelockedError(f"{question.page}, `claims` in the front matter: {error}") from error


def names_in(figures: Figures) -> dict[str, Any]:
    """Everything that an expression can name."""
    own = {name: getattr(figures, name) for name in NAMES if name != "chooser"}
    return own | CONSTANTS | {"chooser": Chooser(figures)}


def judge(claim: Claim, figures: Figures) -> Verdict:
    """Each process votes. Timings may split the vote; a fact that fails once has failed."""
    try:
        if not _evaluate(claim.when, figures):
            return Verdict(Outcome.NOT_APPLICABLE)
        processes = figures.each_process()
        against = [process for process in processes if not _evaluate(claim.check, process)]
        if not against:
            return Verdict(Outcome.HOLDS)
        seen = against[0].readings
        if not seen.timings:
            return Verdict(Outcome.DIFFERS, _describe(seen))
        if len(against) < len(processes):
            vote = f"false in {len(against)} of {len(processes)} processes, once on these figures:"
            return Verdict(Outcome.INCONCLUSIVE, f"{vote} {_describe(seen)}")
        # The medians can pass when each process fails for a reason of its own.
        overall = figures.unread()
        shown = seen if _evaluate(claim.check, overall) else overall.readings
        return Verdict(Outcome.DIFFERS, _describe(shown))
    except NotRunError:
        return Verdict(Outcome.NOT_APPLICABLE)
    except EVALUATION_ERRORS as error:
        cause = error.args[0].rstrip(".") if isinstance(error, PagelockedError) else str(error)
        return Verdict(Outcome.BROKEN, cause)  # a hint at a misspelling is for `misspellings`


def misspellings(claim: Claim, recorded: set[str] | None) -> Iterator[str]:
    """Faults that evaluation would miss in a branch that it never takes.

    `recorded` is the facts and series that exist, or None where that is not known.
    """
    known = {*NAMES, *CONSTANTS}
    for expression in (claim.when, claim.check):
        try:
            _compile(expression)
            tree = _JINJA.parse(f"{{{{ {expression} }}}}")
        except TemplateError as error:
            yield f"{expression!r} is not a valid expression: {error}"
            continue
        for name in tree.find_all(nodes.Name):
            if name.name not in known:
                yield f"the name {name.name!r} is unknown. {suggest(name.name, known)}"
        for access in tree.find_all(nodes.Getattr):
            fields = _ATTRIBUTES.get(_last_word(access.node))
            if fields and access.attr not in fields:
                yield f"the name {access.attr!r} is unknown. {suggest(access.attr, fields)}"
        for call in tree.find_all(nodes.Call):
            first = call.args[0] if call.args else None
            function = _last_word(call.node)
            if function not in FUNCTIONS or function == "has" or not isinstance(first, nodes.Const):
                continue
            patterned = function == "fastest" and fnmatch.filter(recorded or (), str(first.value))
            if recorded is not None and first.value not in recorded and not patterned:
                hint = suggest(str(first.value), recorded)
                yield f"{first.value!r} is missing from every shipped result. {hint}"


def _last_word(node: nodes.Node) -> str:
    """`rate` for both `rate` and `twin.rate`."""
    return getattr(node, "name", "") or getattr(node, "attr", "")


@functools.cache
def _compile(expression: str) -> TemplateExpression:
    return _JINJA.compile_expression(expression, undefined_to_none=False)


def _evaluate(expression: str, figures: Figures) -> bool:
    value = _compile(expression)(**names_in(figures))
    if isinstance(value, Undefined):
        bool(value)  # raises, and names what is undefined
    if not isinstance(value, bool):
        raise PagelockedError(f"{expression!r} gives {value!r}, and must give true or false")
    return value


def _describe(readings: Readings) -> str:
    return "; ".join(
        f"{name}: {value}" for name, value in (readings.timings | readings.facts).items()
    )
