"""How to say other operators with those of the base set. Every rule is exact but for rounding."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from wgtorch.errors import require
from wgtorch.program.builder import Builder, Ref
from wgtorch.program.model import Source

Operand = Ref | float
Rewrite = Callable[..., Any]
REWRITES: dict[str, Rewrite] = {}


class Writer(ABC):
    """What a rule writes with. `shape` is that of the result of the call being rewritten."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.source: Source | None = None
        self.shape: tuple[int, ...] = ()
        self._data: dict[int, NDArray[Any]] = {}

    @abstractmethod
    def call(self, name: str, *args: Any) -> Any:
        """Make a call, rewriting it in turn if it is not in the set."""

    def constant(self, array: ArrayLike, dtype: str = "float32") -> Ref:
        data = np.asarray(array, dtype)
        ref = self.builder.constant(data)
        self._data[ref.index] = data
        return ref

    def data(self, x: Operand) -> NDArray[Any] | None:
        return self._data.get(x.index) if isinstance(x, Ref) else np.asarray(x, np.float32)

    def tensor(self, x: Operand) -> Ref:
        return x if isinstance(x, Ref) else self.constant(x)

    def view(self, x: Ref, *shape: int) -> Ref:
        if (data := self.data(x)) is not None:
            return self.constant(data.reshape(shape))
        return x if x.shape == shape else self._one("aten.view_copy.default", x, list(shape))

    def transpose(self, x: Ref) -> Ref:
        *batch, rows, columns = range(len(x.shape))
        if (data := self.data(x)) is not None:
            return self.constant(data.swapaxes(-1, -2))
        return self._one("aten.permute_copy.default", x, [*batch, columns, rows])

    def add(self, a: Operand, b: Operand) -> Ref:
        return self._one("aten.add.Tensor", self.tensor(a), self.tensor(b))

    def mul(self, a: Ref, b: Operand) -> Ref:
        return a if b == 1 else self._one("aten.mul.Tensor", a, self.tensor(b))

    def relu(self, x: Ref) -> Ref:
        return self._one("aten.relu.default", x)

    def sigmoid(self, x: Ref) -> Ref:
        return self._one("aten.sigmoid.default", x)

    def _one(self, name: str, *args: Any) -> Ref:
        result: Ref = self.call(name, *args)
        return result


def rule(*names: str) -> Callable[[Rewrite], Rewrite]:
    def register(rewrite: Rewrite) -> Rewrite:
        REWRITES.update(dict.fromkeys((f"aten.{name}" for name in names), rewrite))
        return rewrite

    return register


def _known(w: Writer, x: Operand | None, absent: float, what: str) -> NDArray[Any]:
    data = w.data(absent if x is None else x)
    require(data is not None, f"only with a constant {what}")
    return np.asarray(data, np.float64)


@rule("add.Tensor", "add.Scalar")
def _add(w: Writer, a: Operand, b: Operand, alpha: float = 1) -> Ref:
    return w.add(a, w.mul(b, alpha) if isinstance(b, Ref) else b * alpha)


@rule("sub.Tensor", "sub.Scalar")
def _sub(w: Writer, a: Operand, b: Operand, alpha: float = 1) -> Any:
    return w.call("aten.sub.Tensor", w.tensor(a), w.tensor(b), alpha)


@rule("rsub.Tensor", "rsub.Scalar")
def _reversed_sub(w: Writer, a: Operand, b: Operand, alpha: float = 1) -> Any:
    return _sub(w, b, a, alpha)


@rule("mul.Tensor", "mul.Scalar")
def _mul(w: Writer, a: Operand, b: Operand) -> Ref:
    return w.mul(w.tensor(a), b)


@rule("div.Tensor", "div.Scalar")
def _div(w: Writer, a: Operand, b: Operand) -> Ref:
    divisor = _known(w, b, 1, "divisor")
    require((abs(divisor) > 1e-37).all(), "not with a divisor of zero")
    return w.mul(w.tensor(a), w.constant(1 / divisor))


@rule("neg.default")
def _neg(w: Writer, x: Ref) -> Ref:
    return w.mul(x, -1)


@rule("abs.default")
def _abs(w: Writer, x: Ref) -> Ref:
    return w.add(w.relu(x), w.relu(w.mul(x, -1)))


@rule("pow.Tensor_Scalar")
def _power(w: Writer, x: Ref, exponent: float) -> Ref:
    require(exponent in (1, 2, 3, 4), "only with an exponent of 1, 2, 3 or 4")
    return functools.reduce(w.mul, [x] * int(exponent))


@rule("silu.default")
def _silu(w: Writer, x: Ref) -> Ref:
    return w.mul(x, w.sigmoid(x))


@rule("gelu.default")
def _gelu(w: Writer, x: Ref, approximate: str) -> Ref:
    require(approximate == "tanh", "only with approximate='tanh'")
    slope = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2u).
    return w.mul(x, w.sigmoid(w.mul(x, w.add(w.mul(w.mul(x, x), slope * 0.044715), slope))))


