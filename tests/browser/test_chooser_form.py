"""The chooser's form, in a real browser, served and from disk."""

import ast
import functools
import itertools
import json
import re
import runpy
from urllib.parse import parse_qsl, urlsplit

import pytest
from support import ROOT, real_book

from pagelocked.choosing.predictions import Chooser, curves
from pagelocked.choosing.strategies import (
    DIRECTIONS,
    LIBRARIES,
    TITLES,
    WHOLE,
    Part,
    Room,
    Workload,
    predict,
)
from pagelocked.records.figures import Figures
from pagelocked.rendering.pages.listings import where_it_ran
from pagelocked.sources.gpu_checks import GPU_BLOCK, block_id

pytestmark = pytest.mark.xdist_group("chooser")  # so that one worker loads the form and sweeps it

PAGE, SCRIPT = "questions/pin-copy-or-map", ROOT / "examples/pin_copy_or_map.py"
BOOK = real_book()
RESULTS = BOOK.shipped_results(f"{PAGE}.md")
BLOCKS = [each["code"] for each in GPU_BLOCK.finditer(BOOK.questions[f"{PAGE}.md"].markdown)]
SOURCES = dict(zip(LIBRARIES, [*BLOCKS, SCRIPT.read_text()], strict=True))
on_each_machine = pytest.mark.parametrize("result", RESULTS, ids=lambda each: each.file.label)

# Many workloads in one call, since typing each would take minutes.
TRY_EACH = """workloads => JSON.stringify(JSON.parse(workloads).map(fields => {
  const form = document.getElementById("chooser");
  for (const [name, value] of Object.entries(fields)) form.elements[name].value = value;
  history.replaceState = () => {}; // a browser rations these
  form.dispatchEvent(new Event("input"));
  delete history.replaceState;
  const all = selector => [...document.querySelectorAll(selector)];
  return {
    seconds: Object.fromEntries(all("#choice tbody tr").map(({dataset}) => [dataset.strategy, dataset.seconds])),
    listing: all(".strategy").find(each => !each.hidden)?.id ?? null,
    page: all("#choice [role=status] a")[0].getAttribute("href"),
    text: document.getElementById("choice").textContent,
  };
}))"""  # noqa: E501
# On the form's page, this returns to the bare address as the back button would.
START_AGAIN = """address => {
  if (!location.href.startsWith(address)) return false;
  history.replaceState(null, "", address);
  return dispatchEvent(new Event("popstate"));
}"""


def body(source, name):
    function = next(node for node in ast.parse(source).body if getattr(node, "name", "") == name)
    return [*map(ast.dump, function.body)]


def as_fields(workload, part=WHOLE, library="numba"):
    return dict(
        size=workload.nbytes / 1024,
        unit="KiB",
        direction=workload.direction,
        transfers=workload.transfers,
        rereads=workload.re_reads,
        share=100 * part.share,
        access="scattered" if part.scattered else "rows",
        library=library,
    )


def try_each(page, workloads):
    """As text, since Playwright is slow to carry thousands of small values."""
    return json.loads(page.evaluate(TRY_EACH, json.dumps(workloads)))


def values(page):
    return page.evaluate("Object.fromEntries(new FormData(document.getElementById('chooser')))")


def advice(page):
    return page.locator("#choice").inner_text()


def address_bar(page):
    """`page.url`, reloading and going back all lag behind a script that changes the address."""
    address = page.evaluate("location.href")
    page.wait_for_url(lambda url: url == address)
    return address


@pytest.fixture(scope="module")
def page(browser):
    """It stays on the form from test to test, since this is the slowest page to load."""
    with browser.new_context() as context:
        yield context.new_page()


@pytest.fixture(scope="module")
def address(base):
    return f"{base}{PAGE}.html"


@pytest.fixture(autouse=True)
def no_script_fails(request):
    errors = []
    page = request.getfixturevalue("new_page" if "new_page" in request.fixturenames else "page")

    def note(error):
        errors.append(error)

    page.on("pageerror", note)
    yield
    page.remove_listener("pageerror", note)
    assert errors == []


def open_form(page, address):
    if not page.evaluate(START_AGAIN, address):
        page.goto(address)
    address_bar(page)


@pytest.fixture
def form(page, address):
    open_form(page, address)

    def fill(**fields):
        for name, value in fields.items():
            field = page.locator(f"#chooser [name={name}]")
            is_list = name in ("library", "unit", "direction", "access", "machine")
            (field.select_option if is_list else field.fill)(str(value))
        rows = page.locator("#choice tbody tr").evaluate_all(
            "rows => rows.map(r => ({...r.dataset}))"
        )
        return {row["strategy"]: float(row["seconds"]) for row in rows}

    return fill


