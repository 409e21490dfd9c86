"""A whole Program as WebNN nodes, or every reason why it cannot be."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from wgtorch.errors import WgtorchError, require
from wgtorch.ops.core.registry import find
from wgtorch.program.generation import generates
from wgtorch.program.messages import describe_call
from wgtorch.program.model import Program, Tensor
from wgtorch.program.networks import Model
from wgtorch.runtime.compiler.webnn import images, products
from wgtorch.runtime.compiler.webnn.graph import (
    FLOAT,
    INT,
    LOWERINGS,
    Node,
    Site,
    constant,
    nodes_in,
    require_elements,
    working,
)

__all__ = ["LOWERINGS", "Lowered", "images", "lone", "lower", "port_type", "products"]


@dataclass(frozen=True)
class Lowered:
    """`nodes` are in the order of building, each with the call that first needs it."""

    nodes: dict[Node, int | None]
    values: dict[int, Node]
    """By index in the program's values, in the types that cross to the page."""
    faults: list[tuple[str, Node]]


def port_type(dtype: str) -> str:
    return FLOAT if dtype.startswith("float") else INT


def lone(program: Program | Model) -> Program:
    if isinstance(program, Model):
        raise WgtorchError("WebNN runs one network, and not a model of several")
    return program


def kept_values(program: Program) -> set[int]:
    return {*program.output_ids, *(each.write for each in program.state)}


def lower(program: Program) -> Lowered:
    require(not generates(program), "WebNN cannot generate text: its shapes are fixed")
    values = _sources(program)
    kept = kept_values(program)
    read = kept.union(*map(program.reads, program.chain))
    lowered = Lowered({}, {}, [])
    refusals = []
    for position, call in enumerate(program.chain):
        results, where = program.writes(call), describe_call(program, position)
        if not read.intersection(results):
            continue
        first = program.tensor(results[0])
        site = Site(first.shape, first.dtype, [index in read for index in results])
        try:
            require(call.name in LOWERINGS, "it has no lowering")
            arguments = find(call.name).taken(program.arguments(call, values))
            made = LOWERINGS[call.name](site, *arguments)
            made = [made] if isinstance(made, Node) else made
            require(not any(site.read[len(made) :]), "WebNN gives only its first result")
            for index, node in zip(results, made, strict=False):
                if index in read:
                    dtype = program.tensor(index).dtype
                    values[index] = node.to(working(dtype))
                    if index in kept or node.size != 0:
                        require_elements(node)
                        lowered.values[index] = values[index].to(port_type(dtype))
                        add_node(lowered.nodes, lowered.values[index], position)
        except WgtorchError as error:
            refusals.append(f"{where}: {error}")
            values |= {index: _input(program, index) for index in results}
        for message, node in site.faults:
            lowered.faults.append((f"{where}: {message}", node))
            add_node(lowered.nodes, node, position)
    require(not refusals, "\n  ".join(["WebNN cannot run these calls:", *refusals]))
    for index in sorted(kept - lowered.values.keys()):
        require_elements(values[index])
        lowered.values[index] = values[index].to(port_type(program.tensor(index).dtype))
        add_node(lowered.nodes, lowered.values[index], None)
    return lowered


def _input(program: Program, index: int, name: str = "") -> Node:
    tensor = program.tensor(index)
    node = Node("input", (name,), tensor.shape, port_type(tensor.dtype))
    return node.to(working(tensor.dtype)) if tensor.size != 0 else node


def _sources(program: Program) -> dict[int, Node]:
    """Inputs and state, named by their order, and the constants."""
    given = [index for index in program.given_ids if isinstance(program.values[index], Tensor)]
    values = {index: _input(program, index, f"in{n}") for n, index in enumerate(given)}
    for index, entry in enumerate(program.values):
        if isinstance(entry, Tensor) and entry.data is not None:
            data, dtype = entry.data, working(entry.dtype)
            fits = entry.dtype != "int64" or np.array_equal(data, data.astype(INT))
            require(fits, f"the constant at value {index} does not fit in 32 bits")
            values[index] = constant(data if entry.dtype == "float16" else np.asarray(data, dtype))
    return values


def add_node(nodes: dict[Node, int | None], node: Node, position: int | None) -> None:
    if node not in nodes:
        for operand in nodes_in(node.args):
            add_node(nodes, operand, position)
        nodes[node] = position
