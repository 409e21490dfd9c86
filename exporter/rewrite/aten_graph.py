"""The decomposed graph of a model: what is lowered, and what `Source.nodes` refers to."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, Node

from wgtorch.errors import WgtorchError, require
from wgtorch.exporter.custom_ops.experts import grouped_products, read_weights_in_place
from wgtorch.exporter.fx.arguments import named_arguments
from wgtorch.exporter.fx.constant_folding import is_static
from wgtorch.exporter.fx.evaluation import eager_copy
from wgtorch.exporter.fx.internals import OpOverload, pytree
from wgtorch.exporter.fx.patches import for_varying_sizes
from wgtorch.exporter.fx.provenance import module_path, place_of
from wgtorch.exporter.fx.pytrees import flatten_result, name_inputs, user_inputs
from wgtorch.exporter.fx.refusals import sizes_suspected
from wgtorch.exporter.rewrite.casts import keep_roundings, state_epsilons
from wgtorch.exporter.rewrite.complex_numbers.splitting import split_complex
from wgtorch.exporter.rewrite.decomposition import core_table
from wgtorch.exporter.rewrite.discarded_casts import spare_discarded_casts
from wgtorch.exporter.rewrite.float_ranges import count_in_whole_steps
from wgtorch.exporter.rewrite.masked_indexing import restate_selections
from wgtorch.exporter.rewrite.strides import restate_strides
from wgtorch.exporter.shapes.symbols import Symbols
from wgtorch.exporter.trace.error_messages import explained
from wgtorch.exporter.trace.hidden_state import state_refusal
from wgtorch.exporter.trace.tracing import Trace
from wgtorch.exporter.trace.user_warnings import merged_inputs
from wgtorch.program.origin import Origin

aten = torch.ops.aten

_COPIES = (aten.copy.default, aten.clone.default, aten.alias.default, aten._to_copy.default)
_OWN_GENERATOR = (
    "the module draws random numbers from a torch.Generator. Pass the noise in as an input."
)


@dataclass(frozen=True)
class Mutated:
    """A buffer or parameter that a run changes: its node before the run, and after."""

    read: Node
    write: Node
    initial: torch.Tensor


@dataclass(frozen=True)
class Capture:
    """A functional ATen graph. Each node's `meta["val"]` has its shape and dtype."""

    graph: Graph
    constants: Mapping[Node, Any]
    inputs: Mapping[str, Node]
    outputs: Mapping[str, Node]
    structure: Any
    origin: Origin
    examples: tuple[torch.Tensor, ...] | None = None
    """One tensor for each input, if the model came with any."""
    traced: Trace | None = None
    """What it was decomposed from. ExecuTorch's forms come decomposed."""
    state: Mapping[str, Mutated] = field(default_factory=dict)
    """By the tensor's path in the module."""

    @property
    def symbols(self) -> Symbols:
        return self.traced.symbols if self.traced else Symbols({})

    @property
    def warnings(self) -> list[str]:
        return [*self.traced.warnings, *self.traced.hazards] if self.traced else []

    @property
    def digest(self) -> str:
        """The same for two graphs whose node names mean the same."""
        calls = [
            f"{n.name} {n.target}" for n in self.graph.nodes if isinstance(n.target, OpOverload)
        ]
        return hashlib.sha256("\n".join(calls).encode()).hexdigest()[:16]


def decompose(traced: Trace) -> Capture:
    """Rewrite a traced program in the operators that can be lowered."""
    _refuse_training(traced.program.graph, learns=traced.differentiates)
    _refuse_attention_statistics(traced.program.graph)
    with explained(), for_varying_sizes(bool(traced.symbols.sizes)), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # About torch's own use of its pytrees.
        table = core_table() | grouped_products(traced.program.graph)
        program = traced.program.run_decompositions(table)
        read_weights_in_place(program.graph)
    captured = read_signature(program, program.graph, traced)
    traced.check_memory(captured.state)
    return replace(captured, traced=traced)


