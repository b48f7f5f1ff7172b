"""The doctor's rules. Each looks at a record's profile, and may have one thing to say."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from pagelocked import units
from pagelocked.errors import MissingNumberError
from pagelocked.records.description import FIRST_UNSUPPORTED_NUMPY
from pagelocked.records.figures import Figures
from pagelocked.records.schema import Link, Record

PINNED = ("pinned upload", "pinned download")
LEAST_SHARE = 0.6  # of the link's limit; packet headers alone take a tenth or more
MOST_LOPSIDED = 1.3
BUSY_PERCENT = 20  # a desktop on the same GPU takes a few
TELLING_BYTES = 16 * units.MiB  # a smaller copy mostly times the call
_SLOW = "questions/pinned-vs-pageable.md#if-pinned-copies-are-slow-too"
_OTHER = "questions/pinned-vs-pageable.md#where-the-answer-differs"

Check = Callable[[Figures, dict[str, str]], str | None]


class Rule(NamedTuple):
    name: str
    check: Check
    page: str  # within docs/, with any anchor
    when: str  # for the docs
    severity: str


RULES: list[Rule] = []  # in the order of their findings


def rule(page: str, when: str, severity: str = "warning") -> Callable[[Check], None]:
    return lambda f: RULES.append(Rule(f.__name__.replace("_", "-"), f, page, when, severity))


@dataclass(frozen=True)
class Diagnosis:
    rule: str
    severity: str
    message: str
    page: str


@dataclass(frozen=True)
class Checkup:
    findings: list[Diagnosis]
    unchecked: list[str]  # rules that lacked a reading

    @property
    def summary(self) -> str:
        unread = f"Not checked, for want of a reading: {', '.join(self.unchecked)}."
        if any(finding.severity == "warning" for finding in self.findings):
            return unread if self.unchecked else ""
        return f"No fault found. {unread}" if self.unchecked else "Nothing to fix."


def link_in_use(profile: Figures) -> Link | None:
    """None where there is none, none was reported, or copies take another."""
    return None if profile.machine.integrated or _beats_its_link(profile) else profile.machine.link


def _beats_its_link(profile: Figures) -> bool:
    """As on Grace Hopper, whose copies do not go by PCIe."""
    link = profile.machine.link
    with suppress(MissingNumberError):
        return bool(link and link.ceiling and max(map(profile.rate, PINNED)) > 1.05 * link.ceiling)
    return False


def _link_to_judge(profile: Figures) -> Link | None:
    link = profile.machine.link
    if not profile.machine.integrated and not (link and link.ceiling):
        raise MissingNumberError("the link is not known")
    return link_in_use(profile)


def _large_rate(profile: Figures, series: str) -> float:
    if profile.xs(series)[-1] < TELLING_BYTES:
        raise MissingNumberError("no copy was large enough to judge")
    return profile.rate(series)


def _whole_number(process: Figures, fact: str) -> int:
    if type(value := process.fact(fact)) is not int:
        raise MissingNumberError(f"{fact} is not a whole number")
    return value


@rule("doctor.md#unsupported-numpy", "NumPy is {}.{} or later".format(*FIRST_UNSUPPORTED_NUMPY))
def unsupported_numpy(_: Figures, versions: dict[str, str]) -> str | None:
    release = re.match(r"(\d{1,4})\.(\d{1,4})", versions.get("numpy", ""))
    if not release:
        raise MissingNumberError("NumPy's version is not known")
    if tuple(map(int, release.groups())) < FIRST_UNSUPPORTED_NUMPY:
        return None
    return (
        f"Under NumPy {release[0]}, copies work, but numba-cuda cannot compile any kernel: "
        "run `pip install 'numpy<2.5'` in that environment."
    )


@rule(_SLOW, f"Before each process started, the GPU was busy at least {BUSY_PERCENT}% of the time")
def busy_gpu(profile: Figures, _: object) -> str | None:
    """The least of the readings, since a later process may see the work of the one before it."""
    processes = profile.each_process() or [profile]
    least = min(_whole_number(each, "percent busy beforehand") for each in processes)
    if least < BUSY_PERCENT:
        return None
    return (
        f"Other processes kept the GPU busy {units.count(least)}% of the time, so these figures "
        "may be low. Find them with nvidia-smi, and measure again when they have stopped."
    )


@rule(_SLOW, "Under load, the link uses fewer lanes than it could")
def narrow_link(profile: Figures, _: object) -> str | None:
    link = _link_to_judge(profile)
    if not link or link.width >= link.max_width:
        return None
    return (
        f"Under load the link uses {link.width} of {link.max_width} lanes. Look for a narrow "
        "slot or riser, or for lanes shared with another card or a drive."
    )


@rule(_SLOW, "Under load, the link runs below the generation that GPU and slot allow")
def old_generation(profile: Figures, _: object) -> str | None:
    link = _link_to_judge(profile)
    if not link or link.generation >= link.max_generation:
        return None
    return (
        f"Under load the link runs at PCIe {link.generation}, and could run at PCIe "
        f"{link.max_generation}. Look at the slot's firmware setting, power saving and any riser."
    )


@rule(_SLOW, f"A pinned copy, either way, gets under {LEAST_SHARE:.0%} of the link's limit")
def slow_copies(profile: Figures, _: object) -> str | None:
    link = _link_to_judge(profile)
    if not link or not link.ceiling:
        return None
    slowest = min(PINNED, key=partial(_large_rate, profile))
    share = profile.rate(slowest) / link.ceiling
    if share >= LEAST_SHARE:
        return None
    return (
        f"A {slowest} reaches {units.gbps(profile.rate(slowest))}, only {units.percent(share)} of "
        "the link's limit. Something else is the bottleneck: a slower link on the way to the CPU, "
        "other traffic, or slow or distant RAM."
    )


@rule(_SLOW, f"One direction is over {MOST_LOPSIDED - 1:.0%} faster than the other")
def lopsided(profile: Figures, _: object) -> str | None:
    if profile.machine.integrated or _beats_its_link(profile):
        return None
    slow, fast = sorted(PINNED, key=partial(_large_rate, profile))
    if profile.rate(fast) <= MOST_LOPSIDED * profile.rate(slow):
        return None
    return (
        f"A {slow} gets {units.gbps(profile.rate(slow))}, and a {fast} "
        f"{units.gbps(profile.rate(fast))}. A link is as fast one way as the other, so suspect "
        "other traffic, or memory on a far NUMA node."
    )


@rule("questions/numa.md", "Pinned memory landed on another NUMA node than the GPU's")
def far_node(profile: Figures, _: object) -> str | None:
    """One process that lands far away is enough: yours may too."""
    for process in profile.each_process() or [profile]:
        home, used = (_whole_number(process, f"{each}'s node") for each in ("GPU", "pinned memory"))
        if home != used:
            return (
                f"Pinned memory landed on NUMA node {used}, and the GPU is on node {home}. Start "
                f"your program with numactl --cpunodebind={home} --membind={home}."
            )
    return None


@rule("questions/slow-pinning.md", "Transparent huge pages are set to never")
def huge_pages_off(profile: Figures, _: object) -> str | None:
    if profile.machine.huge_pages is None:
        raise MissingNumberError("the huge-page mode is not known")
    if profile.machine.huge_pages != "never":
        return None
    return (
        "Transparent huge pages are off, so large arrays are slower to fill and to pin. Write "
        "madvise to /sys/kernel/mm/transparent_hugepage/enabled, unless other software forbids it."
    )


@rule("questions/fast-upload.md", "All usable cores together could not fill the link")
def few_cores(profile: Figures, _: object) -> str | None:
    cores, one_core = profile.machine.cores, _large_rate(profile, "memcpy")
    needed = math.ceil(_large_rate(profile, "pinned upload") / one_core)
    if profile.machine.integrated or cores >= needed:
        return None
    return (
        f"Staging an ordinary array at the link's speed takes at least {needed} cores, at "
        f"{units.gbps(one_core)} each, and this process may use {cores}. Pin large arrays in "
        "place instead, or raise the CPU limit."
    )


@rule("questions/wsl-and-windows.md", "It runs under WSL", "note")
def wsl(profile: Figures, _: object) -> str | None:
    if profile.fact("WSL") is not True:
        return None
    return "This is WSL, which limits pinned memory, and reports that as a GPU out of memory."


@rule("doctor.md#registering-refused", "The driver forbids pinning memory in place", "note")
def registering_refused(profile: Figures, _: object) -> str | None:
    """A profile from before this fact was made only where registering worked."""
    if not profile.has("registering refused") or profile.fact("registering refused") is not True:
        return None
    return (
        "Registering is refused, as under confidential computing: allocate pinned memory instead."
    )


@rule("questions/tegra-caching.md", "The GPU shares the CPU's RAM, and has no link", "note")
def integrated(profile: Figures, _: object) -> str | None:
    if not profile.machine.integrated:
        return None
    return (
        "This GPU shares the CPU's RAM. There is no link, a copy only duplicates data, and what "
        "matters is which memory is cached."
    )


@rule(_OTHER, "Copies beat the PCIe link's limit, as they would on Grace Hopper", "note")
def other_link(profile: Figures, _: object) -> str | None:
    if profile.machine.integrated or not _beats_its_link(profile):
        return None
    return (
        "Copies beat the limit of the PCIe link that the driver reports, so they take another "
        "path, or that reading is wrong. The link was not judged."
    )


def diagnose(record: Record) -> Checkup:
    profile, versions = Figures.of(record), record.profile.versions if record.profile else {}
    findings, skipped = [], []
    for rule in RULES:
        try:
            if message := rule.check(profile, versions):
                findings.append(Diagnosis(rule.name, rule.severity, message, rule.page))
        except MissingNumberError:
            skipped.append(rule.name)
    return Checkup(findings, skipped)
