"""Small networks with one of everything that verification has to see through."""

import functools
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import wgtorch
from wgtorch.program.model import List, Scalar


class Fn(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, 2, 1, bias=False)
        self.norm = nn.BatchNorm2d(8, eps=1e-2)
        self.depthwise = nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.squeeze = nn.Conv2d(8, 8, 1)
        self.project = nn.Conv2d(8, 8, 1)
        self.down = nn.Conv2d(16, 12, 2, 4)
        self.head = nn.Linear(48, 5)
        with torch.no_grad():
            self.norm.running_mean.normal_(0, 0.3)
            self.norm.running_var.uniform_(0.05, 0.5)
            self.norm.bias.normal_(0, 0.3)
            self.depthwise.weight *= 4

    def forward(self, x):
        x = self.norm(self.stem(x)).relu()
        y = F.relu6(self.depthwise(x))
        y = y * self.squeeze(y.mean((2, 3), keepdim=True)).sigmoid()
        y = F.hardswish(self.project(y) + x)
        y = torch.cat([y, F.max_pool2d(y, 3, 1, 1)], 1)
        return self.head(F.silu(self.down(y)).flatten(1))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 16)
        self.norm = nn.LayerNorm(16)
        self.qkv = nn.Linear(16, 48)
        self.out = nn.Linear(16, 16)
        self.up = nn.Linear(16, 40)
        self.down = nn.Linear(40, 16)
        self.head = nn.Linear(16, 7)
        nn.init.normal_(self.norm.weight, 1, 0.2)
        nn.init.normal_(self.qkv.weight, 0, 0.3)

    def forward(self, ids):
        x = self.embed(ids)
        q, k, v = self.qkv(self.norm(x)).view(1, 7, 3, 2, 8).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).reshape(1, 7, 16))
        x = x + self.down(F.gelu(self.up(x)))
        return self.head(x).softmax(-1)


@dataclass(frozen=True)
class Subject:
    module: nn.Module
    inputs: tuple
    program: wgtorch.Program

    def find(self, name):
        """The position of the first call from this module, or else of this operator."""
        chain = self.program.chain
        modules = [position for position, call in enumerate(chain) if call.source.module == name]
        return (modules or [p for p, call in enumerate(chain) if name in call.name])[0]


def subject(name, precision="fp32"):
    return _subject(name, precision)


@functools.cache
def _subject(name, precision):
    if precision == "fp16":
        wide = subject(name)
        return replace(wide, program=wgtorch.to_float16(wide.program, [wide.inputs]))
    torch.manual_seed(0)
    module = {"cnn": Cnn, "transformer": Transformer}[name]().eval()
    inputs = (torch.randn(1, 3, 16, 16) if name == "cnn" else torch.randint(50, (1, 7)),)
    return Subject(module, inputs, wgtorch.export(module, inputs))


def with_argument(program, position, slot, change):
    """The program with one argument of one call replaced by a number, a list or `change(array)`."""
    call = program.chain[position]
    if callable(change):
        old = program.tensor(call.args[slot])
        entry = replace(old, data=np.asarray(change(old.data.astype("float32")), old.dtype))
    else:
        entry = List(tuple(change)) if isinstance(change, list) else Scalar(change)
    args = (*call.args[:slot], len(program.values), *call.args[slot + 1 :])
    return with_call(replace(program, values=(*program.values, entry)), position, args=args)


def with_call(program, position, **changes):
    chain = list(program.chain)
    chain[position] = replace(chain[position], **changes)
    return replace(program, chain=tuple(chain))


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, "float64"), np.asarray(expected, "float64")
    return np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1)


def build(function, *inputs):
    """A program from `function(call, *refs)`. `call` takes names like `relu` and `add.Tensor`."""
    builder = wgtorch.Builder()
    refs = [builder.input(f"x{n}", x.shape, x.dtype.name) for n, x in enumerate(inputs)]

    def call(name, *args, **options):
        args = [builder.constant(a) if isinstance(a, np.ndarray) else a for a in args]
        name = name if "." in name else f"{name}.default"
        return builder.call(f"aten.{name}", *args, **options)

    outputs = function(call, *refs)
    return builder.build(outputs if isinstance(outputs, tuple | list) else [outputs])
