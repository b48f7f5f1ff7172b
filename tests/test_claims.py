import copy
import itertools

import pytest
from support import FASTER, ROOT, machine, made_up_run

from pagelocked.checking.book import Book
from pagelocked.checking.claims import Claim, Outcome, judge
from pagelocked.checking.figures import Figures
from pagelocked.project import Project
from pagelocked.record import Run, Timing

BOOK = Book(Project(ROOT))
CLAIMS = [
    pytest.param(page, claim, id=f"{question.example.name}-{index}")
    for page, question in BOOK.questions.items()
    if not question.unmeasured
    for index, claim in enumerate(question.claims, 1)
]


def as_hardware_we_lack(figures):
    """A made-up Orin with two GPUs, on which the documented claims apply."""
    figures = copy.deepcopy(figures)
    figures.machine = machine(integrated=True, compute_capability=8.7)
    stand_ins = {"pinned load": "managed load"}
    stand_ins |= {
        f"{kind}, second context": f"{kind}, second GPU" for kind in ("default", "pageable")
    }
    for run in figures.runs:
        run.facts |= {"GPUs": 2, "concurrent managed access": False}
        for timing in [copy.copy(each) for each in run.timings if each.series in stand_ins]:
            timing.series = stand_ins[timing.series]
            run.timings.append(timing)
    return figures


def with_one_thing_wrong(figures, claim):
    for name, factor in itertools.product(figures.known() | figures.twin.known(), (1e-3, 1e3)):
        if f'"{name}"' not in claim.check:
            continue
        for side in ("runs", "twin_runs"):
            changed = copy.deepcopy(figures)
            for run in getattr(changed, side):
                for timing in run.timings:
                    if timing.series == name:
                        timing.seconds = [factor * seconds for seconds in timing.seconds]
                if name in run.facts:
                    run.facts[name] = wrong(run.facts[name], factor)
            yield changed


def wrong(value, factor):
    if isinstance(value, bool):
        return not value
    return "not in this process" if isinstance(value, str) else value * factor or 2**40


@pytest.mark.parametrize(("page", "claim"), CLAIMS)
def test_every_claim_can_hold_and_can_fail(page, claim):
    candidates = [standing.figures for standing in BOOK.shipped_results(page)]
    if claim.documented:
        candidates.append(as_hardware_we_lack(candidates[0]))
    holding = [each for each in candidates if judge(claim, each).outcome is Outcome.HOLDS]
    assert holding
    outcomes = (judge(claim, each).outcome for each in with_one_thing_wrong(holding[0], claim))
    assert Outcome.DIFFERS in outcomes


@pytest.mark.parametrize(
    ("rates", "outcome"),
    [
        ((20, 20, 20), Outcome.HOLDS),
        ((20, 5, 20), Outcome.INCONCLUSIVE),
        ((5, 5, 20), Outcome.INCONCLUSIVE),
        ((5, 5, 5), Outcome.DIFFERS),
    ],
)
def test_every_process_votes_on_a_timing(rates, outcome):
    figures = Figures(machine(), [made_up_run(fast=rate) for rate in rates])
    assert judge(Claim(**FASTER), figures).outcome is outcome


def test_a_fact_that_fails_once_has_failed():
    figures = Figures(machine(), [made_up_run(), made_up_run(pinned=False), made_up_run()])
    verdict = judge(Claim("", 'fact("pinned")'), figures)
    assert (verdict.outcome, verdict.detail) == (Outcome.DIFFERS, "pinned: False")


def test_a_claim_on_a_twin_that_did_not_run_is_not_applicable():
    verdict = judge(Claim("", 'twin.fact("pinned")'), Figures(machine(), [made_up_run()]))
    assert verdict.outcome is Outcome.NOT_APPLICABLE


def test_a_figure_is_the_median_of_the_processes_medians():
    runs = [made_up_run() for _ in range(3)]
    for run, samples in zip(runs, ([1, 1, 9], [1, 2, 9], [8, 9, 9]), strict=True):
        run.timings[1].seconds = samples
    assert Figures(machine(), runs).seconds("fast") == 2  # pooled, it would be 8


def test_a_speedup_is_over_the_fastest_rival_at_that_size():
    seconds = {"ours": (1, 4, 9), "rival a": (3, 2), "rival b": (2, 8, 27), "other": (0.1, 0.1)}
    timings = [Timing(s, x, x, [t]) for s, ts in seconds.items() for x, t in enumerate(ts, 1)]
    figures = Figures(machine(), [Run({}, timings)])
    assert [figures.fastest("rival *", x) for x in (1, 2, 3)] == ["rival b", "rival a", "rival b"]
    assert figures.fastest("rival *") == "rival a"  # the largest size that all of them ran
    assert [figures.speedup("ours", "rival *", x) for x in (1, 2, None)] == [2, 0.5, 3]
    assert [figures.least_speedup("ours", "rival *", x) for x in (1, 3)] == [2, 0.5]
    assert judge(Claim("", 'speedup("ours", "rivl *") > 1'), figures).outcome is Outcome.BROKEN
