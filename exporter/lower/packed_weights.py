"""Keeps weights packed that were quantised elsewhere. Nothing is rounded again.

Export computes whatever is constant, which makes floats of them. So each matrix of the program is
looked up among the graph's dequantised constants, and gets their levels and scales back.
"""

from __future__ import annotations

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.fx import Node
from torch.fx.node import map_arg

from wgtorch.exporter.custom_ops.quantize_dequantize import DEQUANTIZERS, FAKES, Affine, name_of
from wgtorch.exporter.fx.constant_folding import fold
from wgtorch.exporter.fx.evaluation import working_copy
from wgtorch.exporter.rewrite.aten_graph import Capture
from wgtorch.ops.quantized import GROUP
from wgtorch.precision.conversion import Quantization
from wgtorch.precision.layers import find_matrices, rewritten, still_read
from wgtorch.precision.levels import NEAREST, Packed, grouped, words_of
from wgtorch.program.model import Program
from wgtorch.reference.distance import HALF_NORMAL
from wgtorch.reference.flow import Array

_NO_LAYER = "only the weights of linear layers and embeddings can stay packed"


@dataclass(frozen=True, eq=False)
class _Weight:
    """`floats` are exactly what export made of it. A plain cast need not be a weight at all."""

    affine: Affine
    floats: Array
    is_cast: bool


def keep_packed(program: Program, captured: Capture) -> Program:
    """It warns of every quantised weight that has to be stored as floats."""
    if not (weights := list(_weights(captured))):
        return program
    alike: dict[object, list[tuple[_Weight, bool]]] = defaultdict(list)
    for weight in weights:
        for turned in (False, True) if weight.floats.ndim == 2 else ():
            alike[_key(weight.floats.T if turned else weight.floats)].append((weight, turned))
    reasons = {weight: _NO_LAYER for weight in weights if not weight.is_cast}
    found = {}
    for matrix in find_matrices(program):
        for weight, turned in alike[_key(matrix.data)]:
            if np.array_equal(weight.floats.T if turned else weight.floats, matrix.data):
                if isinstance(outcome := _packed(weight.affine, turned), str):
                    reasons[weight] = outcome
                else:
                    found[matrix] = outcome
                    reasons.pop(weight, None)
    needed = still_read(program, found)
    packed = {m: found[m] for m in found if needed.isdisjoint(x.constant for x in m.layers)}
    counts = Counter(reasons.values())
    counts["other calls read the same weights"] = len(found) - len(packed)
    decisions = [
        f"{count} quantised weight{'s are' if count > 1 else ' is'} stored as floats: {reason}."
        for reason, count in (+counts).items()
    ]
    for decision in decisions:
        warnings.warn(decision, stacklevel=5)
    if not packed:
        return program
    # An ExecuTorch program is compared with the float module that it was made from.
    spread = 0.0 if captured.traced else NEAREST
    scheme = f"int{min(each.bits for each in packed.values())}"
    facts = Quantization(scheme, None, 0, "none", spread, [], decisions)
    metadata = {**program.metadata, "quantization": asdict(facts)}
    return replace(rewritten(program, packed), metadata=metadata)


def _weights(captured: Capture) -> Iterator[_Weight]:
    readers = DEQUANTIZERS | FAKES
    nodes = [n for n in captured.graph.nodes if name_of(n.target) in readers or _is_cast(n)]
    stored = captured.constants.values()
    has_bytes = any(getattr(each, "dtype", None) == torch.int8 for each in stored)
    if not (has_bytes or any(name_of(node.target) in readers for node in nodes)):
        return
    values, _ = fold(captured.graph, captured.constants, [])
    for node in filter(values.__contains__, nodes):
        given: Any = map_arg((node.args, node.kwargs), values.__getitem__)
        reader = readers.get(name_of(node.target))
        affine = reader(*given[0], **given[1]) if reader else Affine(given[0][0], 1.0)
        floats = values[node][0] if name_of(node.target) in FAKES else values[node]
        if floats.dim() > 1 and floats.numel():
            yield _Weight(affine, working_copy(floats).numpy(), is_cast=reader is None)


def _is_cast(node: Node) -> bool:
    """torchao multiplies by int8 levels as floats, and scales the product."""
    if node.target is not torch.ops.aten._to_copy.default:
        return False
    source, result = (each.meta.get("val") for each in (node.all_input_nodes[0], node))
    is_float = isinstance(result, torch.Tensor) and result.is_floating_point()
    return is_float and getattr(source, "dtype", None) == torch.int8


def _key(matrix: Array) -> object:
    return matrix.shape, matrix[0].tobytes()


def _packed(affine: Affine, turned: bool) -> Packed | str:
    """Or the reason that the format cannot hold it."""
    levels, scales = affine.centred, torch.as_tensor(affine.scales).float()
    scales = scales if scales.dim() == 2 else scales.reshape(1, -1)
    levels, scales = (levels.T, scales.T) if turned else (levels, scales)
    scales = scales.repeat_interleave(len(levels) // len(scales), 0)
    if scales.shape[1] > 1 and levels.shape[1] // scales.shape[1] % GROUP:
        return f"a scale must serve a whole row, or a multiple of {GROUP} neighbours in one"
    low, high = float(levels.min()), float(levels.max())
    bits = next((n for n in (4, 8) if -(2 ** (n - 1)) <= low and high < 2 ** (n - 1)), None)
    if bits is None or not torch.equal(levels, levels.round()):
        return "the levels, less their zero point, must be whole numbers that fit 8 bits"
    # A GPU may read a subnormal number as zero.
    exact = torch.equal(scales.half().float(), scales) and scales.abs().min() >= HALF_NORMAL
    words = words_of(grouped(levels).flatten(1), bits)
    stored = (scales.half() if exact else scales).contiguous().numpy()
    words.flags.writeable = stored.flags.writeable = False
    return Packed(words, stored, bits)
