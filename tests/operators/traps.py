"""Small modules of the kinds that WebGPU runtimes get silently wrong.

Each entry gives (module or function, inputs), and the right answer is eager torch's in float32.
"""

import torch
import torch.nn.functional as F
from torch import nn

randn, tensor = torch.randn, torch.tensor
INF, NAN = float("inf"), float("nan")


def specials():
    return tensor([NAN, INF, -INF, 0.0, -0.0, 1.5, -2, 1e30])


def attention_with_a_hidden_row():
    mask = torch.ones(5, 5, dtype=torch.bool).tril()
    mask[2] = False
    return F.scaled_dot_product_attention, (*randn(3, 1, 2, 5, 8), mask)


def aliased_output(x):
    kept = (x + 1).clone()
    return kept, (x * 2).relu() + 3, kept.view(-1)


def assignments(x, index):
    y = x.clone()
    y[1:, ::2] = 0
    y[0] += y[2]
    y[y > 1] = -1
    y[index, 1] = x[:2, 0]
    return y


def spoiled(module, *shape):
    """One NaN and one infinity, which must reach just the results that depend on them."""
    x = randn(shape)
    x.view(-1)[[3, -2]] = tensor([NAN, INF])
    return module, (x,)


# WGSL's built-ins differ from torch's, and from driver to driver.
ARITHMETIC = {
    "tanh saturates": lambda: (nn.Tanh(), (tensor([-1000.0, -90, 1e-4, 90, 1000]),)),
    "tanh gelu far out": lambda: (nn.GELU("tanh"), (tensor([-40.0, -13.5, 0, 13.5, 40]),)),
    "activations far out": lambda: (
        lambda x: (x.sigmoid(), F.silu(x), F.softplus(x), F.mish(x), F.elu(x), F.logsigmoid(x)),
        (tensor([-1e4, -100, -88, 0, 88, 100, 1e4]),),
    ),
    "pow of negatives and zero": lambda: (
        torch.pow,
        (tensor([-3.0, -2, -4, 0, 0]), tensor([2.0, 3, 1.5, 0, 2])),
    ),
    "exact square root": lambda: (lambda x: x.pow(0.5).long(), (tensor([576.0, 49, 1024]),)),
    "exact quotients": lambda: (
        lambda a, b: ((a * b / b).long(), (a * 7 / 7).floor(), (a * b) // b, (a * b) % b),
        (torch.arange(1.0, 100).view(-1, 1), torch.arange(1.0, 100)),
    ),
    "exact powers and logarithms": lambda: (
        lambda n: ((2**n).log2().long(), (3 ** n[:15]).long()),
        (torch.arange(30.0),),
    ),
    "sine of late positions": lambda: (
        lambda x: (x.sin(), x.cos()),
        (tensor([4095.0, 131_071, 1e7, 1e12]),),
    ),
    "infinity survives": lambda: (torch.mul, (tensor([INF, -INF]), tensor([2.0, 3]))),
    "NaN survives relu and max": lambda: (
        lambda x: (x.relu(), x.amax(), x.clamp(0, 6), x.isnan()),
        (tensor([1.0, NAN, -2]),),
    ),
    "identities that NaN breaks": lambda: (
        lambda x: (x != x, x == x, x >= x, x - x, x * 0, x / x, ~(x < 1), 0 / x, x / 0),
        (specials(),),
    ),
    "choices that look like max": lambda: (
        lambda x: (
            torch.where(x > 0, x, 0),
            torch.where(x < 1, 1, x),
            x.nan_to_num(),
            x.isfinite(),
        ),
        (specials(),),
    ),
    "NaN through a convolution": lambda: spoiled(
        nn.Sequential(nn.Conv2d(3, 5, 3, padding=1), nn.ReLU6()), 1, 3, 6, 7
    ),
    "NaN through a depthwise convolution": lambda: spoiled(
        nn.Conv2d(6, 6, 3, padding=1, groups=6), 1, 6, 6, 7
    ),
    "NaN through a linear layer": lambda: spoiled(nn.Linear(7, 5), 4, 7),
    "NaN through pooling": lambda: spoiled(
        lambda x: (F.max_pool2d(x, 2), F.avg_pool2d(x, 2), x.argmin(-1)), 1, 3, 6, 6
    ),
    "NaN through softmax and norm": lambda: spoiled(
        lambda x: (x.softmax(-1), x.log_softmax(-1), F.layer_norm(x, [7]), x.logsumexp(-1)), 4, 7
    ),
    "log of zero": lambda: (torch.log, (tensor([0.0, -1, 1]),)),
    "halves round to even": lambda: (torch.round, (tensor([0.5, 1.5, 2.5, -0.5, -2.5]),)),
    "signed remainders": lambda: (
        lambda a, b: (a.fmod(b), a.remainder(b), a // b),
        (tensor([-1, -7, 7, -1]), tensor([2, 3, -3, 3])),
    ),
    "integers past 2^24": lambda: (
        lambda i: (i + 1, i // 3, i == 16_777_216, i.max(), i.sum(), i.sort().values, i.cumsum(0)),
        (tensor([16_777_217, 16_777_216, 1_000_000_001]),),
    ),
    "bytes wrap": lambda: (
        lambda x: (x + 200, (x - 9) // 2, x.sum(), x / 255, -x),
        (tensor([0, 100, 255], dtype=torch.uint8),),
    ),
    "variance about a large mean": lambda: (lambda x: x.var(-1), (randn(2, 999) + 1000,)),
    "softmax of huge values": lambda: (nn.Softmax(-1), (tensor([[1e4, 9999, -INF]]),)),
    "attention row with no key": attention_with_a_hidden_row,
}

# 8 storage buffers, 65535 workgroups a side, 128 MiB a binding, and lavapipe's cap on loops.
LIMITS = {
    "cat of 40": lambda: (lambda *xs: torch.cat(xs, 1), tuple(randn(40, 2, 3))),
    "sum of 20 inputs": lambda: (lambda *xs: sum(xs), tuple(randn(20, 7))),
    "20 outputs": lambda: (lambda x: [x.tanh() * n for n in range(1, 21)], (randn(7),)),
    "20 million elements": lambda: (lambda x: x.t() + 1, (randn(80_000, 256),)),
    "table of 147 MiB": lambda: (nn.Embedding(50_257, 768), (tensor([[0, 43_700, 50_256]]),)),
    "dot product of 200,000": lambda: (nn.Linear(200_000, 3), (randn(1, 200_000),)),
    "lines of 200,000": lambda: (
        lambda x: (x.argmax(), x.mean(), x.cumsum(0)[-1], x.topk(3).values, x.softmax(0) * 1e5),
        (torch.rand(200_000),),
    ),
    "window of 90,000": lambda: (
        lambda x: (F.max_pool2d(x, 300), F.adaptive_avg_pool2d(x, (1, 2))),
        (torch.rand(1, 1, 300, 601),),
    ),
    "one bin of 100,000": lambda: (
        lambda bins, index: bins.index_add(0, index, torch.ones_like(index)),
        (tensor([0, 0]), torch.ones(100_000, dtype=torch.int64)),
    ),
}

# Shapes, aliases and corners.
CORNERS = {
    "empty tensors": lambda: (torch.add, (randn(2, 0), randn(2, 1))),
    "reductions of nothing": lambda: (
        lambda x, y: (x.sum(1) + y, x.mean(1), x.prod(1), x @ x.t()),
        (randn(2, 0), randn(2)),
    ),
    "empty piece of a split": lambda: (lambda x: x.split([2, 0, 3], 1), (randn(2, 5),)),
    "outputs that alias": lambda: (aliased_output, (randn(3, 5),)),
    "input returned as is": lambda: (lambda x: (x, x * x), (randn(3),)),
    "one tensor joined to itself": lambda: (
        lambda x: torch.cat([y := x.exp(), y, y.t(), x]),
        (randn(4, 4),),
    ),
    "a tensor and its transpose": lambda: (lambda x: (y := x.exp()) + y.t(), (randn(8, 8),)),
    "assignments through views": lambda: (assignments, (randn(3, 5), tensor([2, -3]))),
    "shifts that wrap": lambda: (
        lambda x: (x.roll((1, -2), (1, 2)), F.pad(x, (2, 1), "circular"), F.pad(x, (-1, 2))),
        (randn(2, 3, 5),),
    ),
    "int64 arithmetic": lambda: (
        lambda i: torch.where(i == 3, i - 9, i).sum(-1),
        (torch.arange(12).view(2, 6),),
    ),
    "transposed conv in 1-d": lambda: (nn.ConvTranspose1d(3, 6, 3, padding=1), (randn(1, 3, 10),)),
    "ceil-mode average": lambda: (nn.AvgPool2d(3, 2, 1, ceil_mode=True), (randn(1, 3, 6, 8),)),
    "ceil-mode max": lambda: (nn.MaxPool2d(2, 2, ceil_mode=True), (randn(1, 3, 5, 7),)),
    "padded max of negatives": lambda: (nn.MaxPool2d(3, 2, 1), (-torch.rand(1, 3, 5, 7) - 1,)),
    "fractional scale factors": lambda: (
        lambda x: [
            F.interpolate(x, scale_factor=(1.1, 2.1), mode=mode)
            for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "area")
        ],
        (randn(1, 3, 5, 7),),
    ),
}

TRAPS = ARITHMETIC | LIMITS | CORNERS
