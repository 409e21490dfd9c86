"""Linear layers and embeddings whose weights stay packed in 4 or 8 bits.

Row n of a weight is row n of `words` and of `scales`, so weights are cut and joined by rows. A word
holds unsigned levels, lowest bits first, and a weight is `(level - 2 ** (bits - 1)) * scale`. Each
scale serves a group of neighbours, whose length follows from the two shapes.
"""

from __future__ import annotations

import functools
import math
from typing import Any

from wgtorch.errors import require
from wgtorch.ops import matvec
from wgtorch.ops.core.graph import Graph, each
from wgtorch.ops.core.registry import operator
from wgtorch.ops.core.sizes import varies
from wgtorch.ops.core.value import Value
from wgtorch.ops.indexing import out_of_range, require_indices, take_from_pieces
from wgtorch.ops.matmul import add_bias, operand, require_floats

LINEAR = "wgtorch.quantized_linear.default"
EMBEDDING = "wgtorch.quantized_embedding.default"
EXPERT_LINEAR = "wgtorch.quantized_expert_linear.default"
NAMES = (LINEAR, EMBEDDING, EXPERT_LINEAR)
GROUP = 32
"""Every group is a multiple of this, so no 16 bytes of levels have two scales."""

_UNPACKED_AT_ONCE = 2**20


def unpack(torch: Any, words: Any, scales: Any, bits: int) -> Any:
    """The weights that rows of words and scales stand for, in the dtype of the scales."""
    levels = words.contiguous().view(torch.uint8)
    if bits == 4:
        pairs = levels.to(torch.int16)
        levels = pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)
    signed = (levels - 2 ** (bits - 1)).view(torch.int8).unflatten(-1, (scales.shape[-1], -1))
    return signed.to(scales.dtype).mul_(scales[..., None]).flatten(-2)


def linear_in_torch(torch: Any, x: Any, words: Any, scales: Any, bias: Any, bits: int) -> Any:
    def product(x: Any, words: Any, scales: Any) -> Any:
        return x @ unpack(torch, words, scales, bits)[:, : x.shape[-1]].T

    # Neither this nor autograd ever holds more than a few rows as floats.
    if x.requires_grad or scales.requires_grad:
        recompute = torch.utils.checkpoint.checkpoint
        product = functools.partial(recompute, product, use_reentrant=False)
    rows = max(_UNPACKED_AT_ONCE * min(torch.get_num_threads(), 4) // x.shape[-1], 1)
    pieces = zip(words.split(rows), scales.split(rows), strict=True)
    result = torch.cat([product(x, *piece) for piece in pieces], -1)
    return result if bias is None else result + bias


def _embedding_in_torch(
    torch: Any, words: Any, scales: Any, index: Any, bits: int, width: int | None
) -> Any:
    words, scales = (torch.embedding(table, index.long()) for table in (words, scales))
    return unpack(torch, words, scales, bits)[..., :width]


def checked_group(words: Value, scales: Value, bits: int, width: int | None) -> int:
    """The length of a group. Rows of `width` weights may end inside their last."""
    require(bits in (4, 8), f"bits must be 4 or 8, not {bits}")
    require(words.dtype == "int32", f"the words must be int32, not {words.dtype}")
    require_floats(scales)
    shapes = f"words of {list(words.shape)} and scales of {list(scales.shape)}"
    require(not varies(width, *words.shape, *scales.shape), f"the shape of {shapes} cannot vary")
    paired = words.rank == scales.rank == 2 and words.shape[0] == scales.shape[0]
    require(paired and words.size and scales.size, f"{shapes} are not the rows of one matrix")
    held = words.shape[1] * 32 // bits
    group, rest = divmod(held, scales.shape[1])
    require(rest == group % GROUP == 0, f"{shapes} do not make groups of a multiple of {GROUP}")
    fits = width is None or held - group < width <= held
    require(fits, f"{shapes} hold {held} weights a row in {bits} bits, not {width}")
    return group


def pieces_of(graph: Graph, words: Value, scales: Value, axis: int = 0) -> list[dict[str, Value]]:
    """Runs of rows that fit a binding. Every reader of a weight gets the same blocks."""
    runs = graph.constants.cut(words, axis) if words.is_constant else [words]
    if len(runs) == 1:
        return [{"words": runs[0], "scales": scales}]
    pieces, start = [], 0
    for run in runs:
        part = scales.narrow(axis, start, run.shape[axis])
        part = graph.constants.packed(part, part.shape) if part.is_constant else part
        pieces.append({"words": run, "scales": part})
        start += run.shape[axis]
    return pieces


@operator(
    LINEAR,
    "Tensor input, Tensor words, Tensor scales, Tensor? bias, int bits",
    traits="relative",
    terms=lambda x, *others: x.shape[-1],
    reference=linear_in_torch,
)
def quantized_linear(
    graph: Graph, x: Value, words: Value, scales: Value, bias: Value | None, bits: int
) -> Value:
    require_floats(x)
    require(x.rank >= 1, "the input must have at least one dimension")
    checked_group(words, scales, bits, x.shape[-1])
    a = operand(graph, x.reshape((1, math.prod(x.shape[:-1]), x.shape[-1])), words.shape[0])
    products = [
        matvec.launch(graph, a, piece, piece["words"].shape[0], bits)
        for piece in pieces_of(graph, words, scales)
    ]
    product = graph.concatenate(products, 2) if a.size else graph.full((0,), 0.0, "float32")
    return add_bias(graph, product.reshape((*x.shape[:-1], words.shape[0])), bias)


@operator(
    EMBEDDING,
    "Tensor words, Tensor scales, Tensor indices, int bits, int? width=None",
    traits="relative",
    terms=lambda *arguments: 1,
    reference=_embedding_in_torch,
)
def quantized_embedding(
    graph: Graph, words: Value, scales: Value, index: Value, bits: int, width: int | None
) -> Value:
    group = checked_group(words, scales, bits, width)
    require_indices(index, words.shape[0])
    shape = (1, index.size, width or group * scales.shape[1])

    def take(piece: dict[str, Value], rows: Value) -> Value:
        length = piece["words"].shape[0]
        constants = {"bits": bits, "group": group, "LENGTH": length}
        kernel = each("rows", "quantized_embedding.wgsl", shape, 0, vector=True, **constants)
        inputs = {**piece, "index": rows.reshape([rows.size])}
        return graph.launch("take", [kernel], inputs, shape, fault=out_of_range(length))

    pieces = pieces_of(graph, words, scales)
    takers = [(piece["words"].shape[0], functools.partial(take, piece)) for piece in pieces]
    taken = take_from_pieces(graph, takers, index) if pieces[1:] else take(pieces[0], index)
    return taken.reshape((*index.shape, shape[2]))
