"""What samples say about quantising: which weights matter, and how best to round them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch

from wgtorch.ops import quantized
from wgtorch.precision.layers import Matrix, rewritten
from wgtorch.precision.levels import Inputs, Packed, blank, grouped, pack, peaks
from wgtorch.precision.simulation import Listener, Sample, pull_back, steps
from wgtorch.program.model import Program
from wgtorch.reference.flow import Flow


def costs(
    flow: Flow, sample: Sample, matrices: Sequence[Matrix]
) -> tuple[dict[Matrix, float], Sample | None]:
    """How much each matrix would add to the outputs' squared error, at equal numbers of bits.

    A weight moves in proportion to the largest of its group, so no matrix has to be rounded.
    The outputs come second. Neither is found if they have no derivative.
    """
    layers = {layer.result: (m, layer) for m in matrices for layer in m.layers}
    wanted = {layer.input for _, layer in layers.values()}
    powers: dict[int, torch.Tensor] = {}
    found: dict[Matrix, float] = defaultdict(float)

    def watch(index: int, tensor: torch.Tensor) -> Listener | None:
        values = tensor.detach()
        if index in wanted:
            powers[index] = grouped(values).square().sum(-1)
        if index not in layers:
            return None
        matrix, layer = layers[index]

        def record(gradient: torch.Tensor) -> None:
            if layer.is_embedding:
                effect = grouped(gradient).square().sum(-1) * grouped(values).square().amax(-1)
            else:
                reach = torch.unflatten(peaks(matrix.data).square(), 0, (matrix.experts, -1)).mean(
                    0
                )
                effect = gradient.square() * (powers[layer.input] @ reach.T)
            found[matrix] += float(effect.nan_to_num(0, 0, 0).sum())

        return record

    if not (outputs := pull_back(flow, sample, watch)):
        return {}, None
    return {matrix: cost for matrix, cost in found.items() if 0 < cost < math.inf}, outputs


def calibrated(
    program: Program, samples: Sequence[Sample], bits: Mapping[Matrix, int]
) -> Iterator[tuple[Matrix, Packed]]:
    """Each matrix in turn, rounded for the inputs that the quantised layers before it give.

    The samples go through the program side by side, so only one layer's moments are ever held.
    """
    draft = rewritten(program, {m: blank(m.data.shape, count) for m, count in bits.items()})
    flow = Flow(draft)
    walks = [steps(flow, sample, lambda index, tensor: tensor) for sample in samples]
    users = sorted(((layer, m) for m in bits for layer in m.layers), key=lambda p: p[0].position)
    pending, read, inputs = iter(users), -1, None
    left = set(bits)
    for call in draft.chain:
        readers = [next(walk) for walk in walks]
        if call.name not in quantized.NAMES:
            continue
        layer, matrix = next(pending)
        if matrix not in left:
            continue
        # What suits one use of a shared matrix need not suit the others.
        fitted = not layer.is_embedding and len(matrix.layers) == 1
        if fitted and layer.choice is not None:
            rows = [(reader(call.args[0]), reader(call.args[3])) for reader in readers]
            packed = _pack_experts(matrix, bits[matrix], rows)
        else:
            if fitted and read != call.args[0]:
                read, inputs = call.args[0], None
                inputs = Inputs.of((reader(read) for reader in readers), matrix.data.shape[1])
            packed = pack(matrix.data, bits[matrix], inputs if fitted else None)
        words, scales = call.args[:2] if layer.is_embedding else call.args[1:3]
        for sample in samples:
            flow.at(sample).constants.update({words: packed.words, scales: packed.scales})
        yield matrix, packed
        left.remove(matrix)
        if not left:
            return


def _pack_experts(
    matrix: Matrix, bits: int, samples: Sequence[tuple[torch.Tensor, torch.Tensor]]
) -> Packed:
    """Each expert is rounded for the rows that chose it. A sample is rows and their choices."""
    parts = []
    for expert, weight in enumerate(np.split(matrix.data, matrix.experts)):
        own = (rows[choices % matrix.experts == expert] for rows, choices in samples)
        parts.append(pack(weight, bits, Inputs.of(own, weight.shape[1])))
    words, scales = np.vstack([p.words for p in parts]), np.vstack([p.scales for p in parts])
    words.flags.writeable = scales.flags.writeable = False
    return Packed(words, scales, bits, max(part.spread for part in parts))
