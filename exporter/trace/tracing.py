"""Running `torch.export` on a module as the user holds it, and leaving the module as it was."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from wgtorch.errors import WgtorchError, call_foreign, require
from wgtorch.exporter.custom_ops.experts import grouped_product
from wgtorch.exporter.fx.internals import TensorBase, grouped_mm, reparametrized
from wgtorch.exporter.fx.patches import for_varying_sizes, transformers_implementation
from wgtorch.exporter.fx.provenance import ROOT, place_of_caller
from wgtorch.exporter.fx.pytrees import name_inputs, substitute
from wgtorch.exporter.fx.refusals import TraceError
from wgtorch.exporter.fx.snapshots import save
from wgtorch.exporter.shapes.symbolic_functions import SymbolicFunctions
from wgtorch.exporter.shapes.symbols import Symbols
from wgtorch.exporter.trace.constant_values import ConstantValues
from wgtorch.exporter.trace.eager import is_dense
from wgtorch.exporter.trace.error_messages import explained, opaque_children_named
from wgtorch.exporter.trace.flat_call import FlatCall
from wgtorch.exporter.trace.gradients import BACKWARD, below_autograd
from wgtorch.exporter.trace.hidden_state import (
    Writes,
    attributes_restored,
    draws_noted,
    refuse_if_unrepeatable,
    restore,
    tensors_restored,
    with_assignments_recorded,
)
from wgtorch.exporter.trace.user_warnings import padding_noted
from wgtorch.program.origin import Origin

_GET_DATA = vars(TensorBase)["data"].__get__
_SET_DATA = vars(TensorBase)["data"].__set__

TRACING = threading.RLock()
"""Held while torch traces: it patches `nn.Module` and sets flags for the whole process."""


@dataclass(frozen=True)
class Trace:
    """An exported program whose arguments and results are flat lists of tensors."""

    program: ExportedProgram
    examples: Mapping[str, torch.Tensor]
    output_names: Sequence[str]
    structure: Any
    origin: Origin = field(default_factory=Origin)
    writes: Writes = field(default_factory=Writes)
    check_memory: Callable[[Iterable[str]], None] = lambda state: None
    """Runs the module to see whether it remembers anything but the state of these names."""
    warnings: Sequence[str] = ()
    hazards: Sequence[str] = ()
    """Why it may be wrong on inputs that the check never tries. The check refuses these."""
    symbols: Symbols = field(default_factory=lambda: Symbols({}))
    differentiates: bool = False


@dataclass
class _Needs:
    """What an attempt to trace has shown that the next must do. Most models need nothing."""

    constants: bool = False
    state: frozenset[str] = frozenset()
    """The weights that are no constants."""
    gradients: bool = False
    autograd: bool = False
    """Whether the module counts on its caller to leave autograd on."""


class _Repairs(TorchFunctionMode):
    """Calls that torch.export loses track of."""

    def __init__(self, writes: Writes, needs: _Needs, known: ConstantValues) -> None:
        super().__init__()
        self._writes, self._needs, self._known = writes, needs, known

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        require(func not in (torch.Tensor.backward, torch.autograd.backward), BACKWARD)
        if func is torch.autograd.grad and not self._needs.gradients:
            self._needs.gradients = True
            self._needs.autograd = not all(getattr(y, "requires_grad", True) for y in args[0])
            raise WgtorchError("gradients need another trace")
        if func == _GET_DATA:  # An old way to say `detach()`.
            return args[0].detach()
        if func == _SET_DATA and not self._known.are_same(*args):
            self._needs.constants = True
            self._writes.rebindings.append(place_of_caller())
        if func is torch.tensor and args and isinstance(args[0], np.ndarray):
            args = (args[0].copy(order="K"), *args[1:])  # The graph would share the array.
        kwargs = kwargs or {}
        result = grouped_product(*args, **kwargs) if func is grouped_mm else NotImplemented
        return call_foreign(func, *args, **kwargs) if result is NotImplemented else result


def export_with(
    symbols: Symbols, module: torch.nn.Module, arguments: tuple[tuple[Any, ...], dict[str, Any]]
) -> ExportedProgram:
    """`torch.export.export`, with the axes that the symbols name left to vary."""
    if not symbols.sizes:
        return torch.export.export(module, *arguments, strict=False)
    tensors, dynamic = symbols.prepare(name_inputs(lambda *_, **__: None, *arguments).values())
    with for_varying_sizes():
        given = substitute(arguments, iter(tensors))
        return torch.export.export(module, *given, dynamic_shapes=dynamic, strict=False)


def trace_call(call: FlatCall, varying: Symbols | None = None) -> Trace:
    needs = _Needs()
    while True:
        tried = replace(needs)
        try:
            traced = _attempt(call, varying or Symbols({}), needs)
            if needs == tried:
                return traced
        except WgtorchError as error:
            needs.constants |= isinstance(error, TraceError)
            if needs == tried:
                raise


def _attempt(call: FlatCall, symbols: Symbols, needs: _Needs) -> Trace:
    writes, results = Writes(), list[tuple[list[str], Any]]()
    warnings: list[str] = []
    changed: set[str] = set()

    def run(tensors: Iterable[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        with torch.enable_grad() if needs.autograd else contextlib.nullcontext():
            outputs, structure = call(tensors)
        results.append((list(outputs), structure))
        return tuple(outputs.values())

    def run_afresh(tensors: Iterable[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        with _arguments_restored(call, writes, changed, generators=False):
            return run(tensors)

    class Flat(torch.nn.Module):
        def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
            if symbols.sizes:
                symbols.begin(tensors)
            traced = _weights(self)
            known = ConstantValues({name: (traced[name], real[name]) for name in real})

            def forward() -> tuple[torch.Tensor, ...]:
                with (
                    attributes_restored(self, writes),
                    _arguments_restored(call, writes, changed, generators=True),
                    draws_noted(writes),
                    _Repairs(writes, needs, known),
                    SymbolicFunctions() if symbols.sizes else contextlib.nullcontext(),
                    known if needs.constants else contextlib.nullcontext(),
                ):
                    return with_assignments_recorded(self, writes, lambda: run(tensors))

            every = [*tensors, *traced.values()]
            outputs = below_autograd(forward, every) if needs.gradients else forward()
            needs.state |= known.stale()
            return tuple(outputs)

    def check_memory(state: Iterable[str]) -> None:
        rewound = functools.partial(tensors_restored, call.owner, state)
        with explained():
            refuse_if_unrepeatable((flat, call.arguments), run_afresh, examples, writes, rewound)

    flat, examples = Flat(), tuple(call.examples.values())
    flat.add_module(ROOT, call.owner)
    kept = _weights(flat).items() if needs.constants else ()
    real = {name: weight for name, weight in kept if is_dense(weight) and name not in needs.state}
    with (
        explained(),
        opaque_children_named(call.owner),
        reparametrized(flat, _thawed(flat), tie_weights=True),
        padding_noted(call.owner, warnings),
        # Its other ways to apply experts sort the tokens, or loop.
        transformers_implementation(call.owner, "experts", "batched_mm"),
    ):
        program = export_with(symbols, flat, (examples, {}))
    require(
        call.row_major or not any("as_strided" in str(node.target) for node in program.graph.nodes),
        "the module calls as_strided, which depends on how inputs lie in memory, and a "
        "program's inputs are row-major. Pass example inputs as x.contiguous().clone().",
    )
    warnings += [
        f"the module changes {argument}, which holds no tensor and so is fixed: every run of the "
        "program starts from its present value."
        for argument in sorted(changed)
    ]
    hazards = [
        f"the module assigns to a tensor's .data, which the program ignores, at {place.quote}\n"
        "It is wrong on any input for which that changes a value. Assign to the variable itself."
        for place in writes.rebindings[:1]
    ]
    traced = Trace(program, call.examples, *results[0], call.origin, writes, check_memory, warnings)
    return replace(traced, hazards=hazards, symbols=symbols, differentiates=needs.gradients)


def _weights(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    named = dict(module.named_parameters(remove_duplicate=False))
    return named | dict(module.named_buffers(remove_duplicate=False))


@contextlib.contextmanager
def _arguments_restored(
    call: FlatCall, writes: Writes, changed: set[str], *, generators: bool
) -> Iterator[None]:
    """Note and undo what is stored in arguments, such as an empty key-value cache."""
    seen = set(map(id, call.owner.modules()))
    saved = {
        f"its {type(value).__name__} argument {key!r}": save(value, seen)
        for key, value in (*enumerate(call.arguments[0]), *call.arguments[1].items())
    }
    try:
        yield
    finally:
        for argument, items in saved.items():
            if restore((item for item in items if generators or not item.is_generator), writes):
                changed.add(argument)


def _thawed(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Ordinary copies of the weights made under `inference_mode`, which cannot be traced."""
    return {
        name: torch.nn.Parameter(weight.clone(), requires_grad=False)
        for name, weight in module.named_parameters()
        if not is_lazy(weight) and weight.is_inference()
    }
