"""From a captured graph to a Program, through the public Builder."""

from __future__ import annotations

import operator as python_operators
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from wgtorch.errors import WgtorchError, call_foreign, refusing, require
from wgtorch.exporter.custom_ops import quantize_dequantize
from wgtorch.exporter.custom_ops.nms import advice_for_detectors
from wgtorch.exporter.fx.arguments import bind, dtype_name, written
from wgtorch.exporter.fx.constant_folding import (
    SMALL,
    compact,
    fold,
    read_for_shape,
)
from wgtorch.exporter.fx.evaluation import working_copy
from wgtorch.exporter.fx.internals import HigherOrderOperator, pytree
from wgtorch.exporter.fx.provenance import Place, place_of
from wgtorch.exporter.fx.refusals import ExportError, Refusal, refuse
from wgtorch.exporter.lower.requirements import (
    DataDependentError,
    UnsupportedError,
    checked,
    require_supported,
    used_results,
)
from wgtorch.exporter.lower.size_arithmetic import NUMBERS, compute
from wgtorch.exporter.rewrite.aten_graph import Capture
from wgtorch.exporter.rewrite.decomposition import (
    decomposition_of,
    registered_name,
    trace_decomposition,
)
from wgtorch.exporter.rewrite.rules import RULES
from wgtorch.exporter.rewrite.strides import restate_strides
from wgtorch.exporter.shapes.symbols import Symbols
from wgtorch.ops.core.registry import OPERATORS
from wgtorch.ops.core.sizes import Size, describe, symbols_of, varies
from wgtorch.program.builder import Builder, Ref
from wgtorch.program.messages import located
from wgtorch.program.model import Program, Source

aten = torch.ops.aten

_CAST = "aten._to_copy.default"
_SCALAR = "aten.scalar_tensor.default"
_NO_KERNEL = "no kernel, and torch cannot decompose it into operators that have one"
_UNKNOWN: Any = object()
"""The result of a refused call whose shape is not known either."""

_IDENTITY_AT_SAME_TYPE = {
    *(aten.alias, aten.alias_copy, aten.clone, aten.detach, aten.detach_copy, aten._to_copy),
    *(aten.lift_fresh, aten.lift_fresh_copy, aten.view, aten.view_copy, aten._unsafe_view),
    *(aten.expand, aten.expand_copy, aten.slice, aten.slice_copy, aten.squeeze, aten.squeeze_copy),
}
_INDEXERS = (aten.index.Tensor, aten.index_put.default)


class _Unsound(WgtorchError):
    """A decomposition that is right at only some sizes."""


class _Crash(WgtorchError):
    """One of our operators raised. That is a bug, unless a decomposition does without it."""


@dataclass(frozen=True)
class _Site:
    """The node being lowered, and the operators whose decompositions it lies inside."""

    place: Place
    source: Source
    within: tuple[Any, ...] = ()


def lower(captured: Capture, metadata: Mapping[str, Any] | None = None) -> Program:
    """The graph as a program, or one error that lists every call that has no kernel.

    Its weights are the model's own memory.
    """
    return _Lowering(captured.symbols).run(captured, metadata)


