"""Running `torch.export` on a module as the user holds it, and leaving the module as it was."""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import logging
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.nn.parameter import is_lazy
from torch.nn.utils.stateless import _reparametrize_module
from torch.overrides import TorchFunctionMode

from wgtorch.errors import WgtorchError, require
from wgtorch.exporter.custom_ops.experts import experts_indexed, grouped_product
from wgtorch.exporter.fx.provenance import ROOT, place_of_caller
from wgtorch.exporter.fx.pytrees import (
    flatten_result,
    name_inputs,
    origin_of,
    substitute,
    with_tensors,
)
from wgtorch.exporter.fx.snapshots import save
from wgtorch.exporter.shapes.symbols import Symbols, oblivious
from wgtorch.exporter.shapes.unfreezing import Unfreezing
from wgtorch.exporter.trace.constant_values import KnownValues
from wgtorch.exporter.trace.eager import is_dense
from wgtorch.exporter.trace.error_messages import advice, opaque_children_named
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

_GET_DATA = vars(torch._C.TensorBase)["data"].__get__
_SET_DATA = vars(torch._C.TensorBase)["data"].__set__
_TRACEABLE: dict[Any, Callable[..., Any]] = {torch._grouped_mm: grouped_product}
"""Other ways to compute functions that fail in tracing. Each may give `NotImplemented`."""

TRACING = threading.RLock()
"""Held while torch traces: it patches `nn.Module` and sets flags for the whole process."""


@dataclass(frozen=True)
class FlatCall:
    """A module or function as one from a flat list of tensors to a flat dict of them."""

    function: Callable[..., Any]
    owner: torch.nn.Module
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    examples: Mapping[str, torch.Tensor]
    origin: Origin
    row_major: bool
    """Whether the user's own examples lay in memory as these copies do."""

    def __call__(self, tensors: Iterable[torch.Tensor]) -> tuple[dict[str, torch.Tensor], Any]:
        positional, named = substitute(self.arguments, iter(tensors))
        return flatten_result(self.function(*positional, **named))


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
    cautions: Sequence[str] = ()
    """What `export` warns of."""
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

    def __init__(self, writes: Writes, needs: _Needs) -> None:
        super().__init__()
        self._writes, self._needs = writes, needs

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        require(func not in (torch.Tensor.backward, torch.autograd.backward), BACKWARD)
        if func is torch.autograd.grad and not self._needs.gradients:
            self._needs.gradients = True
            self._needs.autograd = not all(getattr(y, "requires_grad", True) for y in args[0])
            raise WgtorchError("gradients need another trace")
        if func == _GET_DATA:  # An old way to say `detach()`.
            return args[0].detach()
        if func == _SET_DATA:
            self._writes.rebindings.append(place_of_caller())
        if func is torch.tensor and args and isinstance(args[0], np.ndarray):
            args = (args[0].copy(order="K"), *args[1:])  # The graph would share the array.
        rule = _TRACEABLE.get(func)
        result = rule(*args, **(kwargs or {})) if rule else NotImplemented
        return func(*args, **(kwargs or {})) if result is NotImplemented else result


def flat_call(
    model: Any, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None, method: str | None
) -> FlatCall:
    """Arguments that are not tensors are fixed at their values."""
    function = function_of(model, method)
    require(args is not None or kwargs, "give example inputs: export(module, (x,))")
    owner = owner_of(function)
    arguments = with_tensors((tuple(args or ()), dict(kwargs or {})), weight_dtype(function))
    signature = getattr(function, "forward", function)
    given = name_inputs(signature, *arguments)
    # Copies, because torch.export takes one tensor given twice for a single input.
    examples = {name: own_copy(name, tensor) for name, tensor in given.items()}
    origin = origin_of(signature, *arguments)
    row_major = all(t.is_contiguous() and t.storage_offset() == 0 for t in given.values())
    return FlatCall(function, owner, arguments, examples, origin, row_major)


def export_with(
    symbols: Symbols, module: torch.nn.Module, arguments: tuple[tuple[Any, ...], dict[str, Any]]
) -> ExportedProgram:
    """`torch.export.export`, with the axes that the symbols name left to vary."""
    if not symbols.sizes:
        return torch.export.export(module, *arguments, strict=False)
    tensors, dynamic = symbols.prepare(name_inputs(lambda *_, **__: None, *arguments).values())
    with oblivious():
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
            needs.constants |= error.__cause__ is not None
            if needs == tried:
                raise


