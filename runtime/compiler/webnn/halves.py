"""The form of an fp16 program for an NPU, which is fast only where its operands are float16.

WebNN does not say in what precision a sum is kept. So only short products, and the plain work that
follows them, are narrowed. Norms, softmax, attention and reductions stay in float32.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from wgtorch.ops.core.sizes import largest, varies
from wgtorch.program.messages import describe_call
from wgtorch.program.model import Program
from wgtorch.runtime.compiler.masks import masked
from wgtorch.runtime.compiler.webnn.graph import FLOAT, Node, call, each, nodes_in
from wgtorch.runtime.compiler.webnn.lowering import Lowered, add_node, kept_values

HALF = "float16"
LONGEST_SUM = 2048
"""Past this, adding 1 in float16 changes nothing."""
_LEAST, _MOST = float(np.finfo(HALF).tiny), float(np.finfo(HALF).max)
_TERMS: dict[str, Callable[[Node], int]] = {
    "conv2d": lambda node: node.args[1].size // node.shape[3],
    "convTranspose2d": lambda node: node.args[1].size // node.shape[3],
    "gemm": lambda node: node.args[0].shape[-1],
    "matmul": lambda node: node.args[0].shape[-1],
}
"""The products, with the length of each one's sums."""
_PLAIN = (
    "add sub mul relu clamp leakyRelu sigmoid tanh gelu hardSwish hardSigmoid maxPool2d resample2d "
    "reshape transpose slice concat expand pad dequantizeLinear"
)
_LITERALS = ("constant", "scalar")
_OVERFLOW = "a value is not finite in float16: load the model with float16 set to false"


def narrowed(program: Program, lowered: Lowered) -> Lowered | None:
    """The same values, still float32 where they cross to the page. None if nothing would change."""
    narrow = _narrow_nodes(program, lowered)
    if not narrow:
        return None
    result = Lowered({}, {}, [])
    made: dict[Node, Node] = {}

    @functools.cache
    def converted(node: Node, dtype: str) -> Node:
        own = made[node]
        if node.dtype != FLOAT or own.dtype == dtype:
            return own
        if node.op in _LITERALS:
            return replace(own, dtype=dtype)
        return call("cast", [own, dtype], own.shape, dtype)

    def operands(argument: Any, dtype: str) -> Any:
        if isinstance(argument, dict):
            return {key: operands(item, dtype) for key, item in argument.items()}
        if isinstance(argument, list | tuple):
            return [operands(item, dtype) for item in argument]
        return converted(argument, dtype) if isinstance(argument, Node) else argument

    for node, position in lowered.nodes.items():
        arguments = tuple(operands(node.args, HALF if node in narrow else FLOAT))
        made[node] = replace(node, args=arguments, dtype=HALF if node in narrow else node.dtype)
        add_node(result.nodes, made[node], position)
    for index, node in lowered.values.items():
        result.values[index] = converted(node, FLOAT)
        add_node(result.nodes, result.values[index], lowered.nodes[node])
    result.faults.extend((message, made[node]) for message, node in lowered.faults)
    for node in _watched(program, lowered, narrow):
        position = lowered.nodes[node]
        most = each("abs", converted(node, HALF)).reduce("Max").to(FLOAT)
        # Some devices stop at the largest number, and give no infinity.
        flag = (~(most < _MOST)).to(FLOAT).reshape([1])
        add_node(result.nodes, flag, position)
        where = "an input" if node.op == "input" else describe_call(program, position or 0)
        result.faults.append((f"{where}: {_OVERFLOW}", flag))
    return result


def _narrow_nodes(program: Program, lowered: Lowered) -> set[Node]:
    """A call's nodes are all narrowed, or none."""
    calls: dict[int | None, list[Node]] = defaultdict(list)
    for node, position in lowered.nodes.items():
        if node.dtype == FLOAT and node.op not in (*_LITERALS, "input"):
            calls[position].append(node)
    wide, narrow = masked(program), set[Node]()
    for position, nodes in calls.items():
        results = () if position is None else program.writes(program.chain[position])
        if {program.tensor(index).dtype for index in results} != {HALF} or wide & {*results}:
            continue
        ops = {node.op for node in nodes}
        read = {x for node in nodes for x in nodes_in(node.args) if x.dtype == FLOAT} - {*nodes}
        literals = {x for x in read if x.op in _LITERALS}
        # Plain work only goes on in float16. What is float32 already may hold a mask's infinities.
        begins = not ops.isdisjoint(_TERMS) or read - literals <= narrow
        if begins and all(_is_safe(node, ops) for node in (*nodes, *literals)):
            narrow.update(nodes)
    return narrow


def _is_safe(node: Node, beside: set[str]) -> bool:
    if node.op in _TERMS:
        return largest(_TERMS[node.op](node)) <= LONGEST_SUM
    if node.data is not None:
        return node.data.dtype == HALF and bool(np.isfinite(node.data).all())
    if node.op == "scalar":
        return _fits(node.args[0])
    if node.op == "pad":
        return "maxPool2d" in beside or _fits(node.args[3].get("value", 0))
    return node.op in _PLAIN.split()


def _fits(number: float) -> bool:
    return not varies(number) and (number == 0 or _LEAST <= abs(number) < _MOST)


def _watched(program: Program, lowered: Lowered, narrow: set[Node]) -> list[Node]:
    """Where an overflow still shows: a product or a norm would make NaN, which a layer may lose."""
    ends = {lowered.values[index] for index in kept_values(program)}
    live, watched = ends | {flag for _, flag in lowered.faults}, ends & narrow
    for node in reversed(lowered.nodes):
        if node in live:
            live.update(read := set(nodes_in(node.args)))
            if node not in narrow:
                watched |= read & narrow
            elif node.op in _TERMS:
                watched |= {x for x in read if x.op not in (*_LITERALS, "dequantizeLinear")}
    return [node for node in lowered.nodes if node in watched]
