"""Finds a program's linear layers and embeddings, and puts quantised ones in their place."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from wgtorch.ops import experts, quantized
from wgtorch.ops.core.layout import gather
from wgtorch.ops.core.target import Target
from wgtorch.precision.levels import Packed
from wgtorch.program.memory import plan_memory
from wgtorch.program.model import Call, Entry, Null, Program, Scalar, Tensor
from wgtorch.program.passes import remove_dead_code
from wgtorch.reference.flow import Array
from wgtorch.runtime.compiler.passes.chain import Chain


@dataclass(frozen=True)
class _Form:
    """Which argument is which. A `transposed` weight has a column for each output."""

    input: int
    weight: int
    bias: int | None = None
    transposed: bool = False
    choice: int | None = None


_EMBEDDING = "aten.embedding.default"
_FORMS = {
    "aten.linear.default": _Form(0, 1, 2),
    "aten.mm.default": _Form(0, 1, transposed=True),
    "aten.addmm.default": _Form(1, 2, 0, transposed=True),
    _EMBEDDING: _Form(1, 0),
    experts.LINEAR: _Form(0, 1, choice=2),
}


@dataclass(frozen=True)
class Layer:
    """The call at `position`. The rest are indices in the program's values."""

    position: int
    is_embedding: bool
    input: int
    bias: int | None
    result: int
    constant: int
    """What its weight is a view of."""
    choice: int | None = None
    """Each row's expert, if the layer has experts."""


@dataclass(frozen=True, eq=False)
class Matrix:
    """A weight with a row for each output or index, and every layer that uses it.

    The weights of several `experts` are stacked.
    """

    data: Array
    name: str
    experts: int = 1
    layers: list[Layer] = field(default_factory=list)

    @property
    def is_table(self) -> bool:
        return any(layer.is_embedding for layer in self.layers)


def find_matrices(program: Program) -> list[Matrix]:
    """In order of first use. Equal ones are one matrix, even if one is stored transposed."""
    chain, matrices = Chain(program, Target()), list[Matrix]()
    alike: dict[object, list[Matrix]] = {}
    for position, call in enumerate(program.chain):
        if (form := _FORMS.get(call.name)) is None or not _is_plain(chain, call):
            continue
        traced = chain.trace(call.args[form.weight])
        constant, view = program.tensor(traced.index).data, traced.view
        if constant is None or constant.dtype.kind != "f" or view.rank < 2 or not view.size:
            continue
        if any(level.varies for level in view.layout):
            continue
        data = gather(constant, view.layout)
        data = data.T if form.transposed else data
        shape, data = data.shape, data.reshape(-1, data.shape[-1])
        peers = alike.setdefault((shape, data.dtype, data[0].tobytes()), [])
        if (matrix := next((m for m in peers if _are_equal(m.data, data)), None)) is None:
            module = call.source.module if call.source else ""
            matrix = Matrix(data, module or f"call {position}", len(data) // shape[-2])
            peers.append(matrix)
            matrices.append(matrix)
        given = call.args[:-1]
        bias = given[form.bias] if form.bias is not None and form.bias < len(given) else None
        choice = None if form.choice is None else given[form.choice]
        indices = given[form.input], bias, call.args[-1], traced.index, choice
        matrix.layers.append(Layer(position, call.name == _EMBEDDING, *indices))
    return matrices


def _is_plain(chain: Chain, call: Call) -> bool:
    return call.name != "aten.addmm.default" or chain.options(call)[3:] == [1, 1]


def routers(program: Program, matrices: Sequence[Matrix]) -> set[Matrix]:
    """Those that score the experts: a choice is made from their results, with no layer between."""
    layers = {layer.position: matrix for matrix in matrices for layer in matrix.layers}
    deciding = {layer.choice for matrix in matrices for layer in matrix.layers}
    counts, found = {matrix.experts for matrix in matrices}, set()
    for position, call in reversed(list(enumerate(program.chain))):
        if deciding.intersection(program.writes(call)):
            if position not in layers:
                deciding.update(program.reads(call))
            elif len(layers[position].data) in counts:
                found.add(layers[position])
    return found


def still_read(program: Program, matrices: Iterable[Matrix]) -> set[int]:
    """The tensors that the program would need if these matrices were quantised."""
    layers = {layer.position: layer for matrix in matrices for layer in matrix.layers}
    needed = set(program.kept_ids)
    for position, call in reversed(list(enumerate(program.chain))):
        if layer := layers.get(position):
            needed.update(i for i in (layer.input, layer.bias, layer.choice) if i is not None)
        elif needed.intersection(program.writes(call)):
            needed.update(program.reads(call))
    return needed


def rewritten(program: Program, packed: Mapping[Matrix, Packed]) -> Program:
    """The program with these weights, and without the floats that they replace."""
    values, chain = list(program.values), list(program.chain)

    def add(entry: Entry) -> int:
        values.append(entry)
        return len(values) - 1

    null = add(Null())
    # Layers that read one tensor run as one product only if their scales have one dtype.
    wide = {x.input for m, each in packed.items() for x in m.layers if each.scales.itemsize > 2}
    for matrix, each in packed.items():
        scales = each.scales
        if any(layer.input in wide and not layer.is_embedding for layer in matrix.layers):
            scales = scales.astype("float32")
            scales.flags.writeable = False
        weight = [add(Tensor(a.shape, a.dtype.name, a)) for a in (each.words, scales)]
        bits, width = add(Scalar(each.bits)), add(Scalar(matrix.data.shape[1]))
        for layer in matrix.layers:
            args: tuple[int, ...]
            if layer.is_embedding:
                name, args = quantized.EMBEDDING, (*weight, layer.input, bits, width)
            elif layer.choice is not None:
                count = add(Scalar(matrix.experts))
                name = quantized.EXPERT_LINEAR
                args = (layer.input, *weight, layer.choice, bits, count)
            else:
                bias = null if layer.bias is None else layer.bias
                name, args = quantized.LINEAR, (layer.input, *weight, bias, bits)
            call = chain[layer.position]
            chain[layer.position] = replace(call, name=name, args=(*args, layer.result))
    return plan_memory(remove_dead_code(replace(program, chain=tuple(chain), values=tuple(values))))


def _are_equal(first: Array, second: Array) -> bool:
    """Tied weights mostly lie in the same memory."""
    same_place = first.__array_interface__ == second.__array_interface__
    return same_place or np.array_equal(first, second)
