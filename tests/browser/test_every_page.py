"""What every page of the real site must be. Each visit makes all the checks that it can."""

import gzip
from functools import partial
from pathlib import Path

import pytest
from axe_playwright_python.sync_playwright import Axe
from support import ROOT, real_book

from pagelocked.sources.c_halves import c_halves_of
from pagelocked.sources.fingerprint import fingerprint_cpp, fingerprint_python, including
from pagelocked.sources.scripts import experiment_lines

BOOK = real_book()
WRITTEN = [*ROOT.glob("docs/**/*.md"), *ROOT.glob("docs/notebooks/*.py")]
PAGES = sorted(path.relative_to(ROOT / "docs").with_suffix("").as_posix() for path in WRITTEN)
PAGES += ["machines", "your-machine", *(f"machines/{file.slug}" for file in BOOK.record_files)]
each_page = pytest.mark.parametrize("name", PAGES)
# A page's own markup gets every rule on the phone. A second visit adds its looks, and the sidebars.
RULES_OF_LOOKS = ["color-contrast", "link-in-text-block", "scrollable-region-focusable"]
EACH_LAYOUT = {
    "index",
    "machines",
    "notebooks/break-even",
    "questions/pin-copy-or-map",
    "snippets/transfer",
}

OPEN_EVERYTHING = """async () => {
  for (const each of document.querySelectorAll("article details")) each.open = true;
  for (const _ of [1, 2]) await new Promise(requestAnimationFrame);
}"""
AUDIT = Path(__file__).with_name("audit.js").read_text()
DESCRIBE_CHARTS = """charts => charts.map(chart => ({
  texts: [...chart.querySelectorAll("svg[role] text")].map(text => text.textContent),
  next: chart.nextElementSibling?.querySelectorAll("table").length,
}))"""
CLASHING_TEXTS = """charts => charts.flatMap(chart => {
  const frame = chart.getBoundingClientRect();
  const boxes = [...chart.querySelectorAll("text")].map(text => [text.textContent, text.getBoundingClientRect()]);
  const outside = box => box.left < frame.left - 1 || box.right > frame.right + 1 || box.top < frame.top - 2;
  const meet = (a, b) => a.left < b.right + 1 && b.left < a.right + 1 && a.top + 2 < b.bottom && b.top + 2 < a.bottom;
  return boxes.filter(([, box], at) => outside(box) || boxes.slice(0, at).some(([, other]) => meet(box, other))).map(([text]) => text);
})"""  # noqa: E501
COUNT_SHOWN = """nodes => nodes.filter(node => {
  const { width, height } = node.getBoundingClientRect();
  return width * height && node.checkVisibility({ visibilityProperty: true });
}).length"""
TEXTS = "nodes => nodes.map(node => node.textContent)"


def of_all(page, selector, script):
    """As a locator's `evaluate_all`, which would first load a large library into each page."""
    return page.evaluate(f"query => ({script})([...document.querySelectorAll(query)])", selector)


@pytest.fixture(scope="module")
def tabs(browser, site):
    """Kept from page to page, which is far quicker than a new one for each."""
    phone, desk = {"width": 390, "height": 844}, {"width": 1280, "height": 844}
    tabs = {
        "phone": browser.new_page(color_scheme="light", viewport=phone),
        "desk": browser.new_page(color_scheme="dark", viewport=desk),
        "no script": browser.new_page(java_script_enabled=False, viewport=phone),
    }
    for name in ("phone", "desk"):
        tabs[name].add_init_script(f"{Axe().axe_script};\n{AUDIT}")
    yield tabs
    for tab in tabs.values():
        tab.close()


def assert_fits(page):
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


def visit(page, base, name, theme, rules=None):
    """It loads from the site alone, without error, sideways scroll or accessibility fault."""
    requests, errors = [], []
    listeners = {
        "request": lambda request: requests.append(request.url),
        "pageerror": lambda error: errors.append(error),
        "console": lambda message: message.type == "error" and errors.append(message.text),
    }
    for listener in listeners.items():
        page.on(*listener)
    page.goto(f"{base}{name}.html")
    assert page.evaluate("document.body.dataset.mdColorScheme") == theme
    assert_fits(page)
    page.evaluate("thinTokens()")  # before they are laid out
    page.evaluate(OPEN_EVERYTHING)
    assert_fits(page)
    faults = page.evaluate("audit", rules)
    for listener in listeners.items():
        page.remove_listener(*listener)
    assert faults == []
    assert [url for url in requests if not url.startswith((base, "data:"))] == []
    assert errors == []


