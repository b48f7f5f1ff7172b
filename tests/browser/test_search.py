"""Site search, in a real browser."""

import re
from collections import defaultdict
from pathlib import Path

import pytest
import yaml
from axe_playwright_python.sync_playwright import Axe
from bs4 import BeautifulSoup
from support import ROOT, made_up_run, real_book

pytestmark = pytest.mark.xdist_group("search")

BOOK = real_book()
PAGES = [*BOOK.questions.values(), *BOOK.snippets.values()]
QUERIES = yaml.safe_load(Path(__file__).with_name("search_queries.yml").read_text())
REPORTS = yaml.safe_load(Path(__file__).with_name("reported_queries.yml").read_text())
QUERIES |= {kind: {each["query"]: each["pages"] for each in REPORTS[kind]} for kind in REPORTS}
ERRORS = "questions/error-messages.html"
PYTORCHS_ADVICE = (
    "CUDA kernel errors might be asynchronously reported at some other API call, so the stacktrace "
    "below might be incorrect. For debugging consider passing CUDA_LAUNCH_BLOCKING=1 Compile with "
    "`TORCH_USE_CUDA_DSA` to enable device-side assertions."
)
PHONE = {"width": 390, "height": 844}

# Each query arrives as a paste does, with no key pressed.
SEARCH_FOR_EACH = """async queries => {
  const dialog = document.getElementById("search"), input = dialog.querySelector("input"), found = [];
  for (const query of queries) {
    input.value = query;
    input.dispatchEvent(new Event("input"));
    do await new Promise(resolve => queueMicrotask(resolve)); while (dialog.ariaBusy === "true");
    found.push([...dialog.querySelectorAll("ol > li > a")].map(link => link.href));
  }
  return found;
}"""  # noqa: E501


def open_search(page):
    page.get_by_role("button", name="Search").click()
    page.locator("#search[aria-busy=false]").wait_for()


@pytest.fixture(scope="module")
def search(browser, site):
    """Gives each query's results. One page serves all, since each would index the site again."""
    page = browser.new_page()
    page.goto(f"{site.as_uri()}/index.html")
    open_search(page)

    def results(queries):
        queries = list(queries)
        found = page.evaluate(SEARCH_FOR_EACH, queries)
        return {
            query: [url.removeprefix(f"{site.as_uri()}/") for url in urls]
            for query, urls in zip(queries, found, strict=True)
        }

    yield results
    page.close()


def plain(text):
    return " ".join(re.findall("[a-z]+", text.lower()))


def not_first(search, expected):
    """The queries whose results do not start with the addresses expected, in any order."""
    found = {query: urls[: len(expected[query])] for query, urls in search(expected).items()}
    return {query: urls for query, urls in found.items() if {*urls} != {*expected[query]}}


@pytest.fixture(scope="module")
def entries(site):
    """Each message of the error page, with the entries that list those same words."""
    page = BeautifulSoup((site / ERRORS).read_text(), "html.parser")
    messages, by_words = page.select(".messages code, code.message"), defaultdict(set)
    for code in messages:
        by_words[plain(code.text)].add(f"{ERRORS}#{code.find_previous('h3')['id']}")
    assert len(by_words) > 60
    return {code.text: by_words[plain(code.text)] for code in messages}


def test_a_pasted_message_finds_its_entry_first(search, entries):
    assert not_first(search, entries) == {}


@pytest.mark.parametrize(
    "pasted",
    [
        'Traceback (most recent call last): File "/home/me/kv/offload.py", line 31, in load {}',
        "[rank3]: 2026-03-14 09:21:07 /opt/venv/lib/python3.11/site-packages/x/data.py:886: {}",
        f"{{}} {PYTORCHS_ADVICE}",
    ],
)
def test_so_does_a_message_with_other_sizes_amid_a_log(search, entries, pasted):
    def resized(message):
        return re.sub(r"…|\d[\d,.]{4,}\w*", "4685.30", message)

    expected = {pasted.format(resized(message)): urls for message, urls in entries.items()}
    assert not_first(search, expected) == {}


