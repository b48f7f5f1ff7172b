"""A record's copy rates, beside its link's limit and other machines' rates."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from pagelocked import units
from pagelocked.diagnosing.rules import link_in_use
from pagelocked.errors import MissingNumberError
from pagelocked.records.figures import Figures
from pagelocked.records.schema import Record

COPIES = ["pinned upload", "pinned download", "pageable upload", "pageable download", "memcpy"]
MOST_COLUMNS = 3


@dataclass(frozen=True)
class Rate:
    copy: str
    nbytes: float
    bytes_per_second: float
    share_of_link: float | None
    others: dict[str, float]

    def figure(self, usual_bytes: float) -> str:
        """A partial profile may have one copy at another size than the rest."""
        size = "" if self.nbytes == usual_bytes else f" at {units.size(self.nbytes)}"
        return units.gbps(self.bytes_per_second) + size


def ceiling(record: Record) -> float | None:
    link = link_in_use(Figures.of(record))
    return link.ceiling if link else None


def copy_rates(record: Record, others: Mapping[str, Record]) -> list[Rate]:
    """At its largest size. Another machine's is at that size too, or at the nearest above it."""
    profile, limit, found = Figures.of(record), ceiling(record), []
    for copy in COPIES:
        with suppress(MissingNumberError):
            size, rate = profile.xs(copy)[-1], profile.rate(copy)
            theirs = {label: _rate_near(other, copy, size) for label, other in others.items()}
            share = rate / limit if limit and copy != "memcpy" else None
            found.append(Rate(copy, size, rate, share, {k: v for k, v in theirs.items() if v}))
    return found


def _rate_near(record: Record, copy: str, size: float) -> float | None:
    profile = Figures.of(record)
    with suppress(MissingNumberError):
        return profile.rate(copy, next((x for x in profile.xs(copy) if x >= size), None))
    return None


def as_table(found: list[Rate], limit: float | None) -> tuple[list[str], list[list[str]]]:
    labels = list(dict.fromkeys(label for rate in found for label in rate.others))
    many = len(labels) > MOST_COLUMNS

    def others(rate: Rate) -> list[str]:
        if not many:
            return [units.gbps(rate.others[each]) if each in rate.others else "" for each in labels]
        ends = sorted(rate.others.values())
        return [f"{units.gbps(ends[0])} to {units.gbps(ends[-1])}" if ends else ""]

    headings = [f"Copying {units.size(found[0].nbytes)}", "This machine"]
    headings += [f"Of the link's {units.gbps(limit)}"] if limit else []
    rows = [
        [
            "memcpy on one core" if rate.copy == "memcpy" else rate.copy,
            rate.figure(found[0].nbytes),
            *([units.percent(rate.share_of_link) if rate.share_of_link else ""] if limit else []),
            *others(rate),
        ]
        for rate in found
    ]
    return [*headings, *(["Shipped machines"] if many else labels)], rows
