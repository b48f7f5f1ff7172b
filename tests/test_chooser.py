"""The chooser: its sums, and its form in a real browser."""

import ast
import runpy

import pytest
from support import ROOT

from pagelocked.checking.book import Book
from pagelocked.checking.predictions import Case
from pagelocked.checking.strategies import SERIES, TITLES, Workload, interpolate, predict
from pagelocked.measuring import machine_profile
from pagelocked.project import Project

PAGE, SCRIPT = "questions/pin-copy-or-map", ROOT / "examples/pin_copy_or_map.py"
STANDINGS = Book(Project(ROOT)).shipped_results(f"{PAGE}.md")


@pytest.mark.parametrize(("size", "seconds"), [(1, 5), (10, 5), (15, 6), (20, 7), (60, 27)])
def test_a_step_is_interpolated(size, seconds):
    assert interpolate([(10, 5), (20, 7), (40, 17)], size) == seconds


def test_a_step_never_gets_quicker_beyond_the_largest_size():
    assert interpolate([(10, 9), (20, 7)], 1000) == 7


def test_a_prediction_is_the_sum_of_its_steps():
    cost = {"map: first upload": 1000, "map: further upload": 100, "mapped re-read": 2}
    curves = {name: [(1, cost.get(name, 1)), (9, cost.get(name, 1))] for name in SERIES}
    predicted = predict(curves, Workload(5, "upload", 3, 4))
    assert (predicted["map"], predicted["pin"]) == (1000 + 2 * 100 + 3 * 4 * 2, 3 + 3 * 4)


def test_a_pick_is_judged_by_what_was_measured():
    case = Case(Workload(1, "upload", 1, 0), {"pin": 9, "map": 10}, {"pin": 12, "map": 8})
    assert (case.pick, case.best, case.slowdown("pin"), case.error("pin")) == (
        "pin",
        "map",
        1.5,
        -0.25,
    )


def test_the_check_uses_no_size_of_the_profile_and_the_same_strategies_and_kernels():
    script = runpy.run_path(str(SCRIPT))
    sizes = {size for size, *_ in script["workloads"](2**29)}
    assert len(sizes) >= 20
    assert not sizes & {*machine_profile.SIZES, 2**28}
    assert list(script["STRATEGIES"]) == machine_profile.STRATEGIES == list(TITLES)
    profile = ROOT / "src/pagelocked/measuring/machine_profile.py"
    for kernel in ("read", "write"):
        assert ast.dump(function(SCRIPT.read_text(), kernel)) == ast.dump(
            function(profile.read_text(), kernel)
        )


def function(source, name):
    return next(node for node in ast.parse(source).body if getattr(node, "name", "") == name)


@pytest.fixture
def form(page, site):
    page.goto(f"{site.as_uri()}/{PAGE}.html")

    def fill(**fields):
        for name, value in fields.items():
            field = page.locator(f"#chooser [name={name}]")
            is_list = name in ("unit", "direction", "machine")
            (field.select_option if is_list else field.fill)(str(value))
        rows = page.locator("#choice tbody tr").evaluate_all(
            "rows => rows.map(r => ({...r.dataset}))"
        )
        return {row["strategy"]: float(row["seconds"]) for row in rows}

    return fill


@pytest.mark.parametrize("standing", STANDINGS, ids=lambda each: each.source.label)
def test_the_form_predicts_what_was_checked_and_shows_the_code_that_was_timed(page, form, standing):
    form(machine=standing.source.label, unit="KiB")
    timed = runpy.run_path(str(SCRIPT))["STRATEGIES"]
    for case in standing.figures.chooser.cases():
        size, direction, transfers, re_reads = case.workload
        shown = form(size=size / 1024, direction=direction, transfers=transfers, rereads=re_reads)
        assert shown == pytest.approx(case.predicted)
        assert page.locator("#choice [role=status]").inner_text().startswith(TITLES[case.pick])
        code, name = (
            page.locator(".strategy:visible code").inner_text(),
            timed[case.pick][direction],
        )
        bodies = [function(each, name.__name__).body for each in (code, SCRIPT.read_text())]
        assert [*map(ast.dump, bodies[0])] == [*map(ast.dump, bodies[1])]


def test_each_listing_imports_what_it_uses(page, form):
    listings = page.locator(".strategy code").all_text_contents()
    assert len(listings) == 2 * len(TITLES)
    for code in listings:
        exec(code, namespace := {})
        (strategy,) = [each for name, each in namespace.items() if f"def {name}(" in code]
        loaded = {n.id for n in ast.walk(ast.parse(code)) if isinstance(n, ast.Name)}
        assert loaded - {*strategy.__code__.co_varnames, "range"} <= namespace.keys()


def test_it_works_by_keyboard_alone(page, form):
    page.locator("#chooser [name=size]").focus()
    for keys in ["Control+a", "1", "Tab", "Tab", "ArrowDown", "Tab", "1", "Tab", "0", "Enter"]:
        page.keyboard.press(keys)
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowDown")
    expected = STANDINGS[1].figures.chooser.winner(2**20, "download", 1, 0)
    assert page.locator(".strategy:visible").get_attribute("id") == f"{expected}-download"
    assert page.locator("[name=machine]").input_value() == STANDINGS[1].source.label
    assert page.url.endswith(".html")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (dict(size=""), "Size of the array:"),
        (dict(size=-1), "Size of the array:"),
        (dict(transfers=0), "Transfers:"),
        (dict(transfers=1.5), "Transfers:"),
        (dict(rereads=-1), "Re-reads of each:"),
        (dict(size=9000, unit="GiB"), "does not fit in this machine's RAM"),
    ],
)
def test_a_senseless_workload_gets_a_reason_and_no_advice(page, form, fields, words):
    assert form(**fields) == {}
    assert words in page.locator("#choice").inner_text()
    assert not page.locator(".strategy:visible").count()


def test_an_array_larger_than_the_gpu_can_only_be_mapped(page, form):
    form(machine="H100", size=100, unit="GiB")
    advice = page.locator("#choice").inner_text()
    assert advice.startswith(TITLES["map"])
    assert advice.count("too large for the GPU") == 4
    assert "extrapolated" in advice
    assert "most of the RAM" in advice
