"""From a captured graph to a Program, through the public Builder."""

from __future__ import annotations

import operator as python_operators
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch._ops import HigherOrderOperator
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from wgtorch.errors import WgtorchError, require
from wgtorch.exporter.custom_ops import quantize_dequantize
from wgtorch.exporter.fx.arguments import bind, dtype_name, written
from wgtorch.exporter.fx.constant_folding import SMALL, compact, fold, is_random, is_static
from wgtorch.exporter.fx.evaluation import working_copy
from wgtorch.exporter.fx.provenance import Place, place_of
from wgtorch.exporter.fx.refusals import Refusal, refuse
from wgtorch.exporter.rewrite.aten_graph import Capture
from wgtorch.exporter.rewrite.decomposition import (
    decomposition_of,
    registered_name,
    trace_decomposition,
)
from wgtorch.exporter.rewrite.rules import RULES
from wgtorch.exporter.rewrite.strides import restate_strides
from wgtorch.exporter.shapes.numbers import NUMBERS, compute
from wgtorch.exporter.shapes.symbols import Symbols
from wgtorch.ops.core.registry import OPERATORS
from wgtorch.ops.core.sizes import Size, describe, varies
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
_BITCASTS = (aten.view.dtype, aten.view_copy.dtype)
_INDEXERS = (aten.index.Tensor, aten.index_put.default)


class _Unsound(WgtorchError):
    """A decomposition that is right at only some sizes."""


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
        self.refusals: list[Refusal] = []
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
            try:
                shape = shapes[position] if shapes else tuple(traced.shape)
                values[node] = self.builder.input(name, shape, dtype_name(traced.dtype))
            except WgtorchError as error:
                raise WgtorchError(f"input '{name}': {error}") from None
        for name, each in captured.state.items():
            with located(f"buffer '{name}'"):
                dtype_name(each.initial.dtype)
                initial = compact(working_copy(each.initial).numpy())
                values[each.read] = self.builder.state(name, initial, each.initial.shape)
        for node in calls:
            place = place_of(node)
            try:
                values[node] = self._lower(node, values, _Site(place, place.source(node.name)))
            except WgtorchError as error:
                self.refusals.append(Refusal(_title(node), str(error), place.module, place.quote))
                values[node] = self._stand_in(node.name, node.meta.get("val"))
        if self.refusals:
            advice = (
                "Rewrite these with other operators, move them out of the module, or register "
                "your own kernel with wgtorch.ops.operator."
            )
            raise refuse(self.refusals, "the model has operators that cannot be exported", advice)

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
        require(
            not isinstance(operator, HigherOrderOperator),
            "control flow is not supported. Compute both sides and choose with torch.where",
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
        _refuse_by_kind(node, args, self.symbols)
        for result in pytree.tree_leaves(traced):
            if isinstance(result, torch.Tensor):
                dtype_name(result.dtype)

        if _is_identity(node, args[:1], self.symbols):
            return args[0]
        if operator in _INDEXERS:
            args = (args[0], _without_constant_masks(args[1]), *args[2:])
        problem = WgtorchError(_NO_KERNEL)
        if (name := registered_name(operator)) is not None:
            try:
                result = self._emit(name, bind(operator, args, kwargs), traced, site)
                return _checked(result, _used_results(node), self.symbols)
            except WgtorchError as error:
                problem = error
        if operator in site.within or decomposition_of(operator) is None:
            raise problem
        try:
            return _checked(
                self._expand(node, args, kwargs, site), _used_results(node), self.symbols
            )
        except _Unsound:
            if name is None:
                raise
            raise problem from None
        except WgtorchError:
            if name is None and (str(operator) in RULES or quantize_dequantize.rule_for(operator)):
                raise  # What stops a rule of ours is the cause.
            raise problem from None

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
            result = rule(*args, **kwargs)
            require(result is not NotImplemented, _NO_KERNEL)
            return result if isinstance(result, torch.Tensor) else list(result)

        key = repr((node.target, [types.get(at, leaf) for at, leaf in enumerate(leaves)], layout))
        if key not in self.expansions:
            earlier = set(self.symbols.guards())
            try:
                graph = trace_decomposition(call, list(types.values())).graph
            except WgtorchError:
                raise
            except Exception as error:
                raise WgtorchError(_NO_KERNEL) from error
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
        except WgtorchError as error:  # The report names the operator already.
            raise WgtorchError(str(error).removeprefix(f"{name}: ")) from error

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


def _refuse_by_kind(node: Node, args: Sequence[Any], symbols: Symbols) -> None:
    require(
        not is_random(node),
        "it draws random numbers. Call module.eval(), or pass the noise in as an input",
    )
    require(node.target not in _BITCASTS, "reinterpreting bits as another dtype is not supported")
    require(
        node.target is not aten._local_scalar_dense.default,
        "it turns a tensor into a Python number (.item()), which makes the graph "
        "data-dependent. Keep the value as a tensor",
    )
    if re.match(r"aten\._?upsample_(?!nearest)", str(node.target)):
        require(
            "float" in str(args[0].dtype),
            "torch interpolates bytes in fixed point, and differently from one CPU to another. "
            "Call .float() first",
        )
    if node.target is aten.index.Tensor:
        dynamic = any(isinstance(index, Ref) and index.dtype == "bool" for index in args[1])
    else:
        tagged = torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ())
        dynamic = tagged and None in map(symbols.shape, pytree.tree_leaves(node.meta.get("val")))
    require(
        not dynamic,
        "its result has a data-dependent shape, and shapes may follow only from the inputs'. Use "
        "torch.where or topk, or filter the results after the run",
    )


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


