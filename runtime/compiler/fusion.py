"""Decides which nodes share a dispatch, and which results are written straight into place."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from wgtorch.ops.core.graph import Launch, Node, Pointwise
from wgtorch.ops.core.layout import Shape, compose
from wgtorch.ops.core.value import Block, Value

MAX_NODES = 40
"""Longer chains gain nothing measurable, and slow the driver's compiler."""
RESTORE = "restore"
"""The name of a copy into the state that is made only after a fault."""


@dataclass(eq=False)
class Group:
    """One dispatch: at most one launch, first, then pointwise nodes over the same coordinates.

    `feeders` are, for some of the launch's inputs, the pointwise work that loading one does.
    """

    nodes: list[Node]
    stored: list[Block] = field(default_factory=list)
    feeders: dict[str, Group] = field(default_factory=dict)

    @property
    def launch(self) -> Launch | None:
        return self.nodes[0] if isinstance(self.nodes[0], Launch) else None

    @property
    def shape(self) -> Shape:
        return self.nodes[0].result.shape

    @property
    def reads(self) -> list[Value]:
        return _outside_reads([n for each in (*self.feeders.values(), self) for n in each.nodes])

    @property
    def steps(self) -> list[Pointwise]:
        return [node for node in self.nodes if isinstance(node, Pointwise)]

    @property
    def narrowed(self) -> list[Block]:
        """The results that may overflow as they are stored. A copy of stored halves cannot."""
        results = {node.result for node in self.nodes}
        copies = {
            node.result
            for node in self.steps
            if node.name in ("copy", RESTORE)
            and all(v.block not in results and v.located().block.half for v in node.reads)
        }
        return [b for b in self.stored if b.whole.located().block.half and b not in copies]

    def fits(self, bindings: int, guarded: Collection[Block]) -> bool:
        """One that can fault, or that writes a `guarded` block, also binds the status."""
        written = {block.whole.located().block for block in self.stored}
        blocks = written | {value.located().block for value in self.reads}
        faults = any(node.fault for node in self.nodes) or bool(self.narrowed)
        status = faults or not written.isdisjoint(guarded)
        return len(self.nodes) <= MAX_NODES and len(blocks) + status <= bindings


def seen_through(view: Value, operand: Value) -> Value:
    """The elements of a pointwise node's operand that make a view of its result."""
    return Value(operand.block, compose(view.layout, operand.layout)).located()


def place(nodes: list[Node], immovable: Iterable[Block]) -> list[Node]:
    """Drop copies into concatenations and outputs, by making their sources live there."""
    fixed = set(immovable)
    kept = []
    for node in nodes:
        if isinstance(node, Pointwise) and node.name == "copy" and _can_move(node, fixed):
            source = node.reads[0].block
            source.home, node.result.parts = node.result.home, [source]
        else:
            kept.append(node)
    return kept


def _can_move(copy: Pointwise, fixed: set[Block]) -> bool:
    source, home = copy.reads[0], copy.result.home
    block = source.block
    if home is None or block.home is not None or block in fixed or source.is_constant:
        return False
    home = home.located()
    loses_precision = home.block.half and not block.half
    # The source's other readers would pay for a transposed home on every load.
    contiguous = home.layout[-1].collapsed().strides[-1:] in ((), (1,))
    return source.is_whole and source.shape == block.shape and contiguous and not loses_precision


def group(
    phases: Sequence[list[Node]], bindings: int, guarded: Collection[Block], *, fuse: bool
) -> list[list[Group]]:
    """Join each pointwise node to the dispatch that makes its newest operand, where it can.

    No dispatch spans two phases.
    """
    readers: dict[Block, list[Node]] = defaultdict(list)
    for node in itertools.chain(*phases):
        for value in node.reads:
            readers[value.block].append(node)
    groups: list[Group] = []
    made_in: dict[Block, int] = {}

    def ready_after(block: Block) -> int:
        for part in _parts_first(block, made_in):
            made_in[part] = max((made_in[inner] for inner in part.parts), default=-1)
        return made_in[block]

    def stored(members: list[Node]) -> list[Block]:
        inside = set(members)
        results = (block for member in members for block in member.results)
        return [b for b in results if b.home or any(r not in inside for r in readers[b])]

    def fits(members: list[Node]) -> bool:
        return Group(members, stored(members)).fits(bindings, guarded)

    def reads_in_step(node: Node, position: int) -> bool:
        """Whether the node needs, from that dispatch, only the element being stored."""
        host = groups[position]
        results = {member.result for member in host.nodes}
        return node.result.shape == host.shape and all(
            value.block in results and value.is_whole
            for value in node.reads
            if ready_after(value.block) == position
        )

    def add(node: Node, start: int) -> None:
        sources = sorted({at for v in node.reads if (at := ready_after(v.block)) >= start})
        position = len(groups)
        joins = fuse and isinstance(node, Pointwise) and sources
        if joins and reads_in_step(node, sources[-1]) and fits([*groups[sources[-1]].nodes, node]):
            position = sources.pop()
        if position == len(groups):
            groups.append(Group([]))
        members = groups[position].nodes
        members.append(node)
        made_in.update(dict.fromkeys(node.results, position))
        if not fuse or isinstance(node, Launch):
            return
        # An earlier pointwise dispatch that feeds only this node moves in too: a * b + c * d.
        for source in sources:
            feeder = groups[source]
            merged = [*members[:-1], *feeder.nodes, node]
            private = not set(stored([*feeder.nodes, node])) - {node.result}
            if not feeder.launch and private and reads_in_step(node, source) and fits(merged):
                made_in.update((moved.result, position) for moved in feeder.nodes)
                members[:], feeder.nodes = merged, []

    starts = []
    for phase in phases:
        starts.append(len(groups))
        for node in phase:
            add(node, starts[-1])
    return [
        [Group(each.nodes, stored(each.nodes)) for each in groups[start:end] if each.nodes]
        for start, end in itertools.pairwise([*starts, len(groups)])
    ]


def completion(groups: list[Group], blocks: Iterable[Block]) -> dict[Block, int]:
    """For each block that is in memory at some point, the dispatch that finishes writing it."""
    after = {block: position for position, each in enumerate(groups) for block in each.stored}
    seen = dict(after)
    for block in blocks:
        for part in _parts_first(block, seen):
            seen[part] = -1
            if part.parts and all(inner in after for inner in part.parts):
                after[part] = max(after[inner] for inner in part.parts)
    return after


def _parts_first(block: Block, known: dict[Block, int]) -> list[Block]:
    """The block and its nested parts that are not yet known, innermost first."""
    found, pending = [], [block]
    while pending:
        if (current := pending.pop()) not in known:
            found.append(current)
            pending += current.parts
    return found[::-1]


def _outside_reads(nodes: list[Node]) -> list[Value]:
    results = {node.result for node in nodes}
    return [v for node in nodes for v in node.reads if v.size and v.block not in results]
