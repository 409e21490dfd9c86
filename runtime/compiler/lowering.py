"""From a Program to a graph of kernels, with duplicate and unread work left out."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from wgtorch.errors import WgtorchError
from wgtorch.ops.core.constants import stored
from wgtorch.ops.core.graph import Graph, Node
from wgtorch.ops.core.registry import find
from wgtorch.ops.core.target import Target
from wgtorch.ops.core.value import Block, Source, Value
from wgtorch.program.messages import describe_call
from wgtorch.program.model import Call, Program, Tensor, TensorList
from wgtorch.runtime.compiler.passes import PASSES
from wgtorch.runtime.compiler.passes.chain import Chain

MAX_LEVELS = 3
"""A view deeper than this is copied: each level costs its readers a round of divisions."""


@dataclass(frozen=True)
class Lowered:
    """`values` is keyed by index in the program; `inputs` lists the tensor inputs among them."""

    graph: Graph
    nodes: list[Node]
    values: dict[int, Value]
    inputs: list[int]
    outputs: list[Block]


def lower(program: Program, target: Target, *, fuse: bool) -> Lowered:
    graph = Graph(target, fuse=fuse)
    values: dict[int, Value] = {}
    for index, entry in enumerate(program.values):
        if isinstance(entry, Tensor) and entry.data is not None:
            values[index] = stored(Source(entry.data.view, index), entry.shape, entry.dtype)
    inputs = [index for index in program.input_ids if isinstance(program.values[index], Tensor)]
    for index in inputs:
        values[index] = graph.input(program.tensor(index).shape, program.tensor(index).dtype)

    chain = Chain(program, target)
    done: dict[Hashable, list[Value]] = {}
    for position, call in enumerate(program.chain):
        key = _identity(program, call, values) if fuse else position
        if key not in done:
            graph.call = position
            try:
                done[key] = _lower_call(graph, chain, call, values)
            except WgtorchError as error:
                raise WgtorchError(f"{describe_call(program, position)}: {error}") from None
        values.update(zip(program.writes(call), done[key], strict=True))

    graph.call = -1
    outputs = []
    for index in program.output_ids:
        outputs.append(Block(values[index].shape, values[index].dtype))
        graph.assemble(outputs[-1], [(values[index], outputs[-1].whole)])
    return Lowered(graph, _needed(graph.nodes, outputs), values, inputs, outputs)


def _lower_call(graph: Graph, chain: Chain, call: Call, values: dict[int, Value]) -> list[Value]:
    program = chain.program
    declared = [program.tensor(index) for index in program.writes(call)]
    graph.result_dtype = declared[0].dtype if declared else None
    newest_before, first_node = Block((), "float32").serial, len(graph.nodes)
    offers = filter(None, (each(chain, call) for each in PASSES if graph.fuse))
    result: Value | Sequence[Value]
    if offer := next(offers, None):
        result = offer(graph, values)
    else:
        result = find(call.name).lower(graph, program.arguments(call, values))
    results = [result] if isinstance(result, Value) else list(result)
    results = [graph.copy(value) if len(value.layout) > MAX_LEVELS else value for value in results]
    # A result that the call itself builds on, such as a norm's mean, must not be rounded first.
    built_on = {value.block for node in graph.nodes[first_node:] for value in node.reads}
    for value, tensor in zip(results, declared, strict=True):
        block = value.located().block
        if block.serial > newest_before and block.recipe is None and block not in built_on:
            block.half = value.is_float and tensor.dtype == "float16"
    return results


def _identity(program: Program, call: Call, values: dict[int, Value]) -> Hashable:
    """Equal for calls that compute the same thing and store it in the same way."""

    def argument(index: int) -> Hashable:
        entry = program.values[index]
        if isinstance(entry, TensorList):
            return tuple(argument(item) for item in entry.items)
        # The text tells 1 from 1.0 and True, and 0.0 from -0.0.
        return values[index] if isinstance(entry, Tensor) else repr(entry)

    dtypes = tuple(program.tensor(index).dtype for index in program.writes(call))
    return call.name, tuple(argument(index) for index in call.args[:-1]), dtypes


def _needed(nodes: list[Node], outputs: list[Block]) -> list[Node]:
    makers = {node.result: node for node in nodes}
    live: set[Block] = set()
    pending = list(outputs)
    while pending:
        block = pending.pop()
        if block not in live:
            live.add(block)
            pending += block.parts
            if block in makers:
                pending += [value.block for value in makers[block].reads if value.size]
    return [node for node in nodes if node.result in live]
