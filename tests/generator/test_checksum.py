import pytest

from kgen.vendor.checksum import checksum

SOURCE = '''\
"""A module.

Its second paragraph."""


def scale(x, *, by=2, to=None):
    # Why it is done, at some length.
    y = call(x, f"{by:>{to}} times", 0)  # And why so.
    return y[1:]
'''


def test_the_checksum_is_the_same_on_every_python():
    assert checksum(SOURCE) == "3b5449f8fc00"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("    ", "\t"),
        ("\n\n\n", "\n"),
        ("A module.\n\n", " A module. "),
        ("call(x, ", "call(\n        x,\n        "),
        ("0)  # And why so.", "0,  #And why so.\n    )"),
        ("done, at", "done,\n    # at"),
        ('f"{by:>{to}} times"', "f'{by:>{to}}' ' times'"),
        ("y[1:]", "(y[1 :])"),
    ],
)
def test_layout_is_ignored(old, new):
    assert old in SOURCE
    assert checksum(SOURCE.replace(old, new)) == checksum(SOURCE)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("by=2", "by=2.0"),
        (", 0)", ", False)"),
        ("y[1:]", "y[:1]"),
        (" times", "  times"),
        ("second", "2nd"),
        ("why so", "why not"),
        ("y[1:]", "y[1:]  # Mine."),
        ("  # And why so.\n    return y[1:]", "\n    return y[1:]  # And why so."),
        ("    return", "return"),
    ],
)
def test_code_and_comments_are_covered(old, new):
    assert checksum(SOURCE.replace(old, new)) != checksum(SOURCE)
