"""Whose numbers lead a page, and what stands in for numbers that cannot be shown."""

import html
import re
import shutil
from pathlib import Path

import pytest
from support import FASTER, ROOT, fullest_record, machine, made_up_run, run_here

from pagelocked.checking.book import Book
from pagelocked.records import storage
from pagelocked.rendering.pages.templates import Pages
from pagelocked.sources.project import Project


def build_with(demo, *records):
    done = demo.pagelocked("build", *(part for path in records for part in ("--record", path)))
    assert done.returncode == 0, done.stdout
    return html.unescape(demo.built()).replace("\N{NO-BREAK SPACE}", " ")


@pytest.fixture
def mine(demo):
    def write(runs, on=None, **changes):
        return demo.write_record(
            demo.root / "my récord.json", runs, on or machine(label="Mine"), **changes
        )

    return write


def test_a_readers_record_leads(demo, mine):
    page = build_with(demo, mine([made_up_run(fast=31, slow=7)] * 3))
    assert "It ran at 31.0 GB/s." in page
    assert 'machines/mine.html">Mine (yours)</a>' in page
    assert "On your machine" not in page
    assert "7.0" in demo.built("index.html")


def test_a_claim_that_differs_is_a_finding_and_the_answer_keeps_our_numbers(demo, mine):
    page = build_with(demo, mine([made_up_run(fast=4)] * 3))
    assert "It ran at 20.0 GB/s." in page
    assert "Differs on your machine</strong>: fast at 1 MiB: 4.0 GB/s" in page


def test_an_answer_about_other_hardware_keeps_our_numbers(demo, mine):
    demo.write_page([FASTER | {"when": "machine.integrated == false"}], answer_for="discrete GPUs")
    page = build_with(demo, mine([made_up_run(fast=4)] * 3, machine(integrated=True, link=None)))
    assert "It ran at 20.0 GB/s." in page
    assert "On your machine, Made-up (yours)" in page


def test_a_stale_number_is_never_shown(demo, mine):
    page = build_with(demo, mine([made_up_run(fast=77)] * 3, fingerprint="0"))
    assert "An earlier version of this script was measured" in page
    assert "It ran at 20.0 GB/s." in page
    assert not re.search(r"77(\.0)? GB/s", page)


def test_a_result_that_lacks_a_number_does_not_lead(demo, mine):
    demo.write_page(body='# Title\n\nMapped as {{ fact("mapping") }}.\n')
    run = made_up_run()
    del run.facts["mapping"]
    page = build_with(demo, mine([run] * 3))
    assert "Mapped as anonymous." in page
    assert "lacks numbers that the page uses" in page


def test_text_from_a_record_stays_text(demo, mine):
    nasty = '<b x="1">{{ 7*7 }} *a* [l](x.md)|`c`\n--8<-- "mkdocs.yml"'
    on = machine(label=nasty, gpu=nasty, cpu=nasty, huge_pages=nasty)
    measured = mine([made_up_run(mapping=nasty)] * 3, on, versions={nasty: nasty})
    failed = demo.write_record(demo.root / "failed.json", [], on, outcome="failed", reason=nasty)
    page = build_with(demo, measured, failed)
    assert f"Mapping: {nasty.replace(chr(10), ' ')}" in page
    for path in (demo.root / "site").rglob("*.html"):
        assert not re.search(
            r"<b x=|<em>a</em>|\bx\.html|<code>c<|site_name| 49 ", path.read_text()
        ), path


def test_an_unmeasured_page_has_a_banner_and_no_numbers(demo):
    demo.script.write_text("changed = 1")
    demo.write_page(status="unmeasured")
    page = build_with(demo)
    assert "Not measured yet" in page
    assert "It ran at (not measured)." in page
    assert "GB/s" not in page
    assert "not checked yet" in page
    assert "status: unmeasured" in demo.pagelocked("check", "--release").stdout


