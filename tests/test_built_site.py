"""The real site in a real browser: from disk, and served under a sub-path."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import ROOT, machine, made_up_run

from pagelocked.checking.book import Book
from pagelocked.fingerprint import fingerprint_cpp, fingerprint_python, including
from pagelocked.project import Project

BOOK = Book(Project(ROOT))


@pytest.fixture(params=["disk", "sub-path"])
def base(request, site):
    if request.param == "disk":
        yield f"{site.as_uri()}/"
        return
    handler = partial(SimpleHTTPRequestHandler, directory=site.parents[1])
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/sub/path/"
        server.shutdown()


def test_every_page_loads_from_the_site_alone_and_fits_a_phone(page, site, base):
    requests, problems = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", problems.append)
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.set_viewport_size({"width": 390, "height": 844})
    pages = [path for path in site.rglob("*.html") if path.name != "404.html"]
    assert len(pages) > len(BOOK.questions)
    for path in pages:
        page.goto(base + path.relative_to(site).as_posix())
        assert page.evaluate("document.documentElement.scrollWidth") <= 390, path.name
    assert not [url for url in requests if not url.startswith((base, "data:"))]
    assert not problems


def test_search_finds_a_page(page, base):
    page.goto(f"{base}questions/uva.html")
    page.locator(".md-search__input").click()
    page.get_by_text("Type to start searching").wait_for()
    page.keyboard.type("nvmap", delay=30)
    page.locator(".md-search-result__link").first.click()
    page.wait_for_url(f"{base}questions/tegra-caching.html*")


def test_choosing_a_machine_shows_its_numbers(page, demo):
    other = [made_up_run(mapping="elsewhere")] * 3
    demo.write_record(demo.root / "results/other.json", other, machine(label="Other"))
    assert demo.mkdocs().returncode == 0
    page.goto((demo.root / "site/questions/demo.html").as_uri())
    assert "Mapping: anonymous" in page.locator(".tabbed-block:visible").inner_text()
    page.locator(".tabbed-labels").get_by_text("Other").click()
    assert "Mapping: elsewhere" in page.locator(".tabbed-block:visible").inner_text()


def test_the_open_tab_is_one_with_numbers(page, demo):
    runs = [made_up_run()] * 3
    demo.write_record(demo.shipped, runs, fingerprint="0")
    demo.write_record(demo.root / "results/other.json", runs, machine(label="Other"))
    assert demo.mkdocs().returncode == 0
    page.goto((demo.root / "site/questions/demo.html").as_uri())
    assert "Mapping: anonymous" in page.locator(".tabbed-block:visible").inner_text()


@pytest.mark.parametrize("name", BOOK.questions)
def test_the_code_on_a_page_is_the_code_that_was_measured(page, site, name):
    example = BOOK.questions[name].example
    files = [path for path in (example.script, example.twin) if path]
    page.goto(f"{site.as_uri()}/{name.removesuffix('.md')}.html")
    shown = page.locator(".script pre > code").all_text_contents()
    assert shown == [path.read_text() for path in files]
    links = page.locator("a[download]").evaluate_all("links => links.map(link => link.href)")
    assert links == [(site / path.relative_to(ROOT)).as_uri() for path in files]
    assert [(site / path.relative_to(ROOT)).read_text() for path in files] == shown
    for standing in BOOK.shipped_results(name):
        assert (
            including(fingerprint_python(shown[0]), example.snippets) == standing.result.fingerprint
        )
        if example.twin:
            assert fingerprint_cpp(shown[1]) == standing.result.twin.fingerprint


@pytest.mark.parametrize("name", BOOK.snippets)
def test_the_snippet_that_is_shown_and_downloaded_is_the_one_verified(page, site, name):
    snippet = BOOK.snippets[name]
    download = site / "snippets" / snippet.file.name
    page.goto(f"{site.as_uri()}/{name.removesuffix('.md')}.html")
    (shown,) = page.locator(".script pre > code").all_text_contents()
    assert shown == snippet.file.read_text() == download.read_text()
    links = page.locator("a[download]").evaluate_all("links => links.map(link => link.href)")
    assert set(links) == {download.as_uri()}
    page.locator(".script [data-md-type=copy]").wait_for()
    passed = [
        f"verified on {source.label}"
        for source in BOOK.sources
        if (tested := source.record.snippets.get(snippet.file.stem))
        and (tested.outcome, tested.fingerprint) == ("passed", fingerprint_python(shown))
    ]
    assert page.locator(".chip.holds").all_text_contents() == passed


@pytest.mark.parametrize(
    ("name", "block"),
    [("questions/uva", ".script"), ("questions/pin-copy-or-map", ".strategy:visible")],
)
def test_the_copy_button_copies_the_code(page, base, name, block):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.goto(f"{base}{name}.html")
    page.locator(f"{block} [data-md-type=copy]").first.click()
    page.get_by_text("Copied to clipboard").wait_for()
    shown = page.locator(f"{block} code").first.text_content()
    assert page.evaluate("navigator.clipboard.readText()").strip() == shown.strip()


@pytest.mark.parametrize("base", ["sub-path"], indirect=True)  # from disk, a browser shows the file
@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("questions/uva", "examples/uva.py"),
        ("snippets/transfer", "snippets/transfer.py"),
        ("notebooks/your-gpu", "notebooks/your-gpu.ipynb"),
        ("machines/h200", "machines/h200.json"),
    ],
)
def test_a_download_arrives_whole(page, site, base, name, file):
    page.goto(f"{base}{name}.html")
    with page.expect_download() as download:
        page.locator("a[download]").first.click()
    assert download.value.suggested_filename == (site / file).name
    assert download.value.path().read_bytes() == (site / file).read_bytes()
