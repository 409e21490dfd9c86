"""Running `torch.export` on a module as the user holds it, and leaving the module as it was."""

from __future__ import annotations

import contextlib
import inspect
import io
import logging
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.nn.parameter import is_lazy
from torch.nn.utils.stateless import _reparametrize_module
from torch.overrides import TorchFunctionMode

from wgtorch.errors import WgtorchError, require
from wgtorch.exporter.provenance import ROOT, place_of_error
from wgtorch.exporter.state import (
    Writes,
    attributes_restored,
    draws_noted,
    refuse_if_unrepeatable,
    state_refusal,
)
from wgtorch.exporter.trees import (
    describe_arguments,
    flatten_result,
    name_inputs,
    substitute,
    with_tensors,
)
from wgtorch.program.origin import Origin

_GET_DATA = vars(torch._C.TensorBase)["data"].__get__


@dataclass(frozen=True)
class Trace:
    """An exported program whose arguments and results are flat lists of tensors."""

    program: ExportedProgram
    examples: Mapping[str, torch.Tensor]
    output_names: Sequence[str]
    structure: Any
    origin: Origin = field(default_factory=Origin)
    writes: Writes = field(default_factory=Writes)
    check_memory: Callable[[], None] = lambda: None
    """Runs the module to see whether it remembers. Safe once it is known to mutate no tensor."""


class _DataAsDetach(TorchFunctionMode):
    """`weight.data` is an old way to say `weight.detach()`, which torch.export loses track of."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _GET_DATA:
            return args[0].detach()
        return func(*args, **(kwargs or {}))


def trace(
    model: Any, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None, method: str | None
) -> Trace:
    """Export a module or function. Arguments that are not tensors are fixed at their values."""
    model = function_of(model, method)
    require(args is not None or kwargs, "give example inputs: export(module, (x,))")
    arguments = with_tensors((tuple(args or ()), dict(kwargs or {})), weight_dtype(model))
    signature = getattr(model, "forward", model)
    given = name_inputs(signature, *arguments)
    # Copies, because torch.export takes one tensor given twice for a single input.
    examples = {name: _own_copy(name, tensor) for name, tensor in given.items()}
    writes, results = Writes(), []

    def call(tensors: Iterable[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        positional, named = substitute(arguments, iter(tensors))
        outputs, structure = flatten_result(model(*positional, **named))
        results.append((list(outputs), structure))
        return tuple(outputs.values())

    class Flat(torch.nn.Module):
        def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
            with attributes_restored(self, writes), draws_noted(writes), _DataAsDetach():
                return call(tensors)

    def check_memory() -> None:
        with explained():
            refuse_if_unrepeatable(flat, call, list(examples.values()), writes)

    flat = Flat()
    flat.add_module(ROOT, owner_of(model))
    with explained(), _reparametrize_module(flat, _thawed(flat), tie_weights=True):
        program = torch.export.export(flat, tuple(examples.values()), strict=False)
    if any("as_strided" in str(node.target) for node in program.graph.nodes):
        require(
            all(t.is_contiguous() and t.storage_offset() == 0 for t in given.values()),
            "the module calls as_strided, which depends on how inputs lie in memory, and a "
            "program's inputs are row-major. Pass example inputs as x.contiguous().clone().",
        )
    names, structure = results[0]
    described = describe_arguments(signature, *arguments)
    origin = Origin(arguments=described, positional=len(arguments[0]) if described else 0)
    return Trace(program, examples, names, structure, origin, writes, check_memory)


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
        raise WgtorchError(_advice(error)) from error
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


def _advice(error: Exception) -> str:
    if mutated := re.match(r"Constant (\S+) is mutated", str(error)):
        return str(state_refusal([mutated[1]]))
    quote = place_of_error(error).quote
    at = f"\n  at {quote}\n" if quote else "\n"
    if isinstance(error, GuardOnDataDependentSymNode):
        return (
            f"the module has data-dependent control flow: it branches on a tensor's values.{at}"
            "A program is one fixed chain of calls. Compute both sides and choose with "
            "torch.where, or export the parts on either side of the decision separately. "
            "torch's own transformer layers branch on a mask unless they are told is_causal."
        )
    if "pack_padded" in "".join(traceback.format_tb(error.__traceback__)):
        return f"packed sequences have data-dependent shapes.{at}Pass the padded tensor instead."
    summary = "\n".join(str(error).strip().splitlines()[:6])
    return (
        f"torch.export could not trace the module: {type(error).__name__}: {summary}{at}"
        "Check that the module runs on these example inputs, using only torch operations."
    )


def _own_copy(name: str, tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
    require(dense, f"input '{name}' must be a dense tensor with data")
    with torch.inference_mode(False):
        return tensor.detach().clone(memory_format=torch.contiguous_format)
