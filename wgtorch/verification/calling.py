"""Calls the user's model as it was called at export, and leaves it as it was."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.nn.utils.stateless import _reparametrize_module
from torch.overrides import TorchFunctionMode

from wgtorch.errors import WgtorchError, require
from wgtorch.exporter.capture import capture, final_outputs, is_graph
from wgtorch.exporter.captured import Capture
from wgtorch.exporter.dynamic.declaring import Settled
from wgtorch.exporter.evaluation import working_copy, working_dtype
from wgtorch.exporter.recurrent import unrolling
from wgtorch.exporter.state import Writes, attributes_restored
from wgtorch.exporter.tracing import flat_call, function_of, owner_of, weight_dtype
from wgtorch.exporter.trees import flatten_result, name_inputs, substitute, with_tensors
from wgtorch.ops.recurrent import RECURRENT
from wgtorch.program.model import Program
from wgtorch.program.origin import Origin
from wgtorch.program.structure import rebuild
from wgtorch.reference.evaluation import without_autocast
from wgtorch.reference.flow import Array, Flow
from wgtorch.reference.samples import flatten_inputs

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def module_arguments(flow: Flow, module: Any, arguments: Arguments) -> Arguments:
    """Plain tensors are the program's inputs, and are put back in the places that they had."""
    if is_graph(module):
        return arguments
    origin, (args, kwargs) = Origin.of(flow.program), arguments
    given = [*args, *kwargs.values()]
    if origin.arguments and all(isinstance(x, torch.Tensor | np.ndarray) for x in given):
        flatten_inputs(flow, args, kwargs)
        names = flow.program.input_names
        by_name = {**dict(zip(names, args, strict=False)), **kwargs}
        named = list(origin.named([by_name[name] for name in names]).items())
        args = tuple(value for _, value in named[: origin.positional])
        kwargs = dict(named[origin.positional :])
    converted: Arguments = with_tensors((args, kwargs), weight_dtype(module))
    return converted


def method_of(program: Program, module: Any) -> str | None:
    """The method that was exported, unless `module` is that method or a stand-in for it."""
    method = Origin.of(program).method
    stands_in = callable(module) and not hasattr(module, method or "")
    return None if stands_in else method


class Original:
    """The model that a program came from. It is traced at most once, for any number of sizes."""

    def __init__(self, flow: Flow, module: Any) -> None:
        self.module, self._flow = module, flow
        self._method = method_of(flow.program, module)
        self._captured: Capture | None = None

    @without_autocast()
    def graph(self, arguments: Arguments) -> Capture:
        """As export traced it, so that its nodes have the same names, with these as examples."""
        args, kwargs = copied(*arguments)
        program, shapes, examples = self._flow.program, None, None
        if program.sizes and is_graph(self.module):
            shapes = Settled(program.input_shapes)
            examples = tuple(map(torch.tensor, flatten_inputs(self._flow, args, kwargs)))
        elif program.sizes:
            named = flat_call(self.module, args, kwargs, self._method).examples
            shapes, examples = _settled(program, list(named)), tuple(named.values())
        if self._captured is None:
            with unrolling(all(call.name != RECURRENT for call in program.chain)):
                self._captured = capture(self.module, args, kwargs, self._method, shapes)
        return replace(self._captured, examples=examples or self._captured.examples)

    @without_autocast()
    def outputs(self, arguments: Arguments) -> list[Array]:
        """What the module returns in float32 on the CPU, in the order of the program's outputs.

        The module itself is called wherever it can be, so that tracing is checked too.
        """
        program, tensors = self._flow.at(flatten_inputs(self._flow, *arguments)).program, None
        if not is_graph(self.module):
            function = function_of(self.module, self._method)
            tensors = _called_in_float32(function, *copied(*arguments))
        if tensors is None:
            graph = self.graph(arguments)
            tensors = dict(zip(graph.outputs, final_outputs(graph, (), {}, None), strict=True))
        outputs = [working_copy(tensors[name]).numpy() for name in paired(program, list(tensors))]
        theirs = [list(output.shape) for output in outputs]
        ours = [list(program.tensor(index).shape) for index in program.output_ids]
        require(theirs == ours, f"the module returns {theirs}, but the program returns {ours}")
        return outputs


def _settled(program: Program, names: Sequence[str]) -> Settled:
    """The program's shapes, in the order in which a call gives its tensors."""
    shapes = program.input_shapes
    if sorted(names) == sorted(shapes):
        return Settled({name: shapes[name] for name in names})
    require(len(names) == len(shapes), f"the module takes {names}, the program {list(shapes)}")
    return Settled(zip(names, shapes.values(), strict=True))


def paired(program: Program, names: Sequence[str]) -> Sequence[str]:
    """The names of a module's outputs, in the order of the program's that they stand for.

    Whoever reads a dict or a record reads it by key, so only sequences are paired by position.
    """
    ours = list(program.output_names)
    if program.structure is not None:
        result = rebuild(program.structure, [np.array(n) for n in range(len(ours))])
        places = flatten_result(result, np.ndarray)[0]
        ours = sorted(places, key=lambda name: int(places[name]))
    if sorted(ours) == sorted(names):
        return ours
    require(
        program.structure is None or not (_has_keys(ours) and _has_keys(names)),
        f"the module returns {list(names)}, but the program returns {ours}",
    )
    return names


def _has_keys(names: Sequence[str]) -> bool:
    return not all(re.fullmatch(r"output[.\d]*", name) for name in names)


def copied(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
    """Arguments as torch tensors that a module may write to."""
    copies = (tensor.detach().clone() for tensor in _tensors(args, kwargs))
    return substitute(tuple(args), copies), substitute(dict(kwargs), copies)


class _Watch(TorchFunctionMode):
    """Notices autocast. Any mode also turns off the transformer layers' fast path, as tracing does.

    That path zeroes padded positions, which the ordinary one computes.
    """

    autocast = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.autocast |= torch.is_autocast_enabled("cpu")
        return func(*args, **(kwargs or {}))


def _called_in_float32(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, torch.Tensor] | None:
    """None if the function computes in another precision, or on another device."""
    owner = owner_of(function)
    tensors = [*_tensors(args, kwargs), *owner.parameters(), *owner.buffers()]
    if not all(t.is_cpu and t.dtype == working_dtype(t.dtype) for t in tensors):
        return None
    spares = {name: buffer.clone() for name, buffer in owner.named_buffers()}
    watch = _Watch()
    try:
        with (
            _reparametrize_module(owner, spares, tie_weights=True),
            attributes_restored(owner, Writes()),
            torch.no_grad(),
            watch,
        ):
            result = function(*args, **kwargs)
    except Exception as error:
        raise WgtorchError(f"the module fails on these inputs: {error}") from error
    return None if watch.autocast else flatten_result(result)[0]


def _tensors(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    return list(name_inputs(lambda *_, **__: None, args, kwargs).values())
