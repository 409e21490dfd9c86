"""Modules that differentiate, and graphs that hold their own backward pass."""

from __future__ import annotations

import dataclasses
import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, OutputKind, OutputSpec
from torch.fx import Interpreter
from torch.fx.traceback import preserve_node_meta
from torch.nn.attention import SDPBackend, sdpa_kernel

from wgtorch.exporter.fx.internals import enable_python_dispatcher, proxy_tensor, pytree

BACKWARD = (
    "the module calls backward(), whose gradients a program cannot keep. Use torch.autograd.grad, "
    "and return them or subtract them from the parameters in place."
)
_GRADIENTS = (OutputKind.GRADIENT_TO_PARAMETER, OutputKind.GRADIENT_TO_USER_INPUT)

_Result = TypeVar("_Result")


def with_autograd_if_needed(run: Callable[[bool], _Result]) -> _Result:
    """`run(False)`, or `run(True)` for a module that counts on its caller to leave autograd on."""
    try:
        return run(False)
    except RuntimeError as error:
        frames = traceback.walk_tb(error.__traceback__)
        if not any(frame.f_code is torch.autograd.grad.__code__ for frame, _ in frames):
            raise
    return run(True)


def below_autograd(
    forward: Callable[[], Sequence[torch.Tensor]], tensors: Sequence[torch.Tensor]
) -> Sequence[torch.Tensor]:
    """Call this in place of `forward` in an export, with every traced tensor that it may read.

    torch.export records calls before autograd sees them, and so loses what they save for the
    backward pass. Here both passes are first recorded after it, and that record is then replayed.
    """
    with (
        proxy_tensor.disable_proxy_modes_tracing(),
        proxy_tensor._temp_remove_pre_dispatch_torch_function_mode(),
        proxy_tensor._temp_remove_metadata_torch_function_mode(),
        enable_python_dispatcher(),
        sdpa_kernel(SDPBackend.MATH),
    ):
        options: dict[str, Any] = {"_allow_fake_constant": True, "record_stack_traces": True}
        options["_error_on_data_dependent_ops"] = False
        record = proxy_tensor.make_fx(lambda *_: forward(), **options)(*tensors)
    with preserve_node_meta():
        return tuple(Interpreter(record).run(*tensors))


def is_joint(program: ExportedProgram) -> bool:
    return any(spec.kind in _GRADIENTS for spec in program.graph_signature.output_specs)


def returning_gradients(joint: ExportedProgram) -> ExportedProgram:
    """The same graph as an ordinary one, whose result is `{"output": ..., "gradients": {...}}`."""
    signature, (entry, *others) = joint.graph_signature, joint.module_call_graph
    assert entry.signature is not None
    names = [str(spec.target) for spec in signature.output_specs if spec.kind in _GRADIENTS]
    own = entry.signature.out_spec
    result = {"output": own.unflatten([0] * own.num_leaves), "gradients": dict.fromkeys(names, 0)}
    call = dataclasses.replace(entry.signature, out_spec=pytree.tree_structure(result))
    outputs = [
        OutputSpec(OutputKind.USER_OUTPUT, spec.arg, None)
        if spec.kind in (OutputKind.LOSS_OUTPUT, *_GRADIENTS)
        else spec
        for spec in signature.output_specs
    ]
    return ExportedProgram(
        joint.graph_module,
        joint.graph,
        ExportGraphSignature(signature.input_specs, outputs),
        joint.state_dict,
        joint.range_constraints,
        [dataclasses.replace(entry, signature=call), *others],
        joint.example_inputs,
        joint.constants,
    )
