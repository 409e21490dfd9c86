"""Reductions, norms and ordering."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from wgtorch.errors import require
from wgtorch.ops.core.sizes import largest, maximum, varies
from wgtorch.runtime.compiler.webnn.graph import (
    BOOL,
    FLOAT,
    INT,
    Node,
    Site,
    common,
    each,
    iota,
    lift,
    lowers,
    where,
)
from wgtorch.runtime.compiler.webnn.movement import elements
from wgtorch.runtime.compiler.webnn.pointwise import (
    absolute,
    arithmetic,
    equal,
    exp,
    is_nan,
    log,
    sqrt,
)

_MOST_PAIRS = 2**27
"""WebNN has no sort, so each element of a line is compared with every other."""


def _axes(dims: Any) -> Any:
    return [dims] if isinstance(dims, int) else dims


def _total(kind: str, site: Site, x: Node, dims: Any = None, keep: bool = False) -> Node:
    return arithmetic(lambda y: y.reduce(kind, _axes(dims)), site, x).reshape(site.shape)


def _extreme(kind: str, site: Site, x: Node, dims: Any = None, keep: bool = False) -> Node:
    result = x.to(common(x)).reduce(kind, dims)
    if x.dtype == FLOAT:
        result = where(is_nan(x).to(FLOAT).reduce("Max", dims) > 0, math.nan, result)
    return result.reshape(site.shape)


def _position(kind: str, site: Site, x: Node, dim: int | None, keep: bool) -> Node:
    """The first of equals, and the first NaN: WebNN's own argMax promises neither."""
    x = x.to(common(x))
    x = x.reshape([x.size]) if dim is None or not x.rank else x.swap(dim, -1)
    hit = equal(x, x.reduce(kind, [-1]))
    if x.dtype == FLOAT:
        hit = where(is_nan(x).to(FLOAT).reduce("Max", [-1]) > 0, is_nan(x), hit).to(BOOL)
    first = where(hit, iota(x.shape[-1]), x.shape[-1]).reduce("Min", [-1])
    return first.swap(dim or 0, -1).reshape(site.shape)


def _extreme_and_position(kind: str, site: Site, x: Node, dim: int, keep: bool) -> list[Node]:
    return [_extreme(kind, site, x, [dim]), _position(kind, site, x, dim, keep)]


lowers("sum sum.dim_IntList")(functools.partial(_total, "Sum"))
lowers("prod prod.dim_int")(functools.partial(_total, "Product"))
lowers("mean mean.dim")(functools.partial(_total, "Mean"))
for _kind in ("Max", "Min"):
    _name = _kind.lower()
    lowers(f"{_name} a{_name}")(functools.partial(_extreme, _kind))
    lowers(f"arg{_name}")(functools.partial(_position, _kind))
    lowers(f"{_name}.dim")(functools.partial(_extreme_and_position, _kind))


@lowers("any any.dim any.dims")
def any_true(site: Site, x: Node, dims: Any = None, keep: bool = False) -> Node:
    flags = x.to(BOOL).to(INT)
    return (flags if dims == [] else flags.reduce("Max", _axes(dims))).reshape(site.shape)


@lowers("cumsum")
def cumsum(site: Site, x: Node, dim: int) -> Node:
    return arithmetic(lambda y: y.then("cumulativeSum", y.axis(dim)) if y.rank else y, site, x)


@lowers("var_mean.correction")
def var_mean(site: Site, x: Node, dims: Any, correction: Any, keep: bool) -> list[Node]:
    mean = x.reduce("Mean", dims)
    centred = x - mean
    count = math.prod(x.shape[d] for d in dims or range(x.rank)) if x.rank else 1
    free = count - (1 if correction is None else correction)
    squares = (centred * centred).reduce("Sum", dims)
    variance = squares / (maximum(free, 0) if varies(free) else max(free, 0))
    return [variance.reshape(site.shape), mean.reshape(site.shape)]


lowers("var.correction var.dim")(lambda *arguments: var_mean(*arguments)[0])
lowers("std.correction")(lambda *arguments: sqrt(var_mean(*arguments)[0]))


@lowers("_softmax")
def softmax(site: Site, x: Node, dim: int, widen: bool = False) -> Node:
    return x.padded_to(1).then("softmax", x.axis(dim)).reshape(x.shape)


@lowers("_log_softmax")
def log_softmax(site: Site, x: Node, dim: int, widen: bool) -> Node:
    shifted = x - x.reduce("Max", [dim])
    return shifted - log(exp(shifted).reduce("Sum", [dim]))


def _standardised(x: Node, axes: Sequence[int], eps: float) -> list[Node]:
    """With the mean, and the reciprocal of the deviation."""
    mean = x.reduce("Mean", axes)
    centred = x - mean
    scale = each("reciprocal", sqrt((centred * centred).reduce("Mean", axes) + eps))
    return [centred * scale, mean, scale]


def _affine(x: Node, weight: Node | None, bias: Node | None, trailing: int = 0) -> Node:
    for op, term in (("mul", weight), ("add", bias)):
        x = each(op, x, term.reshape([*term.shape, *[1] * trailing])) if term else x
    return x


@lowers("layer_norm native_layer_norm")
def layer_norm(site: Site, x: Node, shape: Any, weight: Any, bias: Any, eps: float) -> list[Node]:
    axes = list(range(x.rank - len(shape), x.rank))
    options = {"axes": axes, "epsilon": eps, "scale": weight, "bias": bias}
    return [x.then("layerNormalization", options), *_standardised(x, axes, eps)[1:]]