def read_signature(program: ExportedProgram, graph: Graph, traced: Trace) -> Capture:
    """Sort a functional program's placeholders and results into weights, inputs and outputs."""
    signature = program.graph_signature
    for node in list(graph.nodes):
        if str(node.target).startswith(("aten._assert", "aten.sym_constrain", "aten._print")):
            graph.erase_node(node)
    restate_selections(graph)
    with sizes_suspected():
        restate_strides(graph)
    keep_roundings(graph)
    state_epsilons(graph)
    if traced.symbols.sizes:
        with for_varying_sizes():
            spare_discarded_casts(graph)
            count_in_whole_steps(graph)

    stored = {**program.state_dict, **program.constants}
    constants: dict[Node, Any] = {}
    converted: dict[int, torch.Tensor] = {}
    inputs: list[Node] = []
    results = list(zip(graph.output_node().args[0], signature.output_specs, strict=True))  # type: ignore[arg-type]
    changes = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
    written: dict[Any, Any] = {spec.target: node for node, spec in results if spec.kind in changes}
    state: dict[str, Mutated] = {}
    placeholders = graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, signature.input_specs, strict=True):
        if spec.kind == InputKind.USER_INPUT:
            if isinstance(node.meta.get("val"), torch.Tensor):
                inputs.append(node)
            else:
                constants[node] = node.meta.get("val")
        elif (node.users or spec.target in written) and spec.kind != InputKind.TOKEN:
            tensor, name = stored[str(spec.target)], module_path(str(spec.target))
            if spec.target in traced.writes.tensors:
                raise state_refusal([name])
            require(not isinstance(tensor, torch.Generator), _OWN_GENERATOR)
            usable = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
            require(usable, f"'{name}' is not a dense tensor")
            require(not tensor.is_meta, f"'{name}' is on the meta device. Load the weights first.")
            write = written.get(spec.target)
            if write and _matters(node, write, replaced=spec.target in traced.writes.replaced):
                if spec.kind == InputKind.CONSTANT_TENSOR:
                    raise state_refusal([name])
                state[name] = Mutated(node, write, eager_copy(tensor).clone())
                continue
            if id(tensor) not in converted:
                converted[id(tensor)] = eager_copy(tensor)
            constants[node] = converted[id(tensor)]

    names = dict(zip((node.name for node in inputs), traced.examples, strict=True))
    for _, spec in results:
        if spec.kind == OutputKind.USER_INPUT_MUTATION:
            warnings.warn(
                f"the module changes its input '{names[str(spec.target)]}' in place. The program "
                "gives the same results but leaves the input alone: return it if you need it.",
                stacklevel=2,
            )
    outputs = [
        node
        for node, spec in results
        if spec.kind == OutputKind.USER_OUTPUT and isinstance(node, Node)
    ]
    require(outputs, "the module returns no tensors")
    require(len(outputs) == len(traced.output_names), "the module must return only tensors")
    split_complex(graph, [*inputs, *(each.read for each in state.values())], outputs)
    examples = tuple(traced.examples.values())
    return Capture(
        graph,
        constants,
        dict(zip(traced.examples, inputs, strict=True)),
        dict(zip(traced.output_names, outputs, strict=True)),
        traced.structure,
        traced.origin,
        None if any(example.is_meta for example in examples) else examples,
        state=state,
    )


def _matters(read: Node, write: Node, *, replaced: bool) -> bool:
    """Modules often assign a buffer to itself, or keep a copy in one that they never read."""
    while write.target in _COPIES and write.meta["val"].dtype == read.meta["val"].dtype:
        write = write.all_input_nodes[-1]
    overwritten = [user.target is aten.copy.default and user.args[1] != read for user in read.users]
    return write is not read and not (replaced and all(overwritten))


def describe(
    program: ExportedProgram,
    args: Sequence[Any] | None,
    kwargs: Mapping[str, Any] | None,
    *,
    varying: bool = False,
) -> Trace:
    """Name the inputs and outputs of a program that someone else exported."""
    nodes = {node.name: node for node in program.graph.nodes}
    ports = user_inputs(program)
    for name, value in ports.items():
        require(
            varying or is_static(value),
            f"input '{name}' has the dynamic shape {list(value.shape)}, which cannot be read in "
            "this form. Export the module, or the ExportedProgram that this was made from.",
        )
    if args is None and kwargs is None:
        given = pytree.tree_leaves(program.example_inputs)
        tensors = [leaf for leaf in given if isinstance(leaf, torch.Tensor)]
        if len(tensors) != len(ports):
            tensors = [torch.empty(v.shape, dtype=v.dtype, device="meta") for v in ports.values()]
    else:
        named = sorted((kwargs or {}).items(), key=lambda item: _position(item[0], list(ports)))
        tensors = list(name_inputs(lambda *_, **__: None, args or (), dict(named)).values())
    wanted, got = [list(v.shape) for v in ports.values()], [list(t.shape) for t in tensors]
    require(varying or wanted == got, f"the program was exported for inputs of {wanted}, not {got}")

    leaves = [
        nodes[spec.arg.name] if spec.arg.name in nodes else getattr(spec.arg, "value", None)
        for spec in program.graph_signature.output_specs
        if spec.kind == OutputKind.USER_OUTPUT
    ]
    layout = program.call_spec.out_spec
    result = pytree.tree_unflatten(leaves, layout) if layout else tuple(leaves)
    outputs, structure = flatten_result(result, Node)
    examples = dict(zip(ports, tensors, strict=True))
    return Trace(program, examples, list(outputs), structure, hazards=merged_inputs(program))


def _position(keyword: str, ports: Sequence[str]) -> int:
    return ports.index(keyword) if keyword in ports else len(ports)


def _refuse_training(graph: Graph, *, learns: bool) -> None:
    """Training mode is refused only where it changes the result: a new nn.Linear is in it too.

    A model that `learns` is meant to be in it, and its norms keep their statistics as state.
    """
    for node in graph.nodes:
        given = {parameter.name: value for parameter, value in named_arguments(node)}
        switched_on = any(given.get(key) for key in ("train", "training", "use_input_stats"))
        updates = given.get("running_mean") is not None and not learns
        matters = given.get("p") or given.get("dropout") or updates
        if (switched_on and (matters or "rrelu" in str(node.target))) or given.get("dropout_p"):
            raise WgtorchError(
                f"the module is in training mode: {node.target} is active in {place_of(node)}\n"
                "Call module.eval() before exporting."
            )


def _refuse_attention_statistics(graph: Graph) -> None:
    """torch decomposes this private operator wrongly, giving weights for the logsumexp."""
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    for node in graph.find_nodes(op="call_function", target=flash):
        require(
            not any(user.args[1:] == (1,) and user.users for user in node.users),
            f"the second result of {flash} cannot be exported, in {place_of(node)}\n"
            "Compute the logsumexp of the scores yourself.",
        )