def _used_results(node: Node) -> Any:
    """The traced value, less results that nothing reads: on CUDA those can have other shapes."""
    traced = node.meta.get("val")
    if not node.users or any(user.target is not python_operators.getitem for user in node.users):
        return traced
    used = {user.args[1] for user in node.users if user.users}
    return [item if at in used else None for at, item in enumerate(node.meta["val"])]


def _checked(result: Any, traced: Any, symbols: Symbols) -> Any:
    """The result, once it is known to have the shapes and dtypes that torch gives it."""
    if isinstance(traced, list | tuple):
        results = list(result) if isinstance(result, list | tuple) else [result]
        require(len(results) == len(traced), f"{len(results)} results, but torch has {len(traced)}")
        return [
            _checked(ours, theirs, symbols) for ours, theirs in zip(results, traced, strict=True)
        ]
    # An empty result is folded, so nothing reads it: batch norm's statistics, for one.
    if not isinstance(traced, torch.Tensor) or (is_static(traced) and traced.numel() == 0):
        return result
    require(result is not None, "a result that torch keeps for its backward pass is not computed")
    require(isinstance(result, Ref | torch.Tensor), "several results, but torch has one")
    dtype = result.dtype if isinstance(result, Ref) else dtype_name(result.dtype)
    shape = symbols.shape(traced) or traced.shape
    lengths = zip(result.shape, shape, strict=False)
    same = all(ours == theirs for ours, theirs in lengths if not isinstance(theirs, torch.SymInt))
    require(
        same and len(result.shape) == traced.dim() and dtype == dtype_name(traced.dtype),
        f"the kernel gives {dtype} {list(result.shape)}, "
        f"but torch gives {dtype_name(traced.dtype)} {list(shape)}",
    )
    return result


def _title(node: Node) -> str:
    """The operator's name, and that of the operator that it was decomposed from."""
    name = str(node.target) if hasattr(node.target, "_schema") else node.target.__name__  # type: ignore[union-attr]
    origins, original = node.meta.get("from_node"), name
    while origins:
        if "." in origins[0].target:
            original = origins[0].target
        origins = origins[0].from_node
    return name if original == name else f"{name} (from {original})"