def _attempt(call: FlatCall, symbols: Symbols, needs: _Needs) -> Trace:
    writes, results = Writes(), []
    cautions: list[str] = []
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
            known = KnownValues({name: (traced[name], real[name]) for name in real})

            def forward() -> tuple[torch.Tensor, ...]:
                with (
                    attributes_restored(self, writes),
                    _arguments_restored(call, writes, changed, generators=True),
                    draws_noted(writes),
                    _Repairs(writes, needs),
                    Unfreezing() if symbols.sizes else contextlib.nullcontext(),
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
        _reparametrize_module(flat, _thawed(flat), tie_weights=True),
        padding_noted(call.owner, cautions),
        experts_indexed(call.owner),
        # Like any other assertion, a distribution's check of its arguments is dropped.
        mock.patch.object(torch.distributions.Distribution, "_validate_args", False),
    ):
        program = export_with(symbols, flat, (examples, {}))
    require(
        call.row_major or not any("as_strided" in str(node.target) for node in program.graph.nodes),
        "the module calls as_strided, which depends on how inputs lie in memory, and a "
        "program's inputs are row-major. Pass example inputs as x.contiguous().clone().",
    )
    cautions += [
        f"the module changes {argument}, which holds no tensor and so is fixed: every run of the "
        "program starts from its present value."
        for argument in sorted(changed)
    ]
    cautions += [
        f"the module assigns to a tensor's .data, which the program ignores, at {place.quote}\n"
        "It is wrong on any input for which that changes a value. Assign to the variable itself."
        for place in writes.rebindings[:1]
    ]
    names, structure = results[0]
    return Trace(
        program,
        call.examples,
        names,
        structure,
        call.origin,
        writes,
        check_memory,
        cautions,
        symbols,
        needs.gradients,
    )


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


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Without torch's logs, which repeat as tracebacks the errors that it goes on to raise."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(disabled)


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Trace quietly, and turn a failure into advice that points at the user's line."""
    # On a failure torch prints the whole partial graph before it raises.
    chatter = io.StringIO()
    # With oneDNN on, an LSTM decomposes to an opaque CPU kernel.
    onednn = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        with (
            quietly(),
            contextlib.redirect_stderr(chatter),
            torch.inference_mode(False),
            torch.no_grad(),
        ):
            yield
    except WgtorchError:
        raise
    except Exception as error:
        raise WgtorchError(advice(error)) from error
    finally:
        torch._C._set_mkldnn_enabled(onednn)
    sys.stderr.write(chatter.getvalue())


def function_of(model: Any, method: str | None) -> Callable[..., Any]:
    require(not isinstance(model, type), "pass an instance of the module, not its class")
    require(
        not isinstance(model, torch.jit.ScriptModule),
        "torch.export cannot read TorchScript. Export the module that it was made from.",
    )
    function: Callable[..., Any] = getattr(model, "_orig_mod", model)  # What torch.compile wraps.
    if method is not None and method != "forward":
        require(hasattr(function, method), f"{type(function).__name__} has no method {method!r}")
        function = getattr(function, method)
    require(callable(function), f"expected a module, not {type(function).__name__}")
    return function


def owner_of(function: Callable[..., Any]) -> torch.nn.Module:
    """The module whose weights a callable uses, so that they are traced as weights, with paths."""
    owner = getattr(function, "__self__", function)
    if isinstance(owner, torch.nn.Module):
        return owner
    holder = torch.nn.Module()
    if inspect.isfunction(function):
        variables = inspect.getclosurevars(function)
        for name, value in {**variables.globals, **variables.nonlocals}.items():
            if isinstance(value, torch.nn.Module):
                holder._modules[name] = value
    return holder


def weight_dtype(function: Callable[..., Any]) -> torch.dtype:
    """The float dtype that a callable's weights share. numpy cannot spell bfloat16."""
    dtypes = {w.dtype for w in owner_of(function).parameters() if w.is_floating_point()}
    return dtypes.pop() if len(dtypes) == 1 else torch.float32


def _thawed(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Ordinary copies of the weights made under `inference_mode`, which cannot be traced."""
    return {
        name: torch.nn.Parameter(weight.clone(), requires_grad=False)
        for name, weight in module.named_parameters()
        if not is_lazy(weight) and weight.is_inference()
    }


def own_copy(name: str, tensor: torch.Tensor) -> torch.Tensor:
    require(not tensor.is_quantized, f"input '{name}' is quantized. Pass its dequantize().")
    dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
    require(dense, f"input '{name}' must be a dense tensor with data")
    with torch.inference_mode(False):
        return tensor.detach().clone(memory_format=torch.contiguous_format)