@rule("leaky_relu.default", "_prelu_kernel.default")
def _leaky_relu(w: Writer, x: Ref, slope: Operand) -> Any:
    return w.call("aten.sub.Tensor", w.relu(x), w.mul(w.relu(w.mul(x, -1)), slope))


@rule("clamp.default", "hardtanh.default")
def _clamp(w: Writer, x: Ref, low: Any, high: Any, scale: float = 1, shift: float = 0) -> Ref:
    """The only clamp in the set follows a convolution, so use one that changes nothing."""
    bounds = [-math.inf if low is None else low, math.inf if high is None else high]
    require(bounds[0] <= bounds[1], "not with a minimum above the maximum")
    plane = w.view(x, 1, 1, math.prod(x.shape[:-1]), math.prod(x.shape[-1:]))
    weight, bias = w.constant([[[[scale]]]]), w.constant([shift])
    window = [1, 1], [0, 0], [1, 1], False, [0, 0], 1
    result = w.call("et_vk.conv_with_clamp.default", plane, weight, bias, *window, *bounds)
    return w.view(result, *x.shape)


@rule("hardsigmoid.default")
def _hardsigmoid(w: Writer, x: Ref) -> Any:
    return _clamp(w, x, 0, 1, 1 / 6, 0.5)


@rule("_native_batch_norm_legit_no_training.default")
def _batch_norm(
    w: Writer, x: Ref, gain: Ref, shift: Ref, mean: Ref, variance: Ref, _: float, epsilon: float
) -> Ref:
    scale = _known(w, gain, 1, "weight") / np.sqrt(_known(w, variance, 1, "variance") + epsilon)
    offset = _known(w, shift, 0, "bias") - _known(w, mean, 0, "mean") * scale
    shape = (-1, *[1] * (len(x.shape) - 2))
    return w.add(w.mul(x, w.constant(scale.reshape(shape))), w.constant(offset.reshape(shape)))


@rule("linear.default")
def _linear(w: Writer, x: Ref, weight: Ref, bias: Ref | None) -> Ref:
    require(len(weight.shape) == 2, "only with a matrix of weights")
    rows = w.view(x, math.prod(x.shape[:-1]), x.shape[-1])
    product = w.call("aten.mm.default", rows, w.transpose(weight))
    return w.view(product if bias is None else w.add(product, bias), *x.shape[:-1], weight.shape[0])


@rule("addmm.default")
def _addmm(w: Writer, bias: Ref, a: Ref, b: Ref, beta: float, alpha: float) -> Ref:
    product = w.mul(w.call("aten.mm.default", a, b), alpha)
    return w.add(product, w.mul(bias, beta)) if beta else product


@rule("scaled_dot_product_attention.default")
def _attention(
    w: Writer, q: Ref, k: Ref, v: Ref, mask: Ref | None, _: float, causal: bool, *rest: Any
) -> Ref:
    batch, queries, keys = q.shape[:-2], q.shape[-2], k.shape[-2]
    require(batch == k.shape[:-2] == v.shape[:-2], "only with as many key heads as query heads")
    # A row that hides every key is zeros in attention, but NaN after a softmax.
    bias = _known(w, mask, 0, "mask") + (
        np.triu(np.full((queries, keys), -np.inf), 1) if causal else 0
    )
    require(np.isfinite(np.atleast_1d(bias)).any(-1).all(), "not with a row that hides every key")
    q, k, v = (w.view(t, math.prod(batch), *t.shape[-2:]) for t in (q, k, v))
    scale = q.shape[-1] ** -0.5 if rest[0] is None else rest[0]
    scores = w.call("aten.bmm.default", w.mul(q, scale), w.transpose(k))
    if bias.any():
        scores = w.view(
            w.add(w.view(scores, *batch, queries, keys), w.constant(bias)), *scores.shape
        )
    weights = w.call("aten._softmax.default", scores, -1, False)
    return w.view(w.call("aten.bmm.default", weights, v), *batch, queries, v.shape[-1])


@rule("mean.dim", "mean.default")
def _mean(w: Writer, x: Ref, dims: Sequence[int] | None = None, *_: Any) -> Ref:
    for dim in dims or range(len(x.shape)):
        x = w.call("aten.mean.dim", x, [dim], True) if x.shape else x
    return w.view(x, *w.shape)


