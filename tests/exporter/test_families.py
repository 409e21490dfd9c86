"""The sweep over families notices a change of verdict in either direction."""

import pytest

from scripts.sweeps.families import surprises

BRANCHES = {"verdict": "refused", "reason": "the module has data-dependent control flow"}


@pytest.mark.parametrize(
    ("name", "row", "words"),
    [
        ("bert", BRANCHES, "bert: expected match, got refused"),
        ("bert", {"verdict": "no answer", "reason": "it died"}, "got no answer"),
        ("led", {"verdict": "match"}, "got match"),
        ("led", {"verdict": "refused", "reason": "no kernel"}, "got refused no kernel"),
    ],
)
def test_a_change_either_way_is_noticed(name, row, words):
    as_expected = {"gpt2": {"verdict": "match"}, "fsmt": BRANCHES}
    (found,) = surprises("transformers", {**as_expected, name: row}, whole=False)
    assert words in found