class _Lowering:
    """A node's value here is a `Ref`, a constant tensor, a number, a size, or a list of those."""

    def __init__(self, symbols: Symbols) -> None:
        self.symbols = symbols
        self.builder = Builder()
        self.stored: dict[int, tuple[torch.Tensor, Ref]] = {}
        self.computed: set[int] = set()
        self.expansions: dict[str, Graph] = {}

    def run(self, captured: Capture, metadata: Mapping[str, Any] | None) -> Program:
        results = [*captured.outputs.values(), *(each.write for each in captured.state.values())]
        values, calls = fold(captured.graph, captured.constants, results)
        folded = (value for node, value in values.items() if node not in captured.constants)
        self.computed = {id(value) for value in folded}
        shapes = list(self.symbols.shapes.values()) if self.symbols.sizes else []
        for position, (name, node) in enumerate(captured.inputs.items()):
            traced = node.meta["val"]
            with located(f"input '{name}'"):
                dtype = dtype_name(traced.dtype)
            values[node] = self.builder.input(
                name, (shapes[position] if shapes else traced.shape), dtype
            )
        for name, each in captured.state.items():
            with located(f"buffer '{name}'"):
                dtype_name(each.initial.dtype)
                initial = compact(working_copy(each.initial).numpy())
                values[each.read] = self.builder.state(name, initial, each.initial.shape)
        refused: dict[Node, WgtorchError] = {}
        for node in calls:
            place = place_of(node)
            try:
                values[node] = self._lower(node, values, _Site(place, place.source(node.name)))
            except _Crash as crash:
                raise crash.__cause__ or crash from None
            except WgtorchError as error:
                refused[node] = error
                values[node] = self._stand_in(node.name, node.meta.get("val"))
        if refused:
            raise _report(refused, captured)

        outputs = {
            name: self._ref(values[node], place_of(node).source())
            for name, node in captured.outputs.items()
        }
        for each in captured.state.values():
            self._update(values[each.read], values[each.write], place_of(each.write).source())
        return self.builder.build(outputs, structure=captured.structure, metadata=metadata)

    def _update(self, state: Ref, value: Ref | torch.Tensor, source: Source) -> None:
        """torch leaves it to the final `copy_` to cast and broadcast a buffer's new value."""
        new, source = self._ref(value, source), replace(source, nodes=())
        if new.dtype != state.dtype:
            new = self._call(_CAST, new, source=source, dtype=state.dtype)
        if new.shape != state.shape:
            new = self._call("aten.expand_copy.default", new, list(state.shape), source=source)
        self.builder.update(state, new)

    def _lower(self, node: Node, values: Mapping[Node, Any], site: _Site) -> Any:
        operator: Any = node.target
        if isinstance(operator, HigherOrderOperator):
            raise UnsupportedError(
                "control flow is not supported. Compute both sides and choose with torch.where"
            )
        args: Any = map_arg(node.args, values.__getitem__)
        kwargs: Any = map_arg(node.kwargs, values.__getitem__)
        traced = node.meta.get("val")
        if any(leaf is _UNKNOWN for leaf in pytree.tree_leaves((args, kwargs))):
            # The cause is already reported. All that can be told here is whether a kernel exists.
            gives = any(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(traced))
            known = registered_name(operator) or decomposition_of(operator)
            require(known or not gives or operator is python_operators.getitem, _NO_KERNEL)
            return self._stand_in(node.name, traced)
        if operator is python_operators.getitem:
            return args[0][args[1]]
        if operator is aten.sym_size.int:
            return args[0].shape[args[1]]
        if isinstance(traced, NUMBERS) and operator is not aten._local_scalar_dense.default:
            source = replace(site.source, nodes=())
            return compute(node, args, self.symbols, partial(self._call, source=source))
        require_supported(node, args, self.symbols)
        for result in pytree.tree_leaves(traced):
            if isinstance(result, torch.Tensor):
                dtype_name(result.dtype)

        if _is_identity(node, args[:1], self.symbols):
            return args[0]
        if operator in _INDEXERS:
            args = (args[0], _without_constant_masks(args[1]), *args[2:])
        problem: WgtorchError = UnsupportedError(_NO_KERNEL)
        if (name := registered_name(operator)) is not None:
            try:
                result = self._emit(name, bind(operator, args, kwargs), traced, site)
                return checked(result, used_results(node), self.symbols)
            except WgtorchError as error:
                problem = error
        if operator not in site.within and decomposition_of(operator) is not None:
            try:
                result = self._expand(node, args, kwargs, site)
                return checked(result, used_results(node), self.symbols)
            except WgtorchError as error:
                # What stops a rule of ours is the cause.
                ours = str(operator) in RULES or quantize_dequantize.rule_for(operator)
                if name is None:
                    tells = ours or isinstance(error, _Unsound | _Crash)
                    problem = error if tells else WgtorchError(_NO_KERNEL)
        raise problem

    def _emit(self, name: str, arguments: dict[str, Any], traced: Any, site: _Site) -> Any:
        helper = replace(site.source, nodes=())

        def convert(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [convert(item) for item in value]
            return self._ref(value, helper) if isinstance(value, torch.Tensor) else written(value)

        converted = [convert(value) for value in arguments.values()]
        for position, parameter in enumerate(OPERATORS[name].parameters[: len(converted)]):
            if parameter.kind == "Tensor" and isinstance(converted[position], int | float):
                converted[position] = self._ref(torch.tensor(converted[position]), helper)
            elif parameter.kind == "Tensor" and isinstance(size := converted[position], Size):
                converted[position] = self._call(_SCALAR, size, source=helper, dtype="int64")
        declared = dtype_name(pytree.tree_leaves(traced)[0].dtype)
        if name == _CAST or not any(isinstance(a, Ref) for a in pytree.tree_leaves(converted)):
            return self._call(name, *converted, source=site.source, dtype=declared)
        if arguments.get("dtype") is None:
            return self._call(name, *converted, source=site.source)
        # As in torch, `dtype=` casts the input before the work, and fixes the result's dtype.
        if converted[0].dtype != declared:
            converted[0] = self._call(_CAST, converted[0], source=helper, dtype=declared)
        if OPERATORS[name].infer(converted, None).dtype == declared:  # type: ignore[union-attr]
            return self._call(name, *converted, source=site.source)
        wide = self._call(name, *converted, source=helper)
        return self._call(_CAST, wide, source=site.source, dtype=declared)

    def _expand(self, node: Node, args: Any, kwargs: Any, site: _Site) -> Any:
        """Lower a call by way of torch's decomposition of it."""
        leaves, layout = pytree.tree_flatten((args, kwargs))
        leaves = [working_copy(x) if isinstance(x, torch.Tensor) else x for x in leaves]
        tensors = [leaf for leaf in leaves if isinstance(leaf, Ref | torch.Tensor | Size)]
        graph = self._decomposed(node, leaves, layout)
        bound = dict(zip(graph.find_nodes(op="placeholder"), tensors, strict=True))
        known = {n: value for n, value in bound.items() if isinstance(value, torch.Tensor)}
        for attribute in (n for n in graph.nodes if n.op == "get_attr"):
            known[attribute] = getattr(graph.owning_module, attribute.target)
        result: Any = graph.output_node().args[0]
        outputs = [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Node)]
        values, calls = fold(graph, known, outputs)
        values.update(bound)

        # Only the call that yields the node's own value may bear its name.
        final = result if isinstance(result, Node) else None
        while final in calls and _is_identity(final, (), self.symbols):
            final = final.all_input_nodes[0]
        for call in calls:
            source = site.source if call is final else replace(site.source, nodes=())
            inner = _Site(site.place, source, (*site.within, node.target))
            values[call] = self._lower(call, values, inner)
        return map_arg(result, values.__getitem__)

    def _decomposed(self, node: Node, leaves: list[Any], layout: pytree.TreeSpec) -> Graph:
        rule = decomposition_of(node.target)
        assert rule is not None
        traced = pytree.tree_leaves(map_arg((node.args, node.kwargs), lambda n: n.meta.get("val")))
        types: dict[int, Any] = {}
        for position, leaf in enumerate(leaves):
            if isinstance(leaf, Ref | torch.Tensor | Size):
                sized = varies(*getattr(leaf, "shape", [leaf]))
                require(not sized or len(traced) == len(leaves), _NO_KERNEL)
                types[position] = _stand_in_for(leaf, traced[position] if sized else leaf)

        def call(*tensors: torch.Tensor) -> Any:
            filled = dict(zip(types, tensors, strict=True))
            items = [filled.get(position, leaf) for position, leaf in enumerate(leaves)]
            args, kwargs = pytree.tree_unflatten(items, layout)
            result = call_foreign(rule, *args, **kwargs)
            require(result is not NotImplemented, _NO_KERNEL)
            return list(result) if isinstance(result, tuple) else result

        key = repr((node.target, [types.get(at, leaf) for at, leaf in enumerate(leaves)], layout))
        if key not in self.expansions:
            earlier = set(self.symbols.guards())
            with refusing(lambda _: _NO_KERNEL):
                graph = trace_decomposition(call, list(types.values())).graph
            restate_strides(graph)
            # The export check never runs this graph, so nothing would clear an assumption.
            for _, point in self.symbols.broken(
                g for g in self.symbols.guards() if g not in earlier
            ):
                raise _Unsound(f"torch's decomposition of it does not hold at {describe(point)}")
            self.expansions[key] = graph
        return self.expansions[key]

    def _ref(self, value: Ref | torch.Tensor, source: Source) -> Ref:
        """Store a constant. One that repeats itself is stored small, and broadcast."""
        if isinstance(value, Ref):
            return value
        if id(value) not in self.stored:
            dtype_name(value.dtype)
            array = working_copy(value).resolve_neg().numpy()
            if array.size > SMALL and (id(value) in self.computed or 0 in array.strides):
                array = compact(array)
            array.flags.writeable = False
            ref = self.builder.constant(array)
            if array.shape != value.shape:
                source = replace(source, nodes=())
                ref = self._call("aten.expand_copy.default", ref, list(value.shape), source=source)
            self.stored[id(value)] = (value, ref)
        return self.stored[id(value)][1]

    def _call(self, name: str, *args: Any, source: Source, dtype: str | None = None) -> Any:
        try:
            return self.builder.call(name, *args, source=source, dtype=dtype)
        except WgtorchError as error:
            function = getattr(OPERATORS[name].lowering, "func", OPERATORS[name].lowering)
            if error.__cause__ and function.__module__.startswith("wgtorch."):
                raise _Crash from error.__cause__
            # As it was before the operator's name was put in front, which the report has already.
            raise error.__context__ or error from None

    def _stand_in(self, name: str, traced: Any) -> Any:
        """Something in place of a refused call's result, so that the rest can be checked too."""
        if isinstance(traced, list | tuple):
            return [self._stand_in(f"{name} {at}", item) for at, item in enumerate(traced)]
        if (shape := self.symbols.shape(traced)) is None:
            return _UNKNOWN
        try:
            return self.builder.input(f"refused {name}", shape, dtype_name(traced.dtype))
        except WgtorchError:
            return _UNKNOWN