@pytest.fixture(scope="module")
def sweep(page, address):
    """Gives each of many workloads on a machine, with what the form says of it."""
    parts = [Part(), Part(1 / 2), Part(1 / 64), Part(1 / 64, True), Part(1 / 2, True)]
    sizes = [2**10, 2**16, 2**18, 2**20, 3 * 2**22, 2**30, 70 * 2**30, 100 * 2**30]
    workloads = itertools.product(sizes, DIRECTIONS, [1, 100], [0, 1])
    cases = [*itertools.product(itertools.starmap(Workload, workloads), parts, LIBRARIES)]

    @functools.cache
    def run(machine):
        open_form(page, address)
        shown = try_each(page, [as_fields(*case) | {"machine": machine} for case in cases])
        return [*zip(cases, shown, strict=True)]

    return lambda result: run(result.file.slug)


# --- The predictions ---


@on_each_machine
def test_the_form_predicts_what_was_checked_and_shows_the_code_that_was_timed(page, form, result):
    form(machine=result.file.label)
    timed = runpy.run_path(str(SCRIPT))["STRATEGIES"]
    cases = Chooser(result.figures).cases()
    every = try_each(page, [as_fields(case.workload) for case in cases])
    for case, shown in zip(cases, every, strict=True):
        assert {k: float(v) for k, v in shown["seconds"].items()} == pytest.approx(case.predicted)
        assert shown["text"].startswith(TITLES[case.pick])
        name = timed[case.pick][case.workload.direction].__name__
        code = page.locator(f"#{shown['listing']} pre code").text_content()
        assert body(code, name) == body(SOURCES["numba"], name)


@on_each_machine
def test_the_form_and_python_agree_on_every_kind_of_workload(sweep, result):
    steps, room = curves(result.figures.profile), Room.on(result.figures.machine)
    chooser = Chooser(result.figures)
    for (workload, part, library), shown in sweep(result):
        expected = {
            name: seconds if room.allows(name, workload.nbytes) else float("inf")
            for name, seconds in predict(steps, workload, part, library).items()
        }
        assert {k: float(v) for k, v in shown["seconds"].items()} == pytest.approx(expected)
        winner = chooser.winner(*workload, *part, library)
        listing = None if winner == "pieces" else f"{library}-{winner}-{workload.direction}"
        assert shown["listing"] == listing


def test_a_sparse_read_is_mapped_unless_it_is_scattered_and_has_its_own_accuracy(page, form):
    form(size=256, transfers=10, rereads=1)
    assert not advice(page).startswith(TITLES["map"])
    assert "predictions for whole arrays" in advice(page)
    form(share=10)
    assert advice(page).startswith(TITLES["map"])
    assert "predictions for partial or scattered access" in advice(page)
    form(access="scattered")
    assert not advice(page).startswith(TITLES["map"])
    form(access="rows", direction="download")
    assert "A copy overwrites the whole host array" in advice(page)


# --- The code ---


def test_each_library_gets_its_own_code_and_is_told_whose_times_they_are(page, form):
    assert page.locator("[name=library] option").all_inner_texts() == ["PyTorch", "CuPy", "numba"]
    assert "torch.cuda" in page.locator(".strategy:visible").inner_text()
    for library, call in [("cupy", "cupy.cuda"), ("pytorch", "torch.cuda"), ("numba", " cuda.")]:
        form(library=library)
        assert call in page.locator(".strategy:visible code").inner_text()
        said = f"measured through numba, not {LIBRARIES[library]}" in advice(page)
        assert said == (library != "numba")


@pytest.mark.parametrize("library", LIBRARIES)
def test_each_listing_is_code_that_a_gpu_runs_and_imports_what_it_uses(page, form, library):
    listings = page.locator(f".strategy[id^={library}] pre code").all_text_contents()
    assert len(listings) == 2 * len(TITLES)
    for code in listings:
        *imports, function = ast.parse(code).body
        assert body(code, function.name) == body(SOURCES[library], function.name)
        names = [node for node in ast.walk(function) if isinstance(node, ast.Name)]
        own = {node.id for node in names if isinstance(node.ctx, ast.Store)}
        own |= {"range", *(argument.arg for argument in function.args.args)}
        imported = {alias.name for each in imports for alias in each.names}
        assert {node.id for node in names} - own == imported


