"""Reading and writing by index."""

from tests.operators.harness import Case, bools, floats, given, image, integers, weights

SINGLE = {"precisions": ["float32"]}


def below(length, *shape, **options):
    return integers(*shape, low=0, high=length, **options)


def within(length, *shape):
    return integers(*shape, low=-length, high=length)


READING = [
    Case("embedding", weights(11, 12), below(11, 2, 5)),
    Case("embedding", floats(11, 7), below(11, dtype="int32")),
    Case("embedding", weights(11, 3), below(11, 0), **SINGLE),
    Case("index_select", image(2, 8, 5, 3), 2, below(5, 7, constant=True)),
    Case("index_select", integers(3, 7), -1, below(7), **SINGLE),
    Case("index_select", floats(), 0, given([0]), **SINGLE),
    Case("gather", floats(3, 7, 5), 1, below(7, 2, 11, 3)),
    Case("gather", image(2, 5, 3, 4), 1, below(5, 2, 1, 3, 4), **SINGLE),
    Case("gather", bools(7), 0, below(7), **SINGLE),
    Case("index.Tensor", floats(7, 5), [within(7, 2, 3)]),
    Case("index.Tensor", floats(2, 7, 5, 3), [None, within(7, 4, 1), within(5, 6)]),
    Case("index.Tensor", floats(2, 7, 3, 5), [None, within(7, 4), None, within(5)], **SINGLE),
]

WRITING = [
    # Indices repeat in these, and the last write must win.
    Case("scatter.src", floats(3, 7, 5), 1, below(7, 2, 9, 3), floats(3, 9, 4)),
    Case("scatter.src", floats(301), 0, below(301, 211), floats(211), **SINGLE),
    Case("scatter.src", floats(), 0, given(0), floats(), **SINGLE),
    Case("scatter.value", bools(3, 7), -1, below(7, 3, 2), True, **SINGLE),
    Case("scatter.reduce", floats(3, 7), 0, below(3, 5, 7), floats(5, 7), "multiply", **SINGLE),
    Case("scatter.value_reduce", integers(7), 0, below(7, 9), 2, "add", **SINGLE),
    Case("scatter_add", floats(5, 3), 0, below(5, 131, 3), floats(131, 3)),
    Case("scatter_add", integers(3), 0, below(2, 140_001), integers(140_001), **SINGLE),
    *(
        Case("scatter_reduce.two", floats(3, 11), 1, below(11, 3, 9), floats(3, 9), how, own)
        for how, own in [("sum", False), ("prod", True), ("amax", False), ("amin", True)]
    ),
    *(
        Case("scatter_reduce.two", x(11), 0, below(11, 13), x(13), "mean", own, **SINGLE)
        for x, own in [(floats, False), (integers, True)]
    ),
    Case("index_put", floats(2, 7, 5), [None, given([5, -1, 0])], floats(1, 3, 5)),
    Case("index_put", floats(7, 3, 5), [within(7, 9, 1), None, within(5, 11)], floats(3), True),
    Case("index_put", floats(2, 3, 5, 4), [None, bools(3, 5)], floats(4), **SINGLE),
    Case("index_put", floats(3, 5), [given([True, False, True])], floats(2, 5), True, **SINGLE),
    Case("masked_scatter", floats(3, 53), bools(53), floats(160)),
    Case("slice_scatter", image(2, 8, 5, 3), floats(2, 4, 5, 3), 1, 1, 5),
    Case("slice_scatter", floats(3, 11), floats(3, 3), -1, -9, 2**63 - 1, 3),
    Case("slice_scatter", floats(3, 5), floats(3, 0), 1, 4, 2, **SINGLE),
    Case("select_scatter", floats(3, 5, 7), floats(3, 7), -2, -1),
    Case("diagonal_scatter", floats(3, 5, 7), floats(5, 3), 2, 0, 2),
    Case("as_strided_scatter", floats(5, 7), floats(3, 2), [3, 2], [9, 2], 4),
    Case("col2im", floats(2, 12, 16), [7, 5], [3, 2], [1, 2], [1, 2], [2, 2]),
]

PADDING = [
    case
    for mode in ("reflection", "replication")
    for case in (
        Case(f"{mode}_pad1d", floats(2, 1, 7), [6, -2], **SINGLE),
        Case(f"{mode}_pad2d", image(2, 5, 4, 7), [1, 3, 2, 0]),
        Case(f"{mode}_pad3d", integers(3, 3, 4, 5), [-1, 2, 0, 1, 2, 1], **SINGLE),
    )
]

CASES = READING + WRITING + PADDING
