"""Small programs, and an eager evaluation of any program to compare runs with."""

import numpy as np

from wgtorch import Builder
from wgtorch.program.model import Tensor
from wgtorch.reference.evaluation import evaluate


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


class Net(Builder):
    """A builder with short names, and seeded weights."""

    def __init__(self):
        super().__init__()
        self.seeds = iter(range(1, 10_000))

    def weight(self, *shape):
        scale = float(np.prod(shape[1:])) ** -0.5
        return self.constant(noise(*shape, seed=next(self.seeds)) * scale)

    def op(self, name, *arguments):
        return self.call(f"aten.{name}" if "." in name else f"aten.{name}.default", *arguments)

    def conv(self, x, channels, size=1, padding=None):
        weight, bias = self.weight(channels, x.shape[1], size, size), self.weight(channels)
        padding = size // 2 if padding is None else padding
        return self.op("convolution", x, weight, bias, [1], [padding], [1], False, [0], 1)


def affine(shape=(2, 3), dtype="float32"):
    """2x + y"""
    net = Net()
    x, y = net.input("x", shape, dtype), net.input("y", shape, dtype)
    return net.build({"z": net.op("add.Tensor", y, x, 2)})


def long_chain(count=20):
    """Multiplies x by 2 ** count, in `count` dispatches."""
    net = Net()
    x, double = net.input("x", (4, 4)), net.constant(2 * np.eye(4, dtype=np.float32))
    for _ in range(count):
        x = net.op("mm", x, double)
    return net.build([x])


def lookup():
    net = Net()
    table = net.constant(np.arange(12, dtype=np.float32).reshape(3, 4))
    return net.build([net.op("embedding", table, net.input("ids", (2,), "int64"))])


def eager(program, *inputs):
    """Every value of the program, by index."""
    values = {i: v.data for i, v in enumerate(program.values) if isinstance(v, Tensor)}
    values.update(zip(program.input_ids, inputs, strict=True))
    for call in program.chain:
        results = evaluate(call.name, program.arguments(call, values))
        values.update(zip(program.writes(call), results, strict=True))
    return values
