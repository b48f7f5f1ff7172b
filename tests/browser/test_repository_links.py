"""Links to the code, whose address only the build's environment knows."""

import pytest

ADDRESS = "https://github.com/example/book"
HOME = "# Home\n\n{% if repository %}Run `git clone {{ repository }}`.{% endif %}\n"


@pytest.mark.parametrize("given", [ADDRESS, f"{ADDRESS}/", f"{ADDRESS}.git"])
def test_an_address_gives_links_and_no_request(new_page, demo, monkeypatch, given):
    monkeypatch.setenv("REPO_URL", given)
    (demo.root / "docs/index.md").write_text(HOME)
    assert demo.faults() == []
    assert f"git clone {ADDRESS}<" in demo.built("index.html")
    assert 'rel="edit"' not in demo.built("machines.html")  # it has no file to edit
    requests = []
    new_page.route("https://**", lambda route: (requests.append(route.request.url), route.abort()))
    new_page.goto((demo.root / "site/questions/demo.html").as_uri(), wait_until="networkidle")
    assert new_page.get_by_role("link", name="Get the code").get_attribute("href") == ADDRESS
    edit = new_page.locator("[rel=edit]").get_attribute("href")
    assert edit == f"{ADDRESS}/edit/main/docs/questions/demo.md"
    assert requests == []


def test_without_an_address_none_is_invented(demo, monkeypatch):
    monkeypatch.delenv("REPO_URL", raising=False)
    (demo.root / "docs/index.md").write_text(HOME)
    assert demo.faults() == []
    home = demo.built("index.html")
    assert [part for part in ("git clone", "Get the code", 'rel="edit"') if part in home] == []


@pytest.mark.parametrize("given", ["https://me:secret@example.com/book", "https://example.com/a`b"])
def test_an_address_that_must_not_be_published_is_refused(demo, monkeypatch, given):
    monkeypatch.setenv("REPO_URL", given)
    (fault,) = demo.faults()
    assert "REPO_URL must be" in fault
    assert given not in fault