def _stand_in_for(leaf: Any, traced: Any) -> Any:
    if isinstance(leaf, Size):
        return traced
    return tuple(traced.shape), getattr(torch, str(leaf.dtype).removeprefix("torch."))


def _is_identity(node: Node, args: Sequence[Any], symbols: Symbols) -> bool:
    """Without `args`, the traced argument is looked at."""
    traced: Any = node.meta.get("val")
    if getattr(node.target, "overloadpacket", None) not in _IDENTITY_AT_SAME_TYPE:
        return False
    source: Any = args[0] if args else node.all_input_nodes[0].meta.get("val")
    shape = source.shape if isinstance(source, Ref) else symbols.shape(source)
    if shape is None or shape != symbols.shape(traced):
        return False
    if "squeeze" in str(node.target) and varies(*shape):  # It is none where a length is 1.
        return False
    dtype = source.dtype
    return (dtype if isinstance(dtype, str) else dtype_name(dtype)) == dtype_name(traced.dtype)


def _without_constant_masks(indices: Sequence[Any]) -> list[Any]:
    result: list[Any] = []
    for index in indices:
        is_mask = isinstance(index, torch.Tensor) and index.dtype == torch.bool and index.dim()
        result += index.nonzero(as_tuple=True) if is_mask else [index]
    return result


