"""Calls the user's model as it was called at export, and leaves it as it was."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from wgtorch.errors import call_foreign, refusing, require
from wgtorch.exporter.custom_ops.recurrent import unrolling
from wgtorch.exporter.fx.evaluation import working_copy, working_dtype
from wgtorch.exporter.fx.internals import reparametrized
from wgtorch.exporter.fx.pytrees import flatten_result, name_inputs, substitute, with_tensors
from wgtorch.exporter.rewrite.aten_graph import Capture
from wgtorch.exporter.shapes.declaring import Settled
from wgtorch.exporter.sources.capture import capture, final_outputs, is_graph
from wgtorch.exporter.sources.merging import merged, merged_if_it_can_be
from wgtorch.exporter.trace.flat_call import flat_call, function_of, owner_of, weight_dtype
from wgtorch.exporter.trace.gradients import with_autograd_if_needed
from wgtorch.exporter.trace.hidden_state import Writes, attributes_restored
from wgtorch.ops.recurrent import RECURRENT
from wgtorch.program.generation import Generation, limit_of
from wgtorch.program.model import Program
from wgtorch.program.origin import Origin
from wgtorch.program.steps import FEATURES, SOURCE, is_packed
from wgtorch.program.structure import rebuild
from wgtorch.reference.distance import HALF_UNIT, distance
from wgtorch.reference.evaluation import without_autocast
from wgtorch.reference.flow import Array, Flow
from wgtorch.reference.samples import Arguments, flatten_inputs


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


@contextlib.contextmanager
def as_step(program: Program, model: Any, inputs: Sequence[Array]) -> Iterator[Any]:
    """A language model as the module that `export_generator` made of it."""
    model = merged(model)
    require(
        isinstance(model, torch.nn.Module) and getattr(model, "can_generate", bool)(),
        "a generator is compared with the transformers model that it was exported from, and "
        f"{type(model).__name__} has no generate()",
    )
    from wgtorch.exporter.generation.alignment import packed_step
    from wgtorch.exporter.generation.picture_step import PictureStep
    from wgtorch.exporter.generation.step import SizedStep, eager_attention

    sources, _ = with_tensors(
        (tuple(inputs[-1:]) * (SOURCE in program.input_names), {}), model.dtype
    )
    source = sources[0].to(model.device) if sources else None
    problem = f"{type(model).__name__} and the program must both have an encoder, or neither"
    require(model.config.is_encoder_decoder == bool(sources), problem)
    require(not model.training, "the model is in training mode: call model.eval() first")
    with eager_attention(model):
        limit, chunk = limit_of(program), program.sizes["length"].max
        facts = Generation.of(program)
        if FEATURES in program.inputs:
            yield PictureStep(model, limit, chunk, facts.context).eval()
        elif is_packed(program):
            yield packed_step(model, facts, limit, chunk, facts.context, source)
        else:
            yield SizedStep(model, limit, chunk, source).eval()


class SourceModel:
    """The model that a program came from. It is traced at most once, for any number of runs.

    Each run starts from a `state` that is given, in the order of the program's.
    """

    def __init__(self, flow: Flow, module: Any) -> None:
        apart = any(
            ".base_layer" in call.source.module for call in flow.program.chain if call.source
        )
        self.module, self._flow = module if apart else merged_if_it_can_be(module), flow
        self.has_sizes = bool(flow.program.sizes)
        self._method = method_of(flow.program, module)
        self._captured: Capture | None = None
        self._names = [each.name for each in flow.program.state]

    @without_autocast()
    def graph(self, arguments: Arguments, state: Sequence[Array]) -> Capture:
        """As export traced it, so that its nodes have the same names, with these as examples."""
        args, kwargs = copied(*arguments)
        program, shapes, examples = self._flow.program, None, None
        if (program.sizes or state) and is_graph(self.module):
            shapes = Settled(program.input_shapes) if program.sizes else None
            examples = tuple(map(torch.tensor, flatten_inputs(self._flow, args, kwargs)))
        elif program.sizes or state:
            named = flat_call(self.module, args, kwargs, self._method).examples
            shapes = _settled(program, list(named)) if program.sizes else None
            examples = tuple(named.values())
        if self._captured is None:
            with unrolling(all(call.name != RECURRENT for call in program.chain)):
                self._captured = capture(self.module, args, kwargs, self._method, shapes)
        own = self._captured.state
        require(
            sorted(own) == sorted(self._names),
            f"the module changes {sorted(own) or 'nothing'} as it runs, but the program keeps "
            f"{sorted(self._names) or 'no state'}",
        )
        given = self._like({name: each.initial for name, each in own.items()}, state)
        return replace(
            self._captured,
            examples=examples or self._captured.examples,
            state={name: replace(own[name], initial=tensor) for name, tensor in given.items()},
        )

    def results(self, graph: Capture) -> list[Node]:
        """The graph's nodes for the program's outputs, and then for its next state."""
        names = paired(self._flow.program, list(graph.outputs))
        return [
            *map(graph.outputs.__getitem__, names),
            *(graph.state[n].write for n in self._names),
        ]

    @without_autocast()
    def outputs(self, arguments: Arguments, state: Sequence[Array]) -> list[Array]:
        """What the module returns in float32 on the CPU, and then the state that it leaves.

        The module itself is called wherever it can be, so that tracing is checked too.
        """
        program, tensors = self._flow.at(flatten_inputs(self._flow, *arguments)).program, None
        if not is_graph(self.module):
            function = function_of(self.module, self._method)
            kept = self._like(_tensors_of(owner_of(function)), state)
            if returned := _called_in_float32(function, *arguments, kept):
                tensors = [*map(returned.__getitem__, paired(program, list(returned)))]
                tensors += map(kept.__getitem__, self._names)
        if tensors is None:
            graph = self.graph(arguments, state)
            nodes = {str(number): node for number, node in enumerate(self.results(graph))}
            tensors = final_outputs(replace(graph, outputs=nodes), (), {}, None)
        arrays = [working_copy(tensor).numpy() for tensor in tensors]
        outputs, after = arrays[: len(arrays) - len(state)], arrays[len(arrays) - len(state) :]
        theirs = [list(output.shape) for output in outputs]
        ours = [list(program.tensor(index).shape) for index in program.output_ids]
        require(theirs == ours, f"the module returns {theirs}, but the program returns {ours}")
        # A graph leaves it to a final `copy_` to cast and broadcast a new state.
        pairs = zip(after, state, strict=True)
        return outputs + [np.broadcast_to(new, old.shape).astype(old.dtype) for new, old in pairs]

    def moved_on(self, initial: Sequence[Array]) -> list[str]:
        """The names of the state that the module holds now with other values than these."""
        if is_graph(self.module):
            return []
        own = _tensors_of(owner_of(function_of(self.module, self._method)))
        return [
            name
            for name, tensor in self._like(own, initial).items()
            if distance(*(working_copy(t).numpy() for t in (own[name], tensor))).relative
            > 2 * HALF_UNIT
        ]

    def _like(
        self, own: Mapping[str, torch.Tensor], state: Sequence[Array]
    ) -> dict[str, torch.Tensor]:
        tensors = {}
        for name, array in zip(self._names, state, strict=True):
            require(name in own, f"the module has no buffer '{name}' of shape {list(array.shape)}")
            require(
                own[name].shape == array.shape,
                f"state '{name}' is {list(array.shape)} in the program and {list(own[name].shape)} "
                "in the module: has a setting, such as a sliding window, changed since export?",
            )
            tensors[name] = torch.tensor(array, dtype=own[name].dtype)
        return tensors


def _tensors_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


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
        return call_foreign(func, *args, **(kwargs or {}))


def _called_in_float32(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], state: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor] | None:
    """None if it computes in another precision, or on another device. `state` is updated."""
    owner = owner_of(function)
    tensors = [*_tensors(args, kwargs), *owner.parameters(), *owner.buffers()]
    if not all(t.is_cpu and t.dtype == working_dtype(t.dtype) for t in tensors):
        return None
    watch, learns = _Watch(), {name for name, p in owner.named_parameters() if p.requires_grad}

    def run(autograd: bool) -> Any:
        held = (dict(owner.named_buffers()) | state).items()
        spares = {name: t.detach().clone().requires_grad_(name in learns) for name, t in held}
        positional, named = copied(args, kwargs)
        with (
            reparametrized(owner, spares, tie_weights=True),
            attributes_restored(owner, Writes()),
            torch.set_grad_enabled(autograd),
            watch,
        ):
            result = call_foreign(function, *positional, **named)
        state.update((name, spares[name]) for name in state)
        return result

    with refusing(lambda error: f"the module fails on these inputs: {error}"):
        result = with_autograd_if_needed(run)
    return None if watch.autocast else flatten_result(result)[0]


def _tensors(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    return list(name_inputs(lambda *_, **__: None, args, kwargs).values())
