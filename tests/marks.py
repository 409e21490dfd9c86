"""What the default suite leaves to `--slow`."""

import functools

import pytest

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def sweep(cases, *quick):
    """Every case's name. Only the `quick` ones are in the default suite."""
    assert set(quick) <= set(cases)
    return [name if name in quick else slow(name) for name in cases]