@lowers("rms_norm")
def rms_norm(site: Site, x: Node, shape: Any, weight: Node | None, eps: float | None) -> Node:
    squares = (x * x).reduce("Mean", range(-len(shape), 0))
    eps = float(np.finfo(np.float32).eps) if eps is None else eps
    return _affine(x / sqrt(squares + eps), weight, None)


lowers("et_vk.rms_norm")(lambda site, x, weight, eps: rms_norm(site, x, x.shape[-1:], weight, eps))


@lowers("native_group_norm")
def group_norm(site: Site, x: Node, weight: Any, bias: Any, *numbers: Any) -> list[Node]:
    batch, channels, area, groups, eps = numbers
    y, *facts = _standardised(x.reshape([batch, groups, channels // groups * area]), [2], eps)
    y = _affine(y.reshape(x.shape), weight, bias, x.rank - 2)
    return [y, *(fact.reshape([batch, groups]) for fact in facts)]


@lowers("_native_batch_norm_legit_no_training")
def batch_norm(
    site: Site, x: Node, weight: Any, bias: Any, mean: Node, var: Node, eps: float
) -> Node:
    scale = _affine(each("reciprocal", sqrt(var + eps)), weight, None)
    return _affine(_affine(x, None, -mean, x.rank - 2), scale, bias, x.rank - 2)


@lowers("_native_batch_norm_legit.no_stats")
def instance_norm(site: Site, x: Node, weight: Any, bias: Any, training: bool, eps: float) -> Any:
    y, *facts = _standardised(x, [0, *range(2, x.rank)], eps)
    return [_affine(y, weight, bias, x.rank - 2), *(f.reshape([x.shape[1]]) for f in facts)]


def _pairs(first: Node, second: Node) -> tuple[Node, Node]:
    """The last axis of one down a new pair of axes, and that of the other across it."""
    pairs = largest(first.size * second.shape[-1])
    require(pairs <= _MOST_PAIRS, f"WebNN has no sort, and {pairs} comparisons are too many")
    return first.reshape([*first.shape, 1]), second.reshape(
        [*second.shape[:-1], 1, second.shape[-1]]
    )


def _sorted(x: Node, dim: int, descending: bool, start: int, count: int) -> list[Node]:
    """Some places of a stable sort, with NaN as the largest: their values and indices."""
    x = x.to(common(x)).padded_to(1).swap(dim, -1)
    length = x.shape[-1]
    key, ties = x, iota(length)
    if x.dtype == FLOAT:
        key = where(is_nan(x), math.inf, x)
        ties = ties + is_nan(x).to(INT) * (-length if descending else length)
    (mine, other), (my_tie, other_tie) = _pairs(key, key), _pairs(ties, ties)
    ahead = (other > mine if descending else other < mine) | (
        equal(other, mine) & (other_tie < my_tie)
    )
    ranks = ahead.to(FLOAT).reduce("Sum", [-1]).to(INT)
    found = where(equal(ranks, iota(count) + start), iota(length).reshape([length, 1]), 0)
    order = found.reduce("Sum", [-2]).reshape(x.sized(-1, count))
    return [elements(x, -1, order).swap(dim, -1), order.swap(dim, -1)]


@lowers("topk")
def topk(site: Site, x: Node, k: int, dim: int, descending: bool) -> list[Node]:
    return [part.reshape(site.shape) for part in _sorted(x, dim, descending, 0, k)]


@lowers("sort sort.stable")
def sort(site: Site, x: Node, dim: int, descending: bool) -> list[Node]:
    return topk(site, x, x.padded_to(1).shape[dim], dim, descending)


@lowers("kthvalue")
def kthvalue(site: Site, x: Node, k: int, dim: int, keep: bool) -> list[Node]:
    return [part.reshape(site.shape) for part in _sorted(x, dim, False, k - 1, 1)]


@lowers("median")
def median(site: Site, x: Node) -> Node:
    middle = kthvalue(site, x.reshape([x.size]), (x.size + 1) // 2, 0, False)[0]
    return where(is_nan(_extreme("Max", site, x)), math.nan, middle) if x.dtype == FLOAT else middle


@lowers("bucketize.Tensor")
def bucketize(site: Site, x: Node, bounds: Node, narrow: bool, right: bool) -> Node:
    dtype = common(x, bounds)
    value, bound = _pairs(x.to(dtype).padded_to(1), bounds.to(dtype))
    past = ~each("greater" if right else "greaterOrEqual", bound, value)
    return past.to(INT).reduce("Sum", [-1]).reshape(site.shape)


@lowers("searchsorted.Tensor")
def searchsorted(site: Site, bounds: Node, x: Node, narrow: bool, right: bool, *rest: Any) -> Node:
    # A count needs no order, and so no sorter.
    return bucketize(site, x, bounds, narrow, right or rest[0] == "right")


@lowers("_cdist_forward")
def cdist(site: Site, x: Node, y: Node, p: float) -> Node:
    rows = x.reshape([*x.shape[:-1], 1, x.shape[-1]])
    gaps = absolute(rows - y.reshape([*y.shape[:-2], 1, *y.shape[-2:]]))
    if p == math.inf:
        return _extreme("Max", site, gaps, [-1])
    terms = each("pow", gaps, p) if p else gaps.to(BOOL).to(FLOAT)
    return each("pow", terms.reduce("Sum", [-1]), lift(1 / (p or 1), FLOAT)).reshape(site.shape)
