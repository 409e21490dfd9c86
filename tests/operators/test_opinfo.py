"""A seeded slice of PyTorch's own operator samples. scripts/opinfo.py runs them all."""

import random

from scripts.opinfo import check_entry, entries, sample_count


def test_no_entry_gives_a_wrong_answer(device):
    table = entries()
    names = random.Random(0).sample(sorted(table), 40)
    quick = [name for name in names if sample_count(table[name]) <= 16]
    outcomes = [check_entry(name, table[name], device) for name in quick]
    assert [outcome for outcome in outcomes if outcome.wrong] == []
    assert sum(outcome.verdict == "passed" for outcome in outcomes) >= 10