def assert_charts_are_readable(page):
    """Labelled axes, any ceiling, a table of the numbers, and no text overlapping or cut off."""
    for chart in of_all(page, ".chart", DESCRIBE_CHARTS):
        assert chart["next"]
        assert {"Speed (GB/s)", "Time", "Measured time"} & {*chart["texts"]}
        assert "Speed (GB/s)" not in chart["texts"] or " limit" in "".join(chart["texts"])
    of_all(page, ".tabbed-block", "tabs => tabs.forEach(tab => tab.style.display = 'block')")
    assert of_all(page, ".chart > svg", CLASHING_TEXTS) == []


def assert_the_code_is_what_was_measured(page, site, question):
    example = question.example
    files = [path for path in (example.script, example.twin) if path]
    shown = of_all(page, "details .script pre > code", TEXTS)
    assert shown == [path.read_text() for path in files]
    parts = of_all(page, ".experiment pre > code", TEXTS)
    for part, whole, file in zip(parts, shown, files, strict=True):
        marked = [whole.splitlines()[number - 1] for number in experiment_lines(file)]
        assert part.strip() == "\n".join(marked).strip()
    links = of_all(page, "a[download]", "links => links.map(link => link.href)")
    assert links == [(site / path.relative_to(ROOT)).as_uri() for path in files]
    assert [(site / path.relative_to(ROOT)).read_text() for path in files] == shown
    for result in BOOK.shipped_results(question.page):
        measured = result.measurement
        assert including(fingerprint_python(shown[0]), example.snippets) == measured.fingerprint
        if example.twin:
            twin = including(fingerprint_cpp(shown[1]), c_halves_of(example.twin))
            assert twin == measured.twin.fingerprint


def test_these_are_all_the_pages_and_they_have_charts(site):
    built = {path.relative_to(site).as_posix(): path.read_text() for path in site.rglob("*.html")}
    assert built.keys() == {f"{name}.html" for name in [*PAGES, "404"]}
    machines = min(filter(None, (len(BOOK.shipped_results(page)) for page in BOOK.questions)))
    assert sum(html.count('<figure class="chart"') for html in built.values()) > 25 * machines


@pytest.mark.xdist_group("desk")
@pytest.mark.parametrize("part", [".script span.mi", "article td:last-child", ".md-nav__link"])
def test_the_audit_finds_one_faint_text_among_many_like_it(tabs, served, part):
    """Though the page has just passed, so that the tab knows all its other looks."""
    page = tabs["desk"]
    visit(page, served, "questions/pinned-vs-pageable", "slate", RULES_OF_LOOKS)
    page.reload()
    page.evaluate(OPEN_EVERYTHING)
    faint = "node => { node.className += ' x'; node.style = 'color: #333; transition: none' }"
    page.locator(f"{part}:visible").last.evaluate(faint)
    assert [rule for rule, _ in page.evaluate("audit()")] == ["color-contrast"]


@pytest.mark.xdist_group("phone")
@each_page
def test_a_page_from_disk_on_a_phone(tabs, site, name):
    visit(tabs["phone"], f"{site.as_uri()}/", name, "default")
    assert_charts_are_readable(tabs["phone"])
    if question := BOOK.questions.get(f"{name}.md"):
        assert_the_code_is_what_was_measured(tabs["phone"], site, question)


@pytest.mark.xdist_group("desk")
@each_page
def test_a_page_under_a_sub_path_in_the_dark(tabs, served, name):
    visit(tabs["desk"], served, name, "slate", None if name in EACH_LAYOUT else RULES_OF_LOOKS)


@each_page
def test_a_page_without_javascript(tabs, site, name):
    page = tabs["no script"]
    page.goto(f"{site.as_uri()}/{name}.html")
    shown = partial(of_all, page, script=COUNT_SHOWN)
    assert shown("article h1") == 1
    assert_fits(page)
    if f"{name}.md" in BOOK.questions:
        for part in (".answer", ".claims", ".experiment", ".whole-file > summary"):
            assert shown(part), part
        assert not shown(".script")
    assert shown(".tabbed-block") == shown(".tabbed-set")


def test_the_chooser_without_javascript(tabs, site):
    page = tabs["no script"]
    page.goto(f"{site.as_uri()}/questions/pin-copy-or-map.html")
    assert not page.locator("#chooser").is_visible()
    assert "The form needs JavaScript" in page.locator("#choice").inner_text()
    tabs = page.locator(".tabbed-set").first
    first, second = (tabs.locator(".tabbed-block").nth(index) for index in (0, 1))
    assert "Predicted winners" in first.inner_text()
    tabs.locator("label").nth(1).click()
    assert (first.is_visible(), second.is_visible()) == (False, True)


def test_a_question_page_is_light(site):
    sizes = {
        path.name: len(gzip.compress(path.read_bytes(), 6))
        for path in site.glob("questions/*.html")
    }
    assert len(sizes) > 30
    assert {name: size for name, size in sizes.items() if size >= 60_000} == {}