def test_so_does_a_part_of_a_message(search, entries):
    """Any four words in a row, where a single entry has them."""
    split = [message.split() for message in entries]
    parts = {" ".join(words[at : at + 4]) for words in split for at in range(len(words) - 3)}
    owners = {
        part: {url for each, urls in entries.items() if plain(part) in plain(each) for url in urls}
        for part in parts
        if len(plain(part).split()) >= 4
    }
    expected = {part: urls for part, urls in owners.items() if len(urls) == 1}
    assert len(expected) > 150
    assert not_first(search, expected) == {}


def test_the_error_inside_another_comes_first(search):
    log = (
        "RuntimeError: Caught RuntimeError in pin memory thread for device 0. Original Traceback "
        '(most recent call last): File "pin_memory.py", line 41, in do_one_step return '
        f"data.pin_memory(device) RuntimeError: CUDA error: out of memory {PYTORCHS_ADVICE}"
    )
    found = search([log])[log]
    assert found[0] == f"{ERRORS}#out-of-memory-with-gpu-memory-free"
    assert f"{ERRORS}#caught-an-error-in-the-pin-memory-thread" in found[:3]


def test_a_message_that_the_page_lacks_is_said_to_be_missing(page, site):
    page.goto(f"{site.as_uri()}/index.html")
    open_search(page)
    for message in [
        f"CUDA error: device-side assert triggered {PYTORCHS_ADVICE}",
        "CUDA error: no kernel image is available for execution on the device",
        "CUDA error: invalid device ordinal",
        "CUDA error: invalid configuration argument",
        "DataLoader worker (pid 41) is killed by signal: Segmentation fault.",
    ]:
        page.locator("#search input").fill(f"RuntimeError: {message}")
        assert "does not list that error" in page.locator("#search [role=status]").inner_text()
        assert page.locator("#search code").count() == 0


def test_every_title_and_navigation_label_finds_its_page_first(search, site):
    expected = defaultdict(set)
    home = BeautifulSoup((site / "index.html").read_text(), "html.parser")
    for link in home.select('.md-nav--primary a.md-nav__link[href$=".html"]'):
        title = re.search(r"(?s)<h1.*?</h1>", (site / link["href"]).read_text())[0]
        for name in (link.text, BeautifulSoup(title, "html.parser").text):
            expected[name.strip("¶ \n").lower()].add(link["href"])
    assert len(expected) > 2 * len(BOOK.questions)
    expected["pagelocked doctor"] = {"doctor.html"}
    assert {"portability", "when not to pin"} <= expected.keys()
    assert not_first(search, expected) == {}


@pytest.mark.parametrize("written", ["{}", "x.{}(a, b=1)", "{}=True"])
def test_an_api_name_finds_the_page_that_declares_it(search, written):
    owners = [(name, page) for page in PAGES for name in page.front.apis]
    expected = {written.format(name): [page.page[:-2] + "html"] for name, page in owners}
    assert len(expected) == len(owners) > 80
    assert not_first(search, expected) == {}


def test_a_page_has_the_names_that_it_declares(site):
    missing = [
        (page.page, name)
        for page in PAGES
        for name in page.front.apis
        if name.rpartition(".")[2] not in (site / f"{page.page[:-2]}html").read_text()
    ]
    assert missing == []


def test_any_other_api_name_finds_first_a_page_that_has_it(search, site):
    prose = " ".join(page.markdown for page in BOOK.questions.values())
    names = {*re.findall(r"`(?:\w+\.)*(cu(?:da)?[A-Z]\w+|[a-zA-Z]+_\w+)[`(]", prose)}
    names -= {name.rpartition(".")[2] for page in PAGES for name in page.front.apis}
    assert len(names) > 50
    first = {name: urls[0].partition("#")[0] for name, urls in search(names).items()}
    texts = {url: (site / url).read_text().replace("&#95;", "_") for url in {*first.values()}}
    assert {name: url for name, url in first.items() if name not in texts[url]} == {}


def test_the_queries_are_many_and_name_real_pages():
    expected = {name for kind in QUERIES.values() for names in kind.values() for name in names}
    questions = {path.stem for path in ROOT.glob("docs/questions/*.md")}
    snippets = {path.stem for path in ROOT.glob("docs/snippets/*.md")}
    assert expected - {"myths", "glossary"} <= questions | snippets
    assert len(questions - expected) < len(questions) / 10