def test_llms_txt_warns_of_an_unmeasured_answer(demo):
    demo.write_page(body="# Why?\n\nBecause.\n{ .answer }\n", status="unmeasured")
    build_with(demo)
    assert "Because. No GPU has run this page's script" in demo.built("llms.txt")


@pytest.mark.xdist_group("real builds")
def test_every_real_page_builds_unmeasured(tmp_path):
    for part in ("docs", "examples", "snippets", "results"):
        shutil.copytree(ROOT / part, tmp_path / part)
    shutil.copy(ROOT / "mkdocs.yml", tmp_path)
    for page in [*tmp_path.glob("docs/questions/*.md"), *tmp_path.glob("docs/snippets/*.md")]:
        page.write_text(page.read_text().replace("---\n", "---\nstatus: unmeasured\n", 1))
    done = run_here("build", cwd=tmp_path)
    assert done.returncode == 0, done.stdout


NEED_PYTORCH = "pytorch_pin_memory", "dataloader_bus_error", "gpu_waits_for_data", "upload_a_model"


def fill_in_the_real_pages_for_a_small_machine(folder, on):
    """It has little memory, no nvcc, no peers to compare with, and a user who may not mlock."""
    record = fullest_record()
    record.machine, peer = on, re.compile("CuPy|PyTorch|JAX|4 cores")
    for result in record.examples.values():
        if result.twin:
            result.twin.outcome, result.twin.runs = "not applicable", []
    for name, result in record.examples.items():
        for run in result.runs if name not in NEED_PYTORCH else []:
            run.facts = {key: run.facts[key] for key in run.facts if not peer.search(key)}
            run.timings = [timing for timing in run.timings if not peer.search(timing.series)]
    for run in record.examples["pinned_vs_pageable"].runs:
        run.facts["array bytes"] = 2**26
        run.timings = [timing for timing in run.timings if timing.x <= 2**26]
    for run in record.examples["where_pinned_memory_lives"].runs:
        run.facts["mlock allowed"] = False
        run.timings = [timing for timing in run.timings if timing.series != "mlocked upload"]
    for run in [*record.examples["fast_upload"].runs, *record.examples["slow_download"].runs]:
        run.facts["array bytes"] = 2**26
        for timing in run.timings:
            timing.x = (
                2**24
                if re.match(r"CPU|\d cores|first|.*(slice|tensor)", timing.series)
                else timing.x
            )
        run.timings = [t for t in run.timings if t.x <= 2**26]
    storage.save(record, folder / "mine.json")
    book = Book(Project(ROOT), [folder / "mine.json"])
    book.results = {page: results[:2] for page, results in book.results.items()}  # fewer charts
    render = Pages(book, []).render
    measured = {page: each for page, each in book.questions.items() if not each.unmeasured}
    pages = {Path(page).stem: render(page, each.markdown) for page, each in measured.items()}
    assert not [name for name, page in pages.items() if "lacks numbers" in page]
    assert not [
        p for p, each in book.snippets.items() if "lacks numbers" in render(p, each.markdown)
    ]
    return pages


@pytest.mark.xdist_group("real builds")
def test_an_ordinary_readers_machine_leads_every_real_page(tmp_path):
    virtual = machine(label="Mine", link=None, virtual=True)  # as the one behind its numbers is
    pages = fill_in_the_real_pages_for_a_small_machine(tmp_path, virtual)
    leads = {re.search(r"Numbers in the text: \[(\w+)", page)[1] for page in pages.values()}
    assert leads == {"Mine"}


@pytest.mark.xdist_group("real builds")
def test_a_jetsons_record_fills_in_the_tegra_page(tmp_path):
    orin = machine(integrated=True, link=None, compute_capability=8.7)
    pages = fill_in_the_real_pages_for_a_small_machine(tmp_path, orin)
    assert "These numbers are not from a Jetson" not in pages["tegra-caching"]
