"""The notebooks: what the build ran, and what readers download."""

import html
import json
import re
import runpy

import pytest
from support import ROOT, made_up_profile, real_book, saved

from pagelocked.rendering.building.notebooks import RECORDS_VARIABLE
from pagelocked.sources.gpu_checks import unverified

NOTEBOOKS = sorted(ROOT.glob("docs/notebooks/*.py"))


@pytest.mark.parametrize("source", NOTEBOOKS, ids=lambda path: path.stem)
def test_its_links_lead_somewhere(site, source):
    """MkDocs does not check them."""
    article = re.search(
        r"(?s)<article.*</article>", (site / f"notebooks/{source.stem}.html").read_text()
    )[0]
    for link in re.findall(r'href="([^"#]+)"', article):
        assert (site / "notebooks" / link).is_file(), link


def test_the_build_ran_the_fit_and_the_gpu_tests_ran_the_other(site):
    assert "H200: pinned in place" in html.unescape(
        (site / "notebooks/break-even.html").read_text()
    )
    book, test = real_book(), "tests/gpu/test_notebook.py"
    labels = [f.label for f in book.shipped if test not in unverified(book.gpu_checks, f.record)]
    page = (site / "notebooks/your-gpu.html").read_text()
    assert f"These cells ran on: {', '.join(labels)}." in page


def test_the_fit_recovers_known_costs_and_their_break_even(tmp_path, monkeypatch):
    record = made_up_profile(rates={"pageable upload": 5, "register": 50, "unregister": 50})
    for timing in [timing for run in record.profile.runs for timing in run.timings]:
        timing.seconds = [timing.seconds[0] + (1e-4 if "register" in timing.series else 1e-5)]
    given = {"given": [str(saved(record, tmp_path / "mine.json"))]}
    monkeypatch.setenv(RECORDS_VARIABLE, json.dumps(given))
    cells = runpy.run_path(str(ROOT / "docs/notebooks/break-even.py"))
    mine = cells["profiles"]["Made-up"]
    assert cells["fit"](mine, "pinned upload") == pytest.approx([1 / 25e9, 1e-5])
    # 200 µs to pin and unpin, against (1/5 - 1/25 - 2/50) ns saved on each byte.
    assert cells["break_even"](mine, "pinned in place", 1) == "1,600 KiB"
    assert cells["break_even"](mine, "newly allocated", 2) == "never"
