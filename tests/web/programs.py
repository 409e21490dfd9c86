"""Programs written by hand, whose answers can be told at a glance."""

import numpy as np

from tests.operators.variable import size
from wgtorch import Builder


def affine(scale=2.0, dtype="float32", length=6):
    """y = x * scale + [0, 1, 2, ...]"""
    b = Builder()
    scaled = b.call(
        "aten.mul.Tensor", b.input("x", (length,)), b.constant(np.array([scale], dtype))
    )
    return b.build(
        {"y": b.call("aten.add.Tensor", scaled, b.constant(np.arange(length, dtype=dtype)))}
    )


def lookup():
    """The rows of [[0, 1], [2, 3], [4, 5]] that `ids` names, and `ids` + `shift`."""
    b = Builder()
    ids, shift = b.input("ids", (2,), "int64"), b.input("shift", (2,), "uint8")
    table = b.constant(np.arange(6, dtype=np.float32).reshape(3, 2))
    rows = b.call("aten.embedding.default", table, ids)
    return b.build({"rows": rows, "sum": b.call("aten.add.Tensor", ids, shift)})


def counter(dtype="float32"):
    """Adds the rows of [[0], [10], [20]] that `ids` names to a total that starts as [1, 2, 3]."""
    b = Builder()
    total, runs = b.state("total", np.array([1, 2, 3], dtype)), b.state("runs", np.zeros(1, "i8"))
    table = b.constant(np.array([[0], [10], [20]], dtype))
    found = b.call("aten.embedding.default", table, b.input("ids", (1,), "int64"))
    b.update(runs, count := b.call("aten.add.Tensor", runs, 1))
    b.update(
        total, newer := b.call("aten.add.Tensor", total, b.call("aten.sum.dim_IntList", found, [1]))
    )
    return b.build({"total": b.call("aten.mul.Tensor", newer, 1.0), "runs": count})


def rows(dtype="float32", most=40, scale=2):
    """scale * x + y, and the sum of each row of that. They have 1 to 3 rows of 1 to `most`."""
    b, shape = Builder(), (size("batch", 1, 3, 2), size("length", 1, most, 3))
    scaled = b.call("aten.mul.Tensor", b.input("x", shape), b.constant(np.array([scale], dtype)))
    total = b.call("aten.add.Tensor", scaled, b.input("y", shape))
    return b.build({"total": total, "sums": b.call("aten.sum.dim_IntList", total, [1])})


def growing():
    """`past` and `new` joined, and twice `past`, which may be empty. `none` always is."""
    b = Builder()
    past = b.input("past", (size("steps", 1, 9, 3) - 1,))
    new, none = b.input("new", (2 * size("pairs", 1, 4, 1),)), b.input("none", (0,))
    joined = b.call("aten.cat.default", [past, none, new])
    return b.build({"joined": joined, "twice": b.call("aten.mul.Tensor", past, 2.0)})


def mixer(weights, shape=(1, 3, 16, 16), then=None, dtype="float32", metadata=None):
    """Each output channel is a weighted sum of a picture's channels."""
    b = Builder()
    kernel = b.constant(np.array(weights, dtype)[:, :, None, None])
    arguments = None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1
    y = b.call("aten.convolution.default", b.input("image", shape), kernel, *arguments)
    return b.build([then(b, y) if then else y], metadata=metadata)


def classifier(dtype="float32", labels=("red", "green", "blue"), image=None):
    """The logits are four times the mean of red, green and blue, less one."""

    def pool(b, y):
        return b.call("aten.add.Tensor", b.call("aten.mean.dim", y, [2, 3], False), -1.0)

    metadata = {"labels": list(labels), "image": image or {}}
    return mixer(4 * np.eye(3), then=pool, dtype=dtype, metadata=metadata)


def detector(rows, labels=(), **metadata):
    """Always gives these rows of x1, y1, x2, y2 and scores, for a 16 x 16 input."""

    def answer(b, y):
        zero = b.call("aten.mean.dim", y, [1, 2, 3], False)
        return b.call("aten.add.Tensor", b.constant(np.array(rows, np.float32).T[None]), zero)

    return mixer([[0, 0, 0]], then=answer, metadata={"labels": list(labels), **metadata})