@pytest.mark.parametrize("library", ["pytorch", "cupy"])
def test_a_listing_says_whether_it_has_run(page, form, library):
    note = where_it_ran(block_id(f"docs/{PAGE}.md", SOURCES[library]), BOOK)
    form(library=library)
    byline = page.locator(".strategy:visible .byline").inner_text()
    assert byline.endswith(note)


def test_a_listing_names_all_that_it_needs(page, form):
    for library, way in itertools.product(LIBRARIES, DIRECTIONS):
        links = page.locator(f"#{library}-threads-{way} .byline a").all_text_contents()
        assert links[:2] == ["transfer.py", "transfer.c"]
        needs = page.locator(f"#{library}-map-{way} .byline").text_content()
        assert ("numba-cuda" in needs) == (library != "numba")


# --- The address ---


def test_a_result_can_be_shared_and_reloaded(page, form, address):
    page.reload()
    assert address_bar(page) == address
    machine = RESULTS[-1].file
    fields = dict(library="cupy", size="1.5", unit="GiB", direction="download", transfers="7")
    fields |= dict(rereads="3", share="0.5", access="scattered", machine=machine.slug)
    form(**fields)
    link, said = address_bar(page), advice(page)
    assert dict(parse_qsl(urlsplit(link).query)) == fields == values(page)
    assert not fields.keys() & {"q", "h"}  # the search's
    page.reload()
    other = page.context.new_page()
    other.goto(link)
    for each in (page, other):
        assert (values(each), advice(each)) == (fields, said)
        assert each.locator(".strategy:visible").get_attribute("id").startswith("cupy")
    other.close()


def test_a_link_names_its_machine_whatever_the_order_or_the_case(page, address):
    for result in RESULTS:
        page.goto(f"{address}?machine={result.file.slug.upper()}")
        assert page.locator("[name=machine] :checked").inner_text() == result.file.label
        assert not page.locator("#choice .notice").is_visible()


def test_the_rest_of_the_address_and_the_back_button_are_left_alone(new_page, address):
    new_page.goto(f"{address}?h=pin&from=mail&size=3#what-to-do")
    entries = new_page.evaluate("history.length")
    new_page.locator("[name=size]").fill("4")
    assert re.search(r"\?h=pin&from=mail&size=4&.*#what-to-do$", address_bar(new_page))
    assert new_page.evaluate("history.length") == entries
    new_page.evaluate("location.hash = 'why'")
    new_page.locator("[name=size]").fill("5")
    assert re.search(r"&size=5&.*#why$", address_bar(new_page))
    new_page.go_back()
    new_page.wait_for_function("document.getElementById('chooser').elements.size.value === '4'")


def test_a_value_that_a_link_cannot_give_is_named_with_what_replaced_it(page, form, address):
    usual = values(page)
    query = f"machine=1&library=&unit=MB&size=lots&transfers=1e999&access=<b>{500 * 'x'}&rereads=5"
    page.goto(f"{address}?{query}")
    notice, first = page.locator("#choice [role=alert]").inner_text(), RESULTS[0].file.label
    for words in [
        f"Machine: “1” in the link is not in the list, so the form uses “{first}”.",
        "Library: “” in the link is not in the list",
        "Unit: “MB” in the link is not in the list",
        "Size of the array: “lots” in the link is not a number, so the form uses “64”.",
        "Transfers: “1e999” in the link is not a number",
        f"Access: “<b>{37 * 'x'}…” in the link",
    ]:
        assert words in notice
    assert values(page) == usual | {"rereads": "5"}
    form(size=1)
    assert not page.locator("#choice .notice").is_visible()


# --- Senseless workloads ---


def test_a_senseless_workload_gets_a_reason_and_no_advice(page, form):
    usual = values(page)
    for fields, words in [
        (dict(size=""), "Size of the array:"),
        (dict(size=-1), "Size of the array: It must be at least one byte"),
        (dict(transfers=0), "Transfers:"),
        (dict(transfers=1.5), "Transfers:"),
        (dict(rereads=-1), "Re-reads of each:"),
        (dict(share=0), "Share touched (%): It must be more than 0"),
        (dict(share=101), "Share touched (%):"),
        (dict(size=9000, unit="GiB"), "does not fit in the chosen machine's RAM"),
    ]:
        assert form(**fields) == {}
        assert words in advice(page)
        assert not page.locator(".strategy:visible").count()
        assert form(**{name: usual[name] for name in fields})


def test_so_does_one_from_a_link(page, form, address):
    page.goto(f"{address}?size=")
    assert advice(page).startswith("Size of the array:")
    assert form(size=1, transfers=0) == {}
    assert advice(page).startswith("Transfers:")