# The aim is nine in ten for every kind. Held-out reports fall short of it, as the README says.
LEAST_FOUND = dict.fromkeys(QUERIES, 0.9) | {"held out": 0.84}


@pytest.mark.parametrize("kind", QUERIES)
def test_most_queries_find_the_right_page_among_the_first_three(search, kind):
    found = {
        query: [Path(url).name.partition(".")[0] for url in urls[:3]]
        for query, urls in search(QUERIES[kind]).items()
    }
    missed = {query: top for query, top in found.items() if not {*top} & {*QUERIES[kind][query]}}
    share = 1 - len(missed) / len(found)
    assert share >= LEAST_FOUND[kind], "the misses are not shown" if kind == "held out" else missed


def test_punctuation_and_unfinished_words_do_no_harm(search):
    queries = ['"nvmap', "a^b ~/c nvmap +", "-nvmap", "nvma", "(nvmap) [*] \\", "constructor nvmap"]
    found = search(queries)
    assert [
        query for query in queries if "questions/tegra-caching.html" not in found[query][:3]
    ] == []
    assert search(["", "?", "qqqzzz"]) == {"": [], "?": [], "qqqzzz": []}


def test_a_tracebacks_frames_do_not_change_what_is_found(search):
    frames = 'Traceback (most recent call last): File "kv/offload.py", line 3, in load_checkpoint'
    bare, framed = search(["nvmap", f"{frames} nvmap"]).values()
    assert framed == bare


def test_one_click_leads_from_a_pasted_error_to_its_fix_on_a_phone(new_page, base):
    requests = []
    new_page.on("request", lambda request: requests.append(request.url))
    new_page.set_viewport_size(PHONE)
    new_page.goto(f"{base}questions/uva.html")
    open_search(new_page)
    new_page.keyboard.insert_text("part or all of the requested memory range is already mapped")
    new_page.locator("#search a", has=new_page.locator("code")).first.click()
    new_page.wait_for_url(f"{base}{ERRORS}#already-registered-already-mapped-712")
    fix = new_page.locator("article p", has_text="Register the whole buffer once").bounding_box()
    assert 0 < fix["y"] < fix["y"] + fix["height"] < PHONE["height"]
    assert [url for url in requests if not url.startswith((base, "data:"))] == []


def test_each_result_on_the_open_page_is_scrolled_to(page, base):
    page.set_viewport_size(PHONE)
    page.goto(f"{base}{ERRORS}")
    for query in ["NVRM: failed to allocate", "copy overhead to/from", "copy overhead to/from"]:
        page.evaluate("scrollTo(0, 0)")
        open_search(page)
        page.keyboard.insert_text(query)
        page.locator("#search a", has=page.locator("code", has_text=query)).first.click()
        page.wait_for_function(
            "Math.abs(document.querySelector(':target').getBoundingClientRect().top - 80) < 80"
        )
        assert not page.locator("#search").is_visible()


def test_search_works_from_the_keyboard(page, base):
    page.goto(f"{base}questions/uva.html")
    page.keyboard.press("/")
    page.keyboard.type("portability")
    page.locator("#search li").first.wait_for()
    page.keyboard.press("ArrowDown")
    assert page.evaluate("document.activeElement.href") == f"{base}questions/portability.html"
    page.keyboard.press("Escape")
    assert not page.locator("#search").is_visible()
    page.keyboard.press("/")
    page.keyboard.type("glossary\n")
    page.wait_for_url(f"{base}glossary.html")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_results_are_accessible(page, site, scheme):
    page.emulate_media(color_scheme=scheme)
    page.goto(f"{site.as_uri()}/index.html?q=CUDA error: out of memory")
    page.locator("#search code").first.wait_for()
    violations = Axe().run(page, "#search", {"preload": False}).response["violations"]
    assert [each["id"] for each in violations] == []


def test_a_records_text_stays_text_in_the_results(page, demo):
    demo.write_record(demo.shipped, [made_up_run(mapping="</script><b>bold</b> zebra")] * 3)
    assert demo.faults() == []
    page.goto(f"{(demo.root / 'site/index.html').as_uri()}?q=zebra")
    assert "</script><b>bold</b> zebra" in page.locator("#search li").first.inner_text()
