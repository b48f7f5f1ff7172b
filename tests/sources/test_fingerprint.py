import pytest

from pagelocked.sources.fingerprint import fingerprint_cpp, fingerprint_python

SOURCE = '''"""A docstring."""
import os
class A(int, metaclass=type):
    def f(self, a, /, b=0, *c, d=None, **e) -> None:
        """Another."""
        with open(a) as f:
            return [f"{a!r:>{b}} é {b:{d}}" for a in f if not a], 1.5, b"", lambda: ...
if __name__ == "__main__":
    print(1)
'''


def test_the_hash_is_the_same_on_every_python():
    assert fingerprint_python(SOURCE) == "767628f18d6b2260"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("A docstring.", "Other"),
        ("import os", "import  os  # why"),
        ("\n", "\r\n"),
        ("print(1)", "pass"),
    ],
)
def test_comments_docstrings_layout_and_the_footer_do_not_count(old, new):
    assert fingerprint_python(SOURCE.replace(old, new)) == fingerprint_python(SOURCE)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("b=0", "b=False"),
        ("b=0", "b=0.0"),
        ("d=None", "d"),
        ("é", "e"),
        ("not a", "a"),
        ("==", "!="),
    ],
)
def test_any_other_change_does(old, new):
    assert fingerprint_python(SOURCE.replace(old, new)) != fingerprint_python(SOURCE)


def test_cpp_ignores_comments_and_layout_but_not_strings():
    original = fingerprint_cpp('f("a // b", x + +y); // one')
    assert original == fingerprint_cpp('/* two */ f( "a // b",\r\n x+ +y );')
    assert original != fingerprint_cpp('f("a // c", x + +y);')
    assert original != fingerprint_cpp('f("a // b", x ++y);')