@pytest.mark.parametrize(("unit", "scale"), [("KiB", 2**10), ("MiB", 2**20), ("GiB", 2**30)])
def test_the_size_is_limited_in_bytes_whatever_the_unit(form, unit, scale):
    ram = RESULTS[0].figures.machine.ram_bytes
    accepted = [bool(form(unit=unit, size=size / scale)) for size in (0.5, 1, ram, ram + 1)]
    assert accepted == [False, True, True, False]


def test_it_works_by_keyboard_alone(page, form):
    page.locator("#chooser [name=library]").focus()
    keys = "End Tab 1 Tab Tab ArrowDown Tab 1 Tab 0 Tab 5 Enter Tab ArrowDown Tab ArrowDown"
    for key in keys.split():
        page.keyboard.press(key)
    second = BOOK.record_files[1]
    expected = Chooser(Figures.of(second.record)).winner(2**20, "download", 1, 0, 0.05, True)
    assert page.locator(".strategy:visible").get_attribute("id") == f"numba-{expected}-download"
    assert values(page).items() >= dict(share="5", access="scattered", machine=second.slug).items()


# --- The advice, beside the other pages' ---


@on_each_machine
def test_the_winner_links_to_its_page_and_any_disagreement_with_one_is_explained(sweep, result):
    pages = dict(plain="when-not-to-pin", pin="pin-existing-array", map="zero-copy-vs-copy")
    pages |= dict(upload="fast-upload", download="slow-download")
    machine, met = result.figures.machine, set()
    for ((nbytes, way, transfers, re_reads), part, library), shown in sweep(result):
        if not shown["listing"]:
            continue
        winner, text = shown["listing"].split("-")[1], shown["text"]
        assert shown["page"] == f"{pages[way if winner == 'threads' else winner]}.html"
        pins, tiny = winner in ("pin", "map"), winner == "threads" and nbytes < 2**18
        assert not (pins and nbytes > machine.ram_bytes / 2)
        assert not (tiny and library != "numba")
        in_rows, could_pin = not part.scattered, nbytes <= machine.ram_bytes / 2
        read = part.share * (1 + re_reads)
        for words, is_due in {
            "not meant for arrays this small": tiny,
            "best left pageable": pins and nbytes <= 2**20,
            "not be a memory-mapped file": pins,
            "when kernels read more bytes": winner == "map" and in_rows and read > 1,
            "Scattered access to mapped memory is slow": winner == "map" and not in_rows,
            "wins for partial reads": winner != "map" and in_rows and read < 1 and could_pin,
            "over dozens of transfers": not pins and transfers == 100 and could_pin,
            "over half of the RAM": not could_pin,
            "A new one is much slower": way == "download",
        }.items():
            assert words in text or not is_due, (words, nbytes, way, transfers, re_reads, part)
            met |= {words} if is_due else set()
    assert len(met) == 9


def test_every_link_in_the_advice_leads_somewhere(site):
    script = (site / "assets/chooser-advice.js").read_text()
    links = set(re.findall(r'\]\(([^)]+)\)|"([\w-]+\.html)"', script))
    assert len(links) > 15
    for link in map("".join, links):
        file, _, anchor = link.partition("#")
        html = (site / "questions" / (file or "pin-copy-or-map.html")).read_text()
        assert not anchor or f'id="{anchor}"' in html, link


def test_the_winners_link_opens_its_page_and_back_restores_the_result(page, form):
    form(direction="download", transfers=1)
    said = advice(page)
    page.locator("#choice [role=status] a").click()
    page.wait_for_url("**/questions/slow-download.html")
    page.go_back()
    assert advice(page) == said


def test_an_array_too_large_to_copy_or_to_pin_goes_in_pieces(page, form):
    form(machine="H100", size=100, unit="GiB")
    assert advice(page).startswith("Copy it in pieces")
    assert advice(page).count("too large for the GPU") == 4
    assert advice(page).count("too much to pin") == 1
    assert not page.locator(".strategy:visible, #choice .winner").count()


def test_an_array_too_large_only_for_the_gpu_is_mapped(new_page, address):
    shrink = """const parse = JSON.parse;
    JSON.parse = (...given) => {
      const data = parse(...given);
      data?.machines?.forEach(({ room }) => { room.copy = 2 ** 33; });
      return data;
    };"""  # no shipped GPU has less than half of its host's RAM
    new_page.add_init_script(shrink)
    new_page.goto(f"{address}?size=20&unit=GiB")
    assert advice(new_page).startswith(TITLES["map"])
    assert "Only mapping can take this array whole" in advice(new_page)
    assert "extrapolated" in advice(new_page)