def _report(refused: Mapping[Node, WgtorchError], captured: Capture) -> ExportError:
    places = {node: place_of(node) for node in refused}
    report = refuse(
        [Refusal(_title(n), str(refused[n]), at.module, at.quote) for n, at in places.items()],
        "the model has operators that cannot be exported",
        "Rewrite these with other operators, move them out of the module, or register your own "
        "kernel with wgtorch.ops.operator.",
    )
    chosen = (n for n in refused if isinstance(refused[n], DataDependentError))
    report.advice += advice_for_detectors(f"{n.target} {places[n].quote}" for n in chosen)
    # At fixed sizes, whatever reads no input's values is folded.
    live = set(captured.inputs.values())
    for node in captured.graph.nodes:
        if live.intersection(node.all_input_nodes) - {*read_for_shape(node, fixed=False)}:
            live.add(node)
    if not any(isinstance(refused[node], UnsupportedError) for node in live & refused.keys()):
        read = (n.meta.get("val") for node in refused for n in (node, *node.all_input_nodes))
        lengths = (length for value in read for length in captured.symbols.shape(value) or ())
        named = [symbol.name for symbol in symbols_of(*lengths)]
        report.sizes = named if named and live >= refused.keys() else None
    return report


def _title(node: Node) -> str:
    """The operator's name, and that of the operator that it was decomposed from."""
    name = str(node.target) if hasattr(node.target, "_schema") else node.target.__name__  # type: ignore[union-attr]
    origins, original = node.meta.get("from_node"), name
    while origins:
        if "." in origins[0].target:
            original = origins[0].target
        origins = origins[0].from_node
    return name if original == name else f"{name} (from {original})"
