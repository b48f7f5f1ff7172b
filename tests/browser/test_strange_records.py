"""The real site, built with other people's records: partial, odd, unfriendly and many."""

import html
import re

import pytest
from support import ROOT, fullest_record, machine, made_up_profile, made_up_run, run_here, saved

from pagelocked.records import storage
from pagelocked.records.schema import FORMAT, Link, Record
from pagelocked.sources.project import Project

pytestmark = pytest.mark.xdist_group("real builds")  # they share their charts

NASTY = '../../</script><b x="1">{{ 7*7 }}$\\x$ *a* [l](x.md)|`cc`\x1b[2J\n--8<-- "mkdocs.yml"'


def unfriendly():
    """A real record, with that text wherever a record may hold any."""
    record = fullest_record()
    record.machine = machine(label=NASTY, gpu=NASTY, cpu=NASTY, huge_pages=NASTY)
    record.profile.versions |= {NASTY: NASTY, "driver": NASTY}
    for result in record.examples.values():
        for run in result.runs:
            run.facts |= {name: NASTY for name, value in run.facts.items() if type(value) is str}
    for run in record.profile.runs:
        run.facts["GPU's node"] = NASTY
    record.examples[NASTY] = record.examples["uva"]
    record.snippets["pin"].versions["driver"] = NASTY
    return record


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("strange")
    failed = made_up_profile(machine(label="W" * 70))
    failed.profile.outcome, failed.profile.reason = "failed", NASTY
    records = [
        unfriendly(),
        made_up_profile(
            machine(label="Orin", integrated=True, link=None, gpu_bytes=2**31), size=2**24
        ),
        Record(FORMAT, machine(label="\u200b", link=Link(0, 0, 0, 0), ram_bytes=None, cores=0)),
        failed,
    ]
    files = [saved(record, folder / f"{index}.json") for index, record in enumerate(records)]
    options = [part for file in files for part in ("--record", file)]
    done = run_here("build", *options, cwd=folder)
    assert (done.returncode, len(done.stdout.splitlines())) == (0, 1), done.stdout
    return folder / "site"


def test_text_stays_text_on_every_page(new_page, built):
    errors = []
    new_page.on("pageerror", errors.append)
    for path in built.rglob("*.html"):
        assert not re.search(
            r"<b x=|<em>a</em>|\bx\.html|<code>cc</code>|site_name|\x1b", path.read_text()
        ), path
    for name in ["questions/pin-copy-or-map", "notebooks/break-even", "machines", "your-machine"]:
        new_page.goto(f"{built.as_uri()}/{name}.html")
        assert (
            '</script><b x="1">{{ 7*7 }}$\\x$ *a* [l](x.md)|`cc`'
            in new_page.locator("article").text_content()
        )
    assert errors == []


def test_long_labels_do_not_widen_any_page(page, built):
    page.set_viewport_size({"width": 390, "height": 844})
    for path in set(built.rglob("*.html")) - {built / "404.html"}:
        page.goto(path.as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= 390, path.name


def test_text_never_becomes_a_path(built):
    assert sorted(path.name for path in built.parent.iterdir())[4:] == ["site"]
    assert all(
        re.fullmatch(r"[a-z0-9-]+\.(html|md|json|json\.js)", path.name)
        for path in built.glob("machines/*")
    )


def test_the_chooser_offers_the_records_that_have_its_steps(page, built):
    shipped = [storage.load(path).machine.label for path in Project(ROOT).shipped_records()]
    page.goto(f"{built.as_uri()}/questions/pin-copy-or-map.html")
    assert page.locator("[name=machine] option").all_text_contents()[1:] == shipped
    left_out = "for want of a full profile: Orin (yours), Unnamed (yours), WWW"
    assert left_out in page.locator("article").inner_text()


def test_a_profile_alone_gets_a_verdict_and_a_fit(built):
    assert "This GPU shares the CPU" in (built / "machines/orin.html").read_text()
    assert "Orin (yours): register" in html.unescape(
        (built / "notebooks/break-even.html").read_text()
    )


def test_twenty_records_stay_apart_and_readable(page, demo):
    files = [
        demo.write_record(demo.root / f"{n}.json", [made_up_run(mapping=f"no. {n}.")] * 3)
        for n in range(20)
    ]
    done = demo.pagelocked("build", *(part for file in files for part in ("--record", file)))
    assert done.returncode == 0, done.stdout
    assert len(list(demo.root.glob("site/machines/*.html"))) == 21
    page.set_viewport_size({"width": 390, "height": 844})
    page.goto((demo.root / "site/questions/demo.html").as_uri())
    assert page.locator(".claims .chip").all_inner_texts() == [
        "Made-up (yours): holds",
        "19 of yours: holds",
        "Made-up: holds",
    ]
    page.locator(".tabbed-labels").get_by_text("17 more").click()
    page.locator("summary", has_text="Made-up (yours, 20)").click()
    assert "Mapping: no. 19." in page.locator(".tabbed-block:visible").inner_text()
    for name in ("questions/demo", "machines", "your-machine"):
        page.goto((demo.root / f"site/{name}.html").as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
