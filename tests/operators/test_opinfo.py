"""PyTorch's own operator samples: each entry passes, or is refused for its listed reason."""

import pytest

from scripts.sweeps.opinfo import Outcome, check_entry, entries
from scripts.sweeps.opinfo_refused import REFUSED

PARTS = 32


def surprises(outcomes):
    return [outcome.surprise for outcome in outcomes if outcome.surprise]


def test_some_entries_are_as_listed(device):
    table = entries()
    outcomes = [check_entry(name, table[name], device) for name in ("atan2", "rot90", "nextafter")]
    assert surprises(outcomes) == []
    assert [outcome.verdict for outcome in outcomes] == ["passed", "passed", "refused"]
    assert len(table.keys() - REFUSED.keys()) >= 540


@pytest.mark.parametrize(
    ("outcome", "words"),
    [
        (Outcome("add", passed=3, refused=1), "add is refused"),
        (Outcome("add", passed=3, dropped=1), "drops 1 samples, not 0"),
        (Outcome("as_strided.partial_views", passed=3), "drops 0 samples, not 1"),
        (Outcome("svd", passed=3), "no longer refused"),
        (Outcome("svd", refused=3, reason="it draws random numbers"), "but the error is"),
        (Outcome("svd", refused=3, wrong=1, reason="no kernel"), "svd is wrong"),
    ],
)
def test_a_change_either_way_is_noticed(outcome, words):
    assert words in outcome.surprise


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_every_entry_is_as_listed(device, part):
    chosen = sorted(entries().items())[part::PARTS]
    assert surprises(check_entry(name, entry, device) for name, entry in chosen) == []