@rule("sum.dim_IntList", "sum.default")
def _sum(w: Writer, x: Ref, dims: Sequence[int] | None = None, *_: Any) -> Ref:
    return w.mul(_mean(w, x, dims), math.prod(x.shape) // math.prod(w.shape))


@rule("slice_copy.Tensor")
def _slice(w: Writer, x: Ref, dim: int, start: int | None, end: int | None, step: int) -> Ref:
    dim %= len(x.shape)
    kept = range(x.shape[dim])[start:end:step]
    require(kept, "the base set has no empty tensors")
    if step > 1:
        # Pad to whole steps, and keep the first of each.
        before, after = x.shape[:dim], x.shape[dim + 1 :]
        x = _slice(w, x, dim, kept[0], kept[0] + len(kept) * step, 1)
        x = w.view(x, math.prod(before), x.shape[dim], math.prod(after))
        if short := len(kept) * step - x.shape[1]:
            x = w.call("aten.constant_pad_nd.default", x, [0, 0, 0, short], 0)
        x = w.view(x, x.shape[0], len(kept), step, x.shape[2])
        return w.view(_slice(w, x, 2, 0, 1, 1), *before, len(kept), *after)
    sizes = [size for size in (kept[0], len(kept), x.shape[dim] - kept[-1] - 1) if size]
    if len(sizes) == 1:
        return x
    piece: Ref = w.call("aten.split_with_sizes_copy.default", x, sizes, dim)[kept[0] > 0]
    return piece


@rule("select_copy.int")
def _select(w: Writer, x: Ref, dim: int, index: int) -> Ref:
    index %= x.shape[dim]
    return w.view(_slice(w, x, dim, index, index + 1, 1), *w.shape)


@rule("split_with_sizes_copy.default")
def _split_unevenly(w: Writer, x: Ref, sizes: list[int], dim: int) -> tuple[Ref | None, ...]:
    """The engine throws on an empty piece, even one that nothing reads."""
    pieces = iter(w.call("aten.split_with_sizes_copy.default", x, list(filter(None, sizes)), dim))
    return tuple(next(pieces) if size else None for size in sizes)


@rule("_softmax.default")
def _softmax_of_a_scalar(w: Writer, x: Ref, *_: Any) -> Ref:
    return w.view(w.call("aten._softmax.default", w.view(x, 1), 0, False))


@rule("split_copy.Tensor")
def _split(w: Writer, x: Ref, size: int, dim: int) -> Any:
    sizes = [min(size, x.shape[dim] - start) for start in range(0, x.shape[dim], size)]
    return w.call("aten.split_with_sizes_copy.default", x, sizes, dim)


@rule("unbind_copy.int")
def _unbind(w: Writer, x: Ref, dim: int) -> tuple[Ref, ...]:
    return tuple(w.view(piece, *w.shape) for piece in _split(w, x, 1, dim))


@rule("stack.default")
def _stack(w: Writer, pieces: list[Ref], dim: int) -> Any:
    shape = list(w.shape)
    shape[dim] = 1
    return w.call("aten.cat.default", [w.view(piece, *shape) for piece in pieces], dim)


@rule("transpose_copy.int", "t_copy.default")
def _transpose(w: Writer, x: Ref, first: int = 0, second: int = -1) -> Any:
    order = list(range(len(x.shape)))
    if order:
        order[first], order[second] = order[second], order[first]
    return w.call("aten.permute_copy.default", x, order)


@rule("pixel_shuffle.default")
def _pixel_shuffle(w: Writer, x: Ref, factor: int) -> Ref:
    blocks = w.view(x, math.prod(w.shape[:-2]), factor, factor, *x.shape[-2:])
    return w.view(w.call("aten.permute_copy.default", blocks, [0, 3, 1, 4, 2]), *w.shape)


@rule("pixel_unshuffle.default")
def _pixel_unshuffle(w: Writer, x: Ref, factor: int) -> Ref:
    blocks = w.view(x, math.prod(x.shape[:-2]), w.shape[-2], factor, w.shape[-1], factor)
    return w.view(w.call("aten.permute_copy.default", blocks, [0, 2, 4, 1, 3]), *w.shape)


@rule("constant_pad_nd.default")
def _pad(w: Writer, x: Ref, pad: list[int], value: float) -> Ref:
    for back, (left, right) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        dim = len(x.shape) - 1 - back
        x = _slice(w, x, dim, max(-left, 0), x.shape[dim] + min(right, 0), 1)
        if max(left, right) > 0:
            before, after = x.shape[:dim], x.shape[dim + 1 :]
            x = w.view(x, math.prod(before), x.shape[dim], math.prod(after))
            x = w.call(
                "aten.constant_pad_nd.default", x, [0, 0, max(left, 0), max(right, 0)], value
            )
            x = w.view(x, *before, x.shape[1], *after)
    return x


@rule("expand_copy.default")
def _expand(w: Writer, x: Ref, *_: Any) -> Ref:
    if (data := w.data(x)) is not None:
        return w.constant(np.broadcast_to(data, w.shape))
    lengths = zip((*[1] * (len(w.shape) - len(x.shape)), *x.shape), w.shape, strict=True)
    return w.mul(x, w.constant(np.ones([1 if have == want else want for have, want in lengths])))


@rule("alias_copy.default", "squeeze_copy.dim", "squeeze_copy.default", "_unsafe_view.default")
def _reshape(w: Writer, x: Ref, *_: Any) -> Ref:
    return w.view(x, *w.shape)
