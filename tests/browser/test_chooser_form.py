"""The chooser's form, in a real browser."""

import ast
import runpy

import pytest
from support import ROOT, real_book

from pagelocked.choosing.predictions import Chooser
from pagelocked.choosing.strategies import TITLES
from pagelocked.records.figures import Figures

PAGE, SCRIPT = "questions/pin-copy-or-map", ROOT / "examples/pin_copy_or_map.py"
RESULTS = real_book().shipped_results(f"{PAGE}.md")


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


@pytest.mark.parametrize("result", RESULTS, ids=lambda each: each.file.label)
def test_the_form_predicts_what_was_checked_and_shows_the_code_that_was_timed(page, form, result):
    form(machine=result.file.label, unit="KiB")
    timed = runpy.run_path(str(SCRIPT))["STRATEGIES"]
    for case in Chooser(result.figures).cases():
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


def test_a_listing_names_both_halves_of_a_snippet(page, form):
    for way in ("upload", "download"):
        links = page.locator(f"#threads-{way} .byline a").all_text_contents()
        assert links == ["transfer.py", "transfer.c"]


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
    second = real_book().record_files[1]
    expected = Chooser(Figures.of(second.record)).winner(2**20, "download", 1, 0)
    assert page.locator(".strategy:visible").get_attribute("id") == f"{expected}-download"
    assert page.locator("[name=machine]").input_value() == second.label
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
