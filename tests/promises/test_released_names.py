"""A `--name` or an `--input` that worked in a release still does, whatever a module now holds."""

import pytest
from chosen_names import fault_of_inputs, fault_of_name, in_batches
from release_records import RELEASES, read_json

QUICK_WORDS = {"tile", "plan"}


def usable_words(flag):
    for release in RELEASES:
        record = read_json(release / "names.json")
        for op, unusable in record["unusable"][flag].items():
            yield release, op, [x for x in record["words"].split() if x not in unusable.split()]


def case(release, op, words):
    quick = op == "linear" and QUICK_WORDS.intersection(words)
    label = "-".join([release.name, op, *words])
    return pytest.param(op, words, id=label, marks=[] if quick else [pytest.mark.slow])


@pytest.mark.parametrize(
    ("op", "words"),
    [case(release, op, [x]) for release, op, words in usable_words("--name") for x in words],
)
def test_a_name_still_gives_a_working_module(op, words, tmp_path):
    assert fault_of_name(op, *words, tmp_path) is None


@pytest.mark.parametrize(
    ("op", "words"),
    [
        case(release, op, batch)
        for release, op, words in usable_words("--input")
        for batch in in_batches(words)
    ],
)
def test_inputs_still_give_a_working_module(op, words, tmp_path):
    assert fault_of_inputs(op, words, tmp_path) is None
