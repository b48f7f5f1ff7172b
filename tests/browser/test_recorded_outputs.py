"""A notebook's page with a reader's recorded outputs, in a real browser."""

from pathlib import Path

from axe_playwright_python.sync_playwright import Axe
from notebook_book import NotebookBook

AUDIT = Path(__file__).with_name("audit.js").read_text()
MARKUP = '</code></pre><script>alert(1)</script><b x="1">{{ 7*7 }} *a* [l](x.md) &amp; viewbox='
LABEL = "<i>*a*</i>" + "W" * 50


def test_outputs_stay_text_and_fit_a_phone(new_page, demo):
    book = NotebookBook(demo)
    printed = [f"{MARKUP}\n  indented\n", "\x1b[2Jcleared\n", "█" * 300]
    book.build(book.record(demo.root / "mine.json", printed, LABEL))
    shown = [each.replace("\x1b", " ") for each in printed]

    new_page.set_viewport_size({"width": 390, "height": 844})
    new_page.add_init_script(f"{Axe().axe_script};\n{AUDIT}")
    new_page.goto((demo.root / "site/notebooks/your-gpu.html").as_uri())
    assert new_page.locator(".result code").all_text_contents() == shown
    captions = new_page.locator(".result .byline").all_text_contents()
    assert captions == [f"Output on {LABEL} (yours), 2026-03-04"] * 3
    assert new_page.locator("article :is(b, i, em, script)").count() == 0
    assert new_page.evaluate("document.documentElement.scrollWidth") <= 390
    new_page.locator(".result code[tabindex]").last.wait_for()  # so that a keyboard can scroll it
    assert new_page.evaluate("audit()") == []

    assert book.printed_in_download() == shown
    new_page.set_content(book.download().cells[2].source)
    assert LABEL in new_page.locator("p").text_content()
