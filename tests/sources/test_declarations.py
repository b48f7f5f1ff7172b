"""What scripts, tests and pages declare. Their layout, and words in their text, decide nothing."""

import pytest

from pagelocked.errors import PagelockedError
from pagelocked.sources.gpu_checks import gpu_checks
from pagelocked.sources.scripts import Declarations, Example, experiment_lines


@pytest.fixture
def snippet(demo):
    return demo.add_snippet()


@pytest.mark.parametrize(
    "metadata",
    [
        '# tool.pagelocked = { peers = ["torch"], timed = false }',
        "# x = []\n#\n# [tool.pagelocked]\n# timed=false\n# peers = [\n#   'torch',\n# ]",
    ],
)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_inline_metadata_is_read_in_any_layout(demo, metadata, encoding, newline):
    demo.script.write_text(f"# /// script\n{metadata}\n# ///\nx = 1\n", encoding, newline=newline)
    assert Example(demo.script).declared == Declarations(("torch",), timed=False)


def test_words_in_a_script_declare_nothing(demo):
    demo.script.write_text('# timed = false\nRUNS_BESIDE_OTHERS = True\noptional("torch")\n')
    assert Example(demo.script).declared == Declarations((), timed=True)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("tool.pagelocked.timd = false", "unknown field `timd`"),
        ("tool.pagelocked.peers = 1", "Expected `array`"),
        ("tool = 1", "Expected `object`"),
        ("[", "line 1"),
    ],
)
def test_bad_metadata_is_refused_by_name(demo, line, cause):
    demo.script.write_text(f"# /// script\n# {line}\n# ///\n")
    with pytest.raises(PagelockedError, match=rf"demo\.py, inline metadata: .*{cause}"):
        _ = Example(demo.script).declared


@pytest.mark.parametrize("comment", ["# --- {} ---", "#{}", "// ---------- {} "])
def test_the_experiment_lies_between_its_markers(demo, comment):
    start, end = map(comment.format, ["The experiment", "Sweeps and bookkeeping"])
    demo.script.write_text(f'"""The experiment"""\n{start}\na = 1\nb = 2\n{end}\nc = 3\n')
    assert experiment_lines(demo.script) == range(3, 5)


@pytest.mark.parametrize(
    ("test", "follows"),
    [
        ("RUNS = (\n    'examples/'\n    'demo.py'\n)", True),
        ('RUNS: str = "examples/*.py"', True),
        ('# "examples/demo.py"\nOTHER = "examples/demo.py"', False),
    ],
)
def test_a_gpu_test_follows_only_the_scripts_that_it_declares(demo, snippet, test, follows):
    (demo.root / "tests/gpu/test_it.py").write_text(test)
    before = gpu_checks(demo.root)
    demo.script.write_text("changed = 1")
    assert (gpu_checks(demo.root) != before) == follows


@pytest.mark.parametrize(
    "line",
    [
        "import speed_up",
        "from speed_up import speed_up",
        "from pagelocked.snippets import speed_up",
        "from pagelocked.snippets.speed_up import speed_up",
    ],
)
def test_a_change_outdates_every_script_test_and_block_that_imports_it(demo, snippet, line):
    demo.script.write_text(f"def measure():\n    {line}\n")
    (demo.root / "README.md").write_text(f"<!--pytest.mark.gpu-->\n```python\n{line}\n```\n")
    (demo.root / "tests/gpu/helper.py").write_text(line)
    (demo.root / "tests/gpu/test_indirect.py").write_text("import helper")

    def fingerprints():
        return {Example(demo.script).fingerprint, *gpu_checks(demo.root).values()}

    before = fingerprints()
    snippet.write_text("changed = 1")
    assert len(before) == 4
    assert not before & fingerprints()


@pytest.mark.parametrize("changed", ["script", "snippet"])
def test_a_change_outdates_the_tests_that_run_the_script(demo, snippet, changed):
    demo.script.write_text("import speed_up")
    (demo.root / "examples/other.py").touch()
    names = {"all": "examples/*.py", "it": "examples/demo.py", "another": "examples/other.py"}
    for test, name in names.items():
        (demo.root / f"tests/gpu/test_{test}.py").write_text(f'RUNS = "{name}"')
    before = gpu_checks(demo.root)
    (demo.script if changed == "script" else snippet).write_text("import speed_up\nchanged = 1")
    kept = {name for name, code in gpu_checks(demo.root).items() if before[name] == code}
    assert [f"tests/gpu/test_{test}.py" in kept for test in names] == [False, False, True]


@pytest.mark.parametrize("value", ['["examples/demo.py"]', '"examples/dmeo.py"', "OTHER"])
def test_a_declaration_that_names_no_script_is_refused(demo, snippet, value):
    (demo.root / "tests/gpu/test_it.py").write_text(f"RUNS = {value}")
    with pytest.raises(PagelockedError, match=r"test_it\.py: RUNS must be"):
        gpu_checks(demo.root)
