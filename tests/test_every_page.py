"""What every page of the real site must be, in a real browser."""

import gzip

import pytest
from axe_playwright_python.sync_playwright import Axe
from support import ROOT

# Its preloading would fetch style sheets, which a page on disk may not.
OPTIONS = {"resultTypes": ["violations"], "preload": False}
OPEN_EVERYTHING = """async () => {
  for (const each of document.querySelectorAll("article details")) each.open = true;
  for (const _ of [1, 2]) await new Promise(requestAnimationFrame);
}"""


def pages_of(site):
    pages = [path for path in sorted(site.rglob("*.html")) if path.name != "404.html"]
    assert len(pages) > len(list(ROOT.glob("docs/**/*.md")))
    return pages


@pytest.mark.parametrize(("scheme", "width"), [("light", 390), ("dark", 1280)])
def test_no_serious_accessibility_fault_error_or_sideways_scroll(browser, site, scheme, width):
    page = browser.new_page(color_scheme=scheme, viewport={"width": width, "height": 844})
    axe, faults = Axe(), []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    for path in pages_of(site):
        page.goto(path.as_uri())
        page.evaluate(OPEN_EVERYTHING)
        theme = page.locator("body").get_attribute("data-md-color-scheme")
        assert theme == {"light": "default", "dark": "slate"}[scheme]
        assert page.evaluate("document.documentElement.scrollWidth") <= width, path.name
        faults += [
            (path.name, violation["id"], violation["nodes"][0]["html"][:120])
            for violation in axe.run(page, options=OPTIONS).response["violations"]
            if violation["impact"] in ("serious", "critical")
        ]
    page.close()
    assert faults == []


def test_pages_read_without_javascript(browser, site):
    page = browser.new_page(java_script_enabled=False, viewport={"width": 390, "height": 844})
    for path in pages_of(site):
        page.goto(path.as_uri())
        assert page.locator("article h1").is_visible(), path.name
        assert page.evaluate("document.documentElement.scrollWidth") <= 390, path.name
        if path.parent.name == "questions":
            for part in (".answer", ".claims", ".script"):
                assert page.locator(f"{part}:visible").count(), (path.name, part)
        tabs = page.locator(".tabbed-set:visible").count()
        assert page.locator(".tabbed-block:visible").count() == tabs, path.name
    page.goto(f"{site.as_uri()}/questions/pin-copy-or-map.html")
    assert not page.locator("#chooser").is_visible()
    assert "The form needs JavaScript" in page.locator("#choice").inner_text()
    second = page.locator(".tabbed-set").first.locator(".tabbed-block").nth(1)
    page.locator(".tabbed-labels").get_by_text("H100").click()
    assert "Predicted winners" in second.inner_text()
    assert second.is_visible()
    page.close()


def test_a_question_page_is_light(site):
    sizes = {
        path.name: len(gzip.compress(path.read_bytes(), 6))
        for path in site.glob("questions/*.html")
    }
    assert len(sizes) > 30
    assert {name: size for name, size in sizes.items() if size >= 60_000} == {}


def test_every_chart_has_labelled_axes_any_ceiling_and_its_numbers_in_a_table(page, site):
    describe = """charts => charts.map(chart => ({
      texts: [...chart.querySelectorAll("svg[role] text")].map(text => text.textContent),
      next: chart.nextElementSibling?.querySelectorAll("table").length,
    }))"""
    charts = []
    for path in pages_of(site):
        page.goto(path.as_uri())
        charts += [(path.name, each) for each in page.locator(".chart").evaluate_all(describe)]
    assert len(charts) > 50
    speeds = [(name, chart["texts"]) for name, chart in charts if "Speed (GB/s)" in chart["texts"]]
    assert [name for name, texts in speeds if " limit" not in "".join(texts)] == []
    axes = {"Speed (GB/s)", "Time", "Measured time"}
    assert [
        name for name, chart in charts if not (chart["next"] and axes & {*chart["texts"]})
    ] == []


def test_no_text_in_a_chart_overlaps_other_text_or_is_cut_off(page, site):
    clashes = """charts => charts.flatMap(chart => {
      const frame = chart.getBoundingClientRect();
      const boxes = [...chart.querySelectorAll("text")].map(text => [text.textContent, text.getBoundingClientRect()]);
      const outside = box => box.left < frame.left - 1 || box.right > frame.right + 1 || box.top < frame.top - 2;
      const meet = (a, b) => a.left + 1 < b.right && b.left + 1 < a.right && a.top + 2 < b.bottom && b.top + 2 < a.bottom;
      return boxes.filter(([, box], at) => outside(box) || boxes.slice(0, at).some(([, other]) => meet(box, other))).map(([text]) => text);
    })"""  # noqa: E501
    page.set_viewport_size({"width": 390, "height": 844})
    found = {}
    for path in pages_of(site):
        page.goto(path.as_uri())
        page.add_style_tag(content=".tabbed-block { display: block !important }")
        found[path.name] = page.locator(".chart > svg").evaluate_all(clashes)
    assert {name: texts for name, texts in found.items() if texts} == {}
