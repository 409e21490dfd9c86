"""Sizes against plain integers: whatever is said of a size holds at every one of its values."""

import itertools
import operator
import pickle
import random

import pytest

from wgtorch.errors import WgtorchError
from wgtorch.ops.core import size_text
from wgtorch.ops.core.polynomials import Symbol
from wgtorch.ops.core.sizes import Size, largest, maximum, minimum, smallest, surely, value_at
from wgtorch.runtime.compiler.size_table import SizeTable

SYMBOLS = (Symbol("a", 1, 19, 7), Symbol("b", 3, 14, 3))
POINTS = [{"a": a, "b": b} for a, b in itertools.product(range(1, 20), range(3, 15))]
OPERATIONS = [
    *((each, each) for each in (operator.add, operator.sub, operator.mul)),
    *((each, each) for each in (operator.floordiv, operator.floordiv, operator.mod)),
    (minimum, min),
    (maximum, max),
]
a, b = map(Size.of, SYMBOLS)


def draw(generator, depth):
    """A size, and its value at each point, worked out apart."""
    if depth == 0:
        leaf = generator.choice(["a", "b", "a", "b", 1, 2, 3, 4, 8, -5])
        return {"a": a, "b": b}.get(leaf, leaf), [point.get(leaf, leaf) for point in POINTS]
    left, lefts = draw(generator, depth - 1)
    right, rights = draw(generator, generator.randrange(depth))
    on_sizes, on_numbers = generator.choice(OPERATIONS)
    if on_numbers in (operator.floordiv, operator.mod) and min(rights) <= 0:
        return left, lefts
    return on_sizes(left, right), list(map(on_numbers, lefts, rights))


@pytest.mark.parametrize("seed", range(12))
def test_sizes_agree_with_integers(seed):
    generator, read = random.Random(seed), size_text.reader(SYMBOLS)
    for _ in range(15):
        (size, values), (other, others) = draw(generator, 4), draw(generator, 2)
        assert [value_at(size, point) for point in POINTS] == values
        assert (smallest(size), largest(size)) == (min(values), max(values))
        assert isinstance(size, int) == (len(set(values)) == 1)
        assert (size == other) == (values == others)
        assert surely(size <= other) == all(map(operator.le, values, others))
        assert read(repr(size)) == size == pickle.loads(pickle.dumps(size))
        table = SizeTable(SYMBOLS)
        row = table.row(size)
        assert [table.evaluate(point.values())[row] for point in POINTS] == values


def test_strides_in_a_row_make_one_quotient():
    side = Size.of(Symbol("side", 32, 1024, 224))
    for _ in range(5):
        side = (side + 2 - 3) // 2 + 1
    assert repr(side) == "(side + 31)//32"


def test_equal_sizes_of_different_form_are_one_key():
    assert {a // 2 + (a + 1) // 2: "found"}[a] == "found"


def test_a_comparison_that_changes_says_where():
    with pytest.raises(WgtorchError, match=r"`a` >= 5 holds at the example's size but not at a=4"):
        assert a > 4


@pytest.mark.parametrize("use", [range, float, int, lambda n: n / 2, lambda n: n * 0.5])
def test_a_size_is_never_taken_for_a_number(use):
    with pytest.raises(WgtorchError, match="varies"):
        use(a)


@pytest.mark.parametrize(
    "text",
    [
        "c",
        "a**2",
        "a/2",
        "1.5",
        "True",
        "a//0",
        "a//(a - 3)",
        "f(a)",
        "",
        "-" * 5000,
        "a*" * 9 + "a",
    ],
)
def test_text_that_is_no_size_is_refused(text):
    with pytest.raises(WgtorchError):
        size_text.reader(SYMBOLS)(text)
