"""Matrix products, quantised weights and attention."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wgtorch.errors import require
from wgtorch.runtime.compiler.webnn.graph import (
    BOOL,
    FLOAT,
    Node,
    Site,
    broadcast,
    call,
    concat,
    constant,
    iota,
    lowers,
    where,
)
from wgtorch.runtime.compiler.webnn.movement import checked
from wgtorch.runtime.compiler.webnn.pointwise import arithmetic, equal, floor
from wgtorch.runtime.compiler.webnn.statistics import softmax


@lowers("mm bmm")
def matmul(site: Site, a: Node, b: Node) -> Node:
    require(a.dtype == b.dtype == FLOAT, "WebNN multiplies only matrices of floats")
    shape = [*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]]
    return a.then("matmul", b, shape=shape)


@lowers("wgtorch.integer_matmul")
def integer_matmul(site: Site, a: Node, b: Node) -> Node:
    left, right = a.reshape([*a.shape, 1]), b.reshape([*b.shape[:-2], 1, *b.shape[-2:]])
    return arithmetic(lambda x, y: (x * y).reduce("Sum", [-2]), site, left, right).reshape(
        site.shape
    )


@lowers("addmm")
def addmm(site: Site, bias: Node, a: Node, b: Node, beta: float, alpha: float) -> Node:
    product = matmul(site, a, b) * alpha
    return product + bias * beta if beta else product


@lowers("linear")
def linear(site: Site, x: Node, weight: Node, bias: Node | None) -> Node:
    require(x.dtype == weight.dtype == FLOAT, "WebNN multiplies only matrices of floats")
    rows, weight = x.reshape([math.prod(x.shape[:-1]), x.shape[-1]]), weight.padded_to(2)
    fused = bias is not None and bias.shape == weight.shape[:1]
    options = {"bTranspose": True, "c": bias if fused else None}
    y = rows.then("gemm", weight, options, shape=[rows.shape[0], weight.shape[0]])
    return y.reshape(site.shape) + bias if bias and not fused else y.reshape(site.shape)


def _bytes(words: Node) -> NDArray[Any]:
    require(words.data is not None, "quantised weights must be constants")
    return np.ascontiguousarray(words.data).view(np.uint8)


@lowers("wgtorch.quantized_linear")
def quantized_linear(site: Site, x: Node, words: Node, scales: Node, bias: Any, bits: int) -> Node:
    # Flipping its top bit makes an offset level a signed one.
    signed, dtype = _bytes(words) ^ (0x80 if bits == 8 else 0x88), f"int{bits}"
    shape = (words.shape[0], words.shape[1] * 32 // bits)
    levels = Node("constant", (), shape, dtype, signed)
    zeros = Node("constant", (), scales.shape, dtype, np.zeros(-(-scales.size * bits // 8), "u1"))
    weight = call("dequantizeLinear", [levels, scales, zeros], shape, FLOAT)
    return linear(site, x, weight.narrow(1, 0, x.shape[-1]), bias)


@lowers("wgtorch.quantized_embedding")
def quantized_embedding(site: Site, words: Node, scales: Node, at: Node, bits: int, _: Any) -> Node:
    """Only the chosen rows are unpacked."""
    at = checked(site, at, words.shape[0]).reshape([at.size])
    levels = constant(_bytes(words)).take(0, at).to(FLOAT)
    if bits == 4:
        pairs = levels.reshape([*levels.shape, 1])
        high = floor(pairs * (1 / 16))
        levels = concat([pairs - high * 16, high], 2)
    groups, width = scales.shape[1], words.shape[1] * 32 // bits
    grouped = levels.reshape([at.size, groups, width // groups]) - 2 ** (bits - 1)
    rows: Node = grouped * scales.take(0, at).reshape([at.size, groups, 1])
    return rows.reshape([at.size, width]).narrow(1, 0, site.shape[-1]).reshape(site.shape)


def _for_each_head(x: Node, heads: int) -> Node:
    *batch, own, length, width = x.shape
    spread = x.reshape([*batch, own, 1, length * width])
    copies = spread.expand([*batch, own, heads // own, length * width])
    return copies.reshape([*batch, heads, length, width])


@lowers("scaled_dot_product_attention")
def attention(site: Site, query: Node, key: Node, value: Node, mask: Any, *settings: Any) -> Node:
    _, causal, scale, grouped = settings
    if grouped:
        key, value = (_for_each_head(x, query.shape[-3]) for x in (key, value))
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    scores = matmul(site, query * scale, key.swap(-1, -2))
    if causal:
        rows, columns = scores.shape[-2:]
        scores = where(iota(columns) > iota(rows).reshape([rows, 1]), -math.inf, scores)
    if mask is None:
        return matmul(site, softmax(site, scores, -1), value)
    scores = scores + (where(mask, 0.0, -math.inf) if mask.dtype == BOOL else mask)
    # A query that may see no key gets zeros, as in torch.
    blind = equal(scores.reduce("Max", [-1]), -math.inf)
    return matmul(site, where(blind, 0.0, softmax(site, scores, -1)), value)
