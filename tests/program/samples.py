"""Small programs, and ways to look inside them, for the tests of programs and commands."""

import json

import numpy as np

from wgtorch import Builder
from wgtorch.program.model import Source, Tensor


def random(*shape, seed=0, dtype="float32"):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def convolution(builder, x, weight, bias=None, *, transposed=False, groups=1, **named):
    sides = len(x.shape) - 2
    bias = None if bias is None else builder.constant(bias)
    window = ([1] * sides, [1] * sides, [1] * sides, transposed, [0] * sides, groups)
    weight = builder.constant(weight)
    return builder.call("aten.convolution.default", x, weight, bias, *window, **named)


def network(seed=0, dtype="float32"):
    """Every kind of value: constants, pooled tensors, scalars, lists, tensorlists and a null."""
    builder = Builder()
    image = builder.input("image", (1, 3, 6, 6), dtype)
    weight = random(4, 3, 3, 3, seed=seed, dtype=dtype)
    x = convolution(builder, image, weight, source=Source("stem", ("conv",), "net.py:7"))
    x = builder.call("aten.clamp.default", x, -1.5, float("inf"))
    left, right = builder.call("aten.split_with_sizes_copy.default", x, [1, 3], 1)
    x = builder.call("aten.cat.default", [right, left], 1)
    x = builder.call("aten.mean.dim", x, [2, 3], False)
    weight = builder.constant(random(4, 3, seed=seed + 1, dtype=dtype))
    scores = builder.call("aten.mm.default", x, weight)
    return builder.build({"scores": scores}, structure=0, metadata={"labels": ["a", "b", "c"]})


def doubling(shape, dtype="float32", **named):
    builder = Builder()
    x = builder.input("x", shape, dtype)
    return builder.build({"y": builder.call("aten.add.Tensor", x, x)}, **named)


def deep(calls):
    """Residual layers, no two alike, so that nothing is saved by a cache."""
    builder = Builder()
    x = builder.input("x", (4, 8))
    for layer in range(calls // 4):
        y = builder.call("aten.mm.default", x, builder.constant(random(8, 8, seed=layer) / 8))
        y = builder.call("aten.clamp.default", y, -1.0 - layer, 1.0 + layer)
        y = builder.call("aten.mul.Tensor", y, 1 / (layer + 2))
        x = builder.call("aten.add.Tensor", x, y, 1 / (layer + 1))
    return builder.build([x])


def constants(program):
    return [e.data for e in program.values if isinstance(e, Tensor) and e.data is not None]


def weights_of(program):
    return b"".join(data.tobytes() for data in constants(program))


def edit(path, change):
    """Rewrite a program's JSON after `change(document)`."""
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))
    return path
