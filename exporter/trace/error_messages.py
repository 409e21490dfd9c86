"""Why `torch.export` fails on a model, in words that say what to do."""

from __future__ import annotations

import contextlib
import io
import re
import sys
import traceback
from collections.abc import Iterator

import torch
from torch.nn.utils.rnn import PackedSequence

from wgtorch.errors import raise_if_bug, refusing, require
from wgtorch.exporter.custom_ops.nms import advice_for_detectors
from wgtorch.exporter.fx.internals import symbolic_shapes
from wgtorch.exporter.fx.patches import for_export
from wgtorch.exporter.fx.provenance import place_in_text, place_of_error
from wgtorch.exporter.fx.refusals import ExamplesError, TraceError
from wgtorch.exporter.trace.hidden_state import state_refusal

_QUANTISED = "Export the float model that it was made from. quantize= packs its weights."
_ON_MASKS = " torch's own transformer layers branch on a mask unless they are told is_causal."


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Trace quietly, and turn a failure into advice that points at the user's line."""
    with (
        refusing(advice),
        for_export(),
        # On a failure torch prints the whole partial graph before it raises.
        contextlib.redirect_stderr(io.StringIO()) as chatter,
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield
    sys.stderr.write(chatter.getvalue())


@contextlib.contextmanager
def opaque_children_named(root: torch.nn.Module) -> Iterator[None]:
    """torch fails on these with an error about its own internals."""
    try:
        yield
    except Exception as error:
        raise_if_bug(error)
        frames = traceback.walk_tb(error.__traceback__)
        running = {id(frame.f_locals.get("self")) for frame, _ in frames}
        for path, module in root.named_modules():
            involved = id(module) in running or "ScriptModule" in str(error)
            require(
                not (isinstance(module, torch.jit.ScriptModule) and involved),
                f"module '{path}' is TorchScript, which torch.export cannot read. "
                "Put the module that it was made from in its place.",
            )
            require(
                not _has_packed_weights(module),
                f"module '{path or type(module).__name__}' is quantized by torch.ao, whose packed "
                f"weights torch.export cannot read. {_QUANTISED}",
            )
        raise


def _has_packed_weights(module: torch.nn.Module) -> bool:
    held = (value for part in module.modules() for value in vars(part).values())
    return type(module).__module__.startswith("torch.ao.nn.") and any(
        isinstance(value, torch.ScriptObject) for value in held
    )


def advice(error: Exception) -> TraceError:
    text = str(error).strip()
    if mutated := re.match(r"Constant (\S+) is mutated", text):
        return TraceError(str(state_refusal([mutated[1]])))
    # An error in decomposition quotes the node that it was at, and that node's source.
    operator = re.search(r"While executing .*target=torch\.ops\.([\w.]+)", text)
    quote = (place_in_text(text) if operator else place_of_error(error)).quote
    at = f"\n  at {quote}" if quote else ""
    summary = "\n".join(text.partition("\n\nWhile executing")[0].splitlines()[:6])
    failure = f"{type(error).__name__}: {summary}"
    branches = isinstance(error, symbolic_shapes.GuardOnDataDependentSymNode)
    frames = traceback.extract_tb(error.__traceback__)
    if _involves_packing(error):
        problem = "packed sequences have data-dependent shapes."
        remedy = "Pass the padded tensor instead, and mask the result."
    elif branches and _is_among_experts(error):
        problem = "the module has data-dependent control flow: it hands each expert its tokens."
        remedy = (
            "Stack the experts' weights, and apply them with torch.bmm(weights[experts], x) or "
            "F.grouped_mm. Either reads only the chosen weights."
        )
    elif branches:
        problem = "the module has data-dependent control flow: it branches on a tensor's values."
        remedy = (
            "A program is one fixed chain of calls. Compute both sides and choose with "
            "torch.where, or export the parts on either side of the decision separately."
        ) + _ON_MASKS * any(frame.name == "_detect_is_causal_mask" for frame in frames)
        remedy += advice_for_detectors([quote, *(f"{f.filename} {f.name}" for f in frames)])
    elif "mutation on a view chain" in text:
        problem = (
            f"{operator[1] if operator else 'the module'} writes in place to a slice or another "
            "view through as_strided, which torch.export cannot follow."
        )
        remedy = "Write to a clone of the view and assign that back, or use torch.where."
    elif re.search(r"(?<!fake_)quantize|Quantized|QU?Int\d", summary):
        problem, remedy = f"torch.export cannot trace quantized tensors: {failure}", _QUANTISED
    elif operator:
        problem = f"torch cannot decompose {operator[1]}: {failure}"
        remedy = "Write it with other operators."
    else:
        return ExamplesError(f"torch.export could not trace the module: {failure}{at}", sizes=None)
    return TraceError(problem + at, remedy, sizes=None)


def _involves_packing(error: Exception) -> bool:
    return any(
        re.search("pack_padded|pad_packed", frame.f_code.co_name)
        or isinstance(frame.f_locals.get("orig_input", frame.f_locals.get("input")), PackedSequence)
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )


def _is_among_experts(error: Exception) -> bool:
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    modules = [type(owner).__name__ for owner in owners if isinstance(owner, torch.nn.Module)]
    return any(re.search("(Experts|MoE|MoeBlock)$", name) for name in modules[-1:])
