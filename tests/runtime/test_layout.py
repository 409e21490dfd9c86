import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from wgtorch.ops.core.layout import gather, is_vectorisable
from wgtorch.ops.core.value import Block


def refactored(draw, size):
    shape = []
    for _ in range(draw(st.integers(0, 3))):
        shape.append(draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0])))
        size //= shape[-1]
    return (*shape, size)


@st.composite
def views(draw, kinds=("reshape", "permute", "narrow", "flip", "expand")):
    """A view of a block, and the positions in the block that numpy says it holds."""
    shape = refactored(draw, draw(st.sampled_from([24, 48, 60, 64])))
    value, expected = Block(shape, "int32").whole, np.arange(np.prod(shape)).reshape(shape)
    for kind in draw(st.lists(st.sampled_from(kinds), max_size=6)):
        axis = draw(st.integers(0, value.rank - 1))
        length = value.shape[axis]
        if kind == "reshape":
            shape = refactored(draw, value.size)
            value, expected = value.reshape(shape), expected.reshape(shape)
        elif kind == "permute":
            order = draw(st.permutations(range(value.rank)))
            value, expected = value.permute(order), expected.transpose(order)
        elif kind == "narrow":
            kept = range(draw(st.integers(0, length - 1)), length, draw(st.integers(1, 2)))
            value = value.narrow(axis, kept.start, len(kept), kept.step)
            expected = expected.take(kept, axis)
        elif kind == "flip":
            value, expected = value.narrow(axis, length - 1, length, -1), np.flip(expected, axis)
        else:
            shape = (2, *value.shape)
            value, expected = value.expand(shape), np.broadcast_to(expected, shape)
    return value, expected


def positions(value):
    return gather(np.arange(value.block.size), value.layout)


@settings(max_examples=500, derandomize=True, deadline=None)
@given(views())
def test_views_hold_what_numpy_says(pair):
    value, expected = pair
    np.testing.assert_array_equal(positions(value), expected, strict=True)
    if is_vectorisable(value.layout):
        fours = expected.reshape(-1, 4)
        assert (fours == fours[:, :1] // 4 * 4 + np.arange(4)).all()
    if value.is_whole:
        assert expected.ravel().tolist() == list(range(value.block.size))


@settings(max_examples=200, derandomize=True, deadline=None)
@given(views(kinds=("reshape", "permute")))
def test_aligning_undoes_a_rearrangement(pair):
    value, _ = pair
    assert value.is_rearrangement
    assert positions(value.align(value)).ravel().tolist() == list(range(value.block.size))
