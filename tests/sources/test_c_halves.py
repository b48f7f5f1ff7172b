"""What a change to a snippet's C half outdates."""

import pytest

from pagelocked.sources.fingerprint import fingerprint_c, fingerprint_file
from pagelocked.sources.gpu_checks import gpu_checks
from pagelocked.sources.scripts import Example, Profile


@pytest.fixture
def half(demo):
    demo.add_snippet()
    return demo.add_c_half()


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("#define A 1\n-1", "#define A 1 -1"),
        ("#define A \\\nint x;", "#define A\nint x;"),
        ("#define A /*\n*/ int x;", "#define A /**/\nint x;"),
        ("#if A\n-1\n#endif", "#if A -1\n#endif"),
        ("#define F(x) (x)", "#define F (x) (x)"),
        ("#define F(x) x", "#define F/**/(x) x"),
        ("#define F(a, b) a ## b", "#define F(a, b) a # #b"),
        ("// why\nx++;", "// why \\\nx++;"),
        ("in\\\nt", "in\nt"),
        ("#error can't\nf(\"'//\", 1);", "#error can't\nf(\"'//\", 2);"),
        ('f(\'"\', "// 1");', 'f(\'"\', "// 2");'),
        ('f("a b");', 'f("a  b");'),
        ('L"a"', 'L "a"'),
        ("a++ + b", "a + ++b"),
        ("a += b", "a + = b"),
        ("1e+5", "1e + 5"),
    ],
)
def test_in_c_layout_that_has_a_meaning_counts(one, other):
    assert fingerprint_c(one) != fingerprint_c(other)


def test_in_c_comments_and_other_layout_do_not():
    assert fingerprint_c("#define F(x) (x+1)\nint f(int*a){return a[0]>>1;}") == fingerprint_c(
        "/* It's\n#1 */\n  # define F( x ) \\\r\n (x + 1) // it's\r\n\n"
        "int\nf(int *a) {\n  return a[0] >> 1;\n}\n"
    )


def test_a_change_outdates_all_that_covers_the_python_half_and_a_comment_nothing(demo, half):
    demo.script.write_text("import speed_up")
    (demo.root / "README.md").write_text(
        "<!--pytest.mark.gpu-->\n```python\nimport speed_up\n```\n"
    )
    (demo.root / "tests/gpu/test_scripts.py").write_text('RUNS = "examples/*.py"')
    (profile := half.with_name("a_profile.py")).write_text("import speed_up")
    twin = demo.add_twin()

    def fingerprints():
        scripts = Example(demo.script).fingerprint, Profile(profile).fingerprint
        files = map(fingerprint_file, [half.with_suffix(".py"), twin])
        return [*scripts, *files, *gpu_checks(demo.root).values()]

    before = fingerprints()
    half.write_text(f"// A comment.\n{half.read_text()}")
    assert fingerprints() == before
    half.write_text(half.read_text().replace("2", "3"))
    assert [old != new for old, new in zip(before, fingerprints(), strict=True)] == [True] * 7


def test_an_include_in_a_comment_counts_for_nothing(demo, half):
    twin = demo.add_twin()
    twin.write_text('/*\n#include "speed_up.c"\n*/')
    before = fingerprint_file(twin)
    half.write_text("int changed;")
    assert fingerprint_file(twin) == before


def test_a_copy_of_a_script_takes_both_halves(demo, half):
    demo.script.write_text("import speed_up")
    assert Example(demo.script).files_beside == [half.with_suffix(".py"), half]
