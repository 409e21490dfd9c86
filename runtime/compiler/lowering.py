"""From a Program to a graph of kernels, with duplicate and unread work left out."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

from wgtorch.environment import variable
from wgtorch.errors import WgtorchError, require
from wgtorch.ops import excitation
from wgtorch.ops.core.constants import stored
from wgtorch.ops.core.graph import Graph, Node
from wgtorch.ops.core.layout import Strided
from wgtorch.ops.core.registry import find
from wgtorch.ops.core.sizes import Point, symbols_of
from wgtorch.ops.core.target import Target
from wgtorch.ops.core.value import Block, Source, Value, working_dtype
from wgtorch.program.contents import numbers_in
from wgtorch.program.messages import describe_call
from wgtorch.program.model import Call, Program, Tensor, TensorList
from wgtorch.program.sizing import specialised
from wgtorch.runtime.compiler.masks import masked
from wgtorch.runtime.compiler.passes import PASSES
from wgtorch.runtime.compiler.passes.chain import Chain

MAX_LEVELS = 3
"""A view deeper than this is copied: each level costs its readers a round of divisions."""


@dataclass(frozen=True)
class Schedule:
    """The work of one run, after that on held inputs. `values` is keyed by index in the program.

    `commits` end the run by copying new values into the state. `versions` are, for each state
    that is written in place instead, the blocks that stand for it before and after each write.
    """

    program: Program
    values: dict[int, Value]
    nodes: list[Node]
    outputs: list[Block]
    commits: list[Node]
    versions: dict[int, list[Block]]


@dataclass(frozen=True)
class Lowered:
    """The schedules share their inputs, outputs, state and weights. The first suits any sizes."""

    graph: Graph
    inputs: dict[int, Block]
    state: list[Block]
    held: list[Node]
    schedules: list[Schedule]


def lower(
    program: Program,
    target: Target,
    *,
    fuse: bool,
    points: Sequence[Point] = (),
    in_place: Collection[int] = (),
) -> Lowered:
    """Each of the `points` fixes some sizes for a further schedule. `in_place` numbers states."""
    graph = Graph(target, fuse=fuse)
    graph.has_sizes, graph.has_state = bool(program.sizes), bool(program.state)
    shared: dict[int, Value] = {}
    for index, entry in enumerate(program.values):
        if isinstance(entry, Tensor) and entry.data is not None:
            shared[index] = stored(Source(entry.data.view, index), entry.shape, entry.dtype)
    inputs = {i: _block(program, i) for i in program.input_ids if _is_tensor(program, i)}
    outputs = [_block(program, index) for index in program.output_ids]
    state = [_block(program, each.read) for each in program.state]
    # Without shader-f16 a shader can still unpack f16 weights, but not write half a word.
    for each, block in zip(program.state, state, strict=True):
        block.half = target.f16 and program.tensor(each.read).dtype == "float16"
    halves = _halves(program) if target.f16 else set()

    first, rest = _order(program)
    shared |= {index: block.whole for index, block in inputs.items()}
    _lower_calls(graph, program, first, shared, halves)
    held = graph.nodes

    def schedule(fixed: Program) -> Schedule:
        def within(block: Block, index: int) -> Block:
            shape = fixed.tensor(index).shape
            return Block(shape, block.dtype, home=Value(block, (Strided.dense(shape),)))

        graph.nodes, values, results = [], dict(shared), outputs
        if fixed is not program:
            values |= {index: within(block, index).whole for index, block in inputs.items()}
            results = list(map(within, outputs, program.output_ids))
        found = [within(b, each.read) for b, each in zip(state, program.state, strict=True)]
        values |= {each.read: b.whole for b, each in zip(found, program.state, strict=True)}
        versions = {number: [found[number]] for number in in_place}
        graph.overwritable = {chain[0]: chain for chain in versions.values()}
        _lower_calls(graph, fixed, rest, values, halves)

        graph.call = -1
        for index, block in zip(program.output_ids, results, strict=True):
            graph.assemble(block, [(values[index], block.whole)])
        newest = [versions.get(number, [block])[-1] for number, block in enumerate(found)]
        changes = {
            block: value
            for block, each in zip(newest, program.state, strict=True)
            if not ((value := values[each.write]).block is block and value.is_whole)
        }
        for block, value in changes.items():
            changes[block] = graph.copy(value) if value.block in changes else value
        nodes, graph.nodes = graph.nodes, []
        for block, value in changes.items():
            graph.assemble(Block(block.shape, block.dtype), [(value, block.whole)])
        wanted = [*results, *newest, *(node.result for node in graph.nodes)]
        nodes = excitation.fused(graph, nodes, _needed([*held, *nodes, *graph.nodes], wanted))
        needed.update(_needed([*held, *nodes, *graph.nodes], wanted))
        return Schedule(
            fixed, values, [n for n in nodes if n in needed], results, graph.nodes, versions
        )

    needed: set[Node] = set()
    schedules = [schedule(program), *(schedule(specialised(program, at)) for at in points)]
    return Lowered(graph, inputs, state, [node for node in held if node in needed], schedules)


def _is_tensor(program: Program, index: int) -> bool:
    return isinstance(program.values[index], Tensor)


def _block(program: Program, index: int) -> Block:
    return Block(program.tensor(index).shape, working_dtype(program.tensor(index).dtype))


def _halves(program: Program) -> set[int]:
    """The results to store in float16."""
    results = (index for call in program.chain for index in program.writes(call))
    declared = {index for index in results if program.tensor(index).dtype == "float16"}
    return declared and declared - masked(program)


def _order(program: Program) -> tuple[list[int], list[int]]:
    """The positions of the calls that need only held inputs, and of the others.

    With state, calls that need only sizes lead the others. Some can fault, such as a look-up by
    position, and no state is written in place before the last that can.
    """
    if not (program.state or program.held_ids):
        return [], list(range(len(program.chain)))
    held, sized, changing = range(3)
    steady = {*symbols_of(*(n for i in program.held_ids for n in numbers_in(program.values[i])))}
    kinds = {index: held if index in program.held_ids else changing for index in program.given_ids}
    positions: list[list[int]] = [[], [], []]
    for position, call in enumerate(program.chain):
        named = (*call.args, *program.reads(call), *program.writes(call))
        symbols = symbols_of(*(n for index in named for n in numbers_in(program.values[index])))
        least = held if program.held_ids and steady.issuperset(symbols) else sized
        kind = max(least, *(kinds.get(index, held) for index in named))
        kinds |= dict.fromkeys(program.writes(call), kind)
        positions[kind].append(position)
    return positions[held], positions[sized] + positions[changing]


def _lower_calls(
    graph: Graph,
    program: Program,
    positions: Sequence[int],
    values: dict[int, Value],
    halves: Collection[int],
) -> None:
    chain = Chain(program, graph.target)
    done: dict[Hashable, list[Value]] = {}
    for position in positions:
        call = program.chain[position]
        key = _identity(program, call, values) if graph.fuse else position
        if key not in done:
            graph.call = position
            try:
                done[key] = _lower_call(graph, chain, call, values, halves)
            except WgtorchError as error:
                raise WgtorchError(f"{describe_call(program, position)}: {error}") from None
        values.update(zip(program.writes(call), done[key], strict=True))


def packs_f16() -> bool:
    """Whether the user leaves kernels free to add up in f16 where calibration allows."""
    setting = variable("WGTORCH_PACKED_F16")
    require(setting in ("", "0", "1"), f"WGTORCH_PACKED_F16 must be 0 or 1, not {setting!r}")
    return setting != "0"


def _lower_call(
    graph: Graph, chain: Chain, call: Call, values: dict[int, Value], halves: Collection[int]
) -> list[Value]:
    program = chain.program
    declared = [program.tensor(index) for index in program.writes(call)]
    graph.result_dtype = declared[0].dtype if declared else None
    in_half = program.in_half(program.reads(call))
    graph.fragment = graph.target.fragment if in_half else None
    stored_in_half = in_half and graph.target.f16 and graph.result_dtype == "float16"
    graph.calibration = call.calibration if stored_in_half and packs_f16() else None
    graph.in_half = in_half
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
    for value, tensor, index in zip(results, declared, program.writes(call), strict=True):
        require(value.shape == tensor.shape, f"it gives {list(value.shape)} at some sizes")
        block = value.located().block
        if block.serial > newest_before and block.recipe is None and block not in built_on:
            block.half = value.is_float and index in halves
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
    makers = {block: node for node in nodes for block in node.results}
    live: set[Block] = set()
    pending = list(outputs)
    while pending:
        block = pending.pop()
        if block not in live:
            live.add(block)
            pending += block.parts
            if block in makers:
                pending += [value.block for value in makers[block].reads if value.size]
    return [node for node in nodes if not live.isdisjoint(node.results)]
