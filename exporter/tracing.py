"""Running `torch.export` on a module as the user holds it, and leaving the module as it was."""

from __future__ import annotations

import contextlib
import copy
import io
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from wgtorch.errors import WgtorchError, require
from wgtorch.exporter.provenance import ROOT, place_of_error
from wgtorch.exporter.trees import flatten_result, name_inputs, substitute

_BOOKKEEPING = frozenset(vars(torch.nn.Module()))


@dataclass(frozen=True)
class Trace:
    """An exported program whose arguments and results are flat lists of tensors."""

    program: ExportedProgram
    examples: Mapping[str, torch.Tensor]
    output_names: Sequence[str]
    structure: Any
    reassigned: frozenset[str] = frozenset()
    """Tensor attributes that the forward pass replaced."""


@dataclass
class _Findings:
    output_names: list[str] = field(default_factory=list)
    structure: Any = None
    reassigned: set[str] = field(default_factory=set)


def trace(
    model: Any, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None, method: str | None
) -> Trace:
    """Export a module or function. Arguments that are not tensors are fixed at their values."""
    model = _function(model, method)
    require(args is not None or kwargs, "give example inputs: export(module, (x,))")
    args, kwargs = args or (), kwargs or {}
    given = name_inputs(getattr(model, "forward", model), args, kwargs)
    # Copies, because torch.export takes one tensor given twice for a single input.
    examples = {name: _own_copy(name, tensor) for name, tensor in given.items()}
    findings = _Findings()
    # A bound method is traced through its module, which holds the weights and the module paths.
    owner = getattr(model, "__self__", None)
    root = owner if isinstance(owner, torch.nn.Module) else model

    class Flat(torch.nn.Module):
        def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
            positional, named = substitute((tuple(args), dict(kwargs)), iter(tensors))
            with _attributes_restored(self, findings.reassigned):
                function = getattr(self, ROOT) if root is model else model
                result = function(*positional, **named)
                outputs, findings.structure = flatten_result(result)
            findings.output_names = list(outputs)
            return tuple(outputs.values())

    flat = Flat()
    setattr(flat, ROOT, root)
    with explained():
        program = torch.export.export(flat, tuple(examples.values()), strict=False)
    if any("as_strided" in str(node.target) for node in program.graph.nodes):
        require(
            all(t.is_contiguous() and t.storage_offset() == 0 for t in given.values()),
            "the module calls as_strided, which depends on how inputs lie in memory, and a "
            "program's inputs are row-major. Pass example inputs as x.contiguous().clone().",
        )
    reassigned = frozenset(findings.reassigned)
    return Trace(program, examples, findings.output_names, findings.structure, reassigned)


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
        with quietly(), contextlib.redirect_stderr(chatter), torch.no_grad():
            yield
    except WgtorchError:
        raise
    except Exception as error:
        raise WgtorchError(_advice(error)) from error
    finally:
        torch._C._set_mkldnn_enabled(onednn)
    sys.stderr.write(chatter.getvalue())


def _function(model: Any, method: str | None) -> Callable[..., Any]:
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


def _advice(error: Exception) -> str:
    quote = place_of_error(error).quote
    at = f"\n  at {quote}\n" if quote else "\n"
    if isinstance(error, GuardOnDataDependentSymNode):
        return (
            f"the module has data-dependent control flow: it branches on a tensor's values.{at}"
            "A program is one fixed chain of calls. Compute both sides and choose with "
            "torch.where, or export the parts on either side of the decision separately."
        )
    summary = "\n".join(str(error).strip().splitlines()[:6])
    return (
        f"torch.export could not trace the module: {type(error).__name__}: {summary}{at}"
        "Check that the module runs on these example inputs, using only torch operations."
    )


def _own_copy(name: str, tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
    require(dense, f"input '{name}' must be a dense tensor with data")
    return tensor.detach().clone(memory_format=torch.contiguous_format)


@contextlib.contextmanager
def _attributes_restored(root: torch.nn.Module, reassigned: set[str]) -> Iterator[None]:
    """Undo what a forward pass stores on its modules, which would be fake tensors."""
    saved = []
    for path, module in root.named_modules():
        own = {key: value for key, value in vars(module).items() if key not in _BOOKKEEPING}
        contents = {k: copy.copy(v) for k, v in own.items() if type(v) in (list, dict, set)}
        saved.append((path, module, own, contents, set(module._buffers)))
    try:
        yield
    finally:
        for path, module, own, contents, buffers in saved:
            attributes = vars(module)
            for key, value in own.items():
                if isinstance(value, torch.Tensor) and attributes.get(key) is not value:
                    reassigned.add(f"{path}.{key}")
            for key in attributes.keys() - own.keys() - _BOOKKEEPING:
                del attributes[key]
            for key in module._buffers.keys() - buffers:
                del module._buffers[key]
            attributes.update(own)
            for key, items in contents.items():
                own[key].clear()
                (own[key].extend if isinstance(items, list) else own[key].update)(items)
