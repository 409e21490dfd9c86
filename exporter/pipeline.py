"""`export`: capture, lower, optimise, and then narrow to an operator set and a precision."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from wgtorch.errors import require
from wgtorch.exporter.check.agreement import (
    observe_graph,
    observe_module,
    require_agreement,
    require_agreement_at_other_sizes,
    require_agreement_over_steps,
    require_no_hazards,
)
from wgtorch.exporter.check.answers.comparison import with_checked_task
from wgtorch.exporter.check.answers.padding import with_padding
from wgtorch.exporter.check.other_sizes import doubtful_sizes, other_sizes
from wgtorch.exporter.custom_ops.recurrent import unrolling
from wgtorch.exporter.fx.refusals import ExamplesError
from wgtorch.exporter.lower.base_opset.narrowing import to_base
from wgtorch.exporter.lower.lowering import lower
from wgtorch.exporter.lower.packed_weights import keep_packed
from wgtorch.exporter.rewrite.aten_graph import Capture
from wgtorch.exporter.shapes.defaults import varying_what_can
from wgtorch.exporter.sources.capture import capture, is_graph
from wgtorch.exporter.sources.loaded_model import LoadedModel
from wgtorch.exporter.sources.loading import HUBS, load_model
from wgtorch.exporter.sources.merging import merged_if_it_can_be
from wgtorch.exporter.trace.flat_call import flat_call
from wgtorch.exporter.trace.tracing import TRACING
from wgtorch.precision import quantization
from wgtorch.precision.float16 import to_float16
from wgtorch.program.messages import located
from wgtorch.program.model import Program, Tensor
from wgtorch.program.networks import Model, Whole
from wgtorch.program.passes import optimise
from wgtorch.reference.networks import made_up_inputs
from wgtorch.stages import report_stage
from wgtorch.tasks.task import Task

_GIVEN = "Check that the module runs on these example inputs, using only torch operations."
_MADE_UP = (
    "wgtorch made up the example inputs, which may not suit it. Pass yours as args or kwargs."
)


def export(
    model: Any,
    args: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    precision: str = "fp32",
    quantize: str | None = None,
    calibration: Iterable[Any] | None = None,
    opset: str = "full",
    method: str | None = None,
    keep_float32: Sequence[str] = (),
    budget: float | None = None,
    metadata: Mapping[str, Any] | None = None,
    check: bool = True,
) -> Program | Model:
    """Turn a model into a program. The model is not changed.

    A named model whose answer takes several networks, such as CLIP, becomes a `Model`.

    Args:
        model: A module, a function of tensors, an `ExportedProgram`, an ExecuTorch edge or
            executable program, the path of a `.pt2` or `.pte` file, `timm:NAME` or `hf:NAME`.
        args: Example arguments: a tuple, or one tensor. Exported programs and named models
            need none.
        kwargs: Example keyword arguments. Whatever is not a tensor is fixed at its value.
        dynamic_shapes: The axes that vary, as `torch.export.export` takes them. Every other
            axis is fixed at the example's length. By default only those of an exported program
            vary, and the batch and length of an `hf:` text or audio model.
        precision: `"fp32"` or `"fp16"`.
        quantize: `"int8"` or `"int4"`, for the weights of linear layers and embeddings.
        calibration: Samples on which to measure fp16 ranges, in place of the examples, and to
            which quantising is fitted. Each is a tensor, a tuple of them, or a dict by input name.
        opset: `"full"`, or `"base"` for the 24 operators of the TypeScript engine.
        method: Which method to export, of a module or an ExecuTorch program. `forward` by default.
        keep_float32: Module paths, or globs of them, to leave in float32.
        budget: The relative L2 error that fp16 may add to the outputs.
        metadata: JSON facts to keep with the program, such as `labels`.
        check: Run the module and the exported graph in torch, on the examples and on other
            inputs and sizes, and refuse a difference beyond rounding. A named model's answers
            are also compared with its own library's, and it gets no task if they differ.
    """
    require_sound_narrowing(precision, quantize, calibration, keep_float32)
    require(opset in ("full", "base"), f"opset must be 'full' or 'base', not {opset!r}")
    require(precision == "fp16" or budget is None, "a budget applies only to precision='fp16'")
    require(opset == "full" or not quantize, "the base operator set has no quantised weights")
    require(isinstance(metadata, Mapping | None), "metadata must be a dict")
    Task.require_known(metadata)
    if args is not None:
        args = tuple(args) if type(args) in (tuple, list) else (args,)

    def narrowed(whole: Whole, examples: Sequence[Any] | None) -> Whole:
        samples = list(calibration) if isinstance(calibration, Iterator) else calibration
        if quantize is not None:
            measured = examples if samples is None else None
            whole = quantization.quantize(
                whole, quantize, samples, examples=measured, keep_float32=keep_float32
            )
        if precision == "fp16":
            if samples is None:
                samples = examples or [made_up_sample(whole)]
            whole = to_float16(
                whole, samples, keep_float32=keep_float32, budget=budget, opset=opset
            )
        return whole

    made_up, named = False, None
    if isinstance(model, LoadedModel) or (isinstance(model, str) and model.startswith(HUBS)):
        named = load_model(model) if isinstance(model, str) else model
        made_up = isinstance(model, str) and args is None and not kwargs
        named = named if args is None and not (kwargs or method) else named.alone()
        metadata = {**named.facts(method), **(metadata or {})}
        if named.networks:
            several = f"{type(named.module).__name__} is several networks"
            require(opset == "full", f"{several}, and the base operator set has only one")
            require(dynamic_shapes is None, f"{several}: dynamic_shapes needs example inputs")
            return narrowed(_of_networks(named, metadata, check), None)
        named = named.for_task(metadata)
        if args is not None or kwargs:
            named = replace(named, args=args, kwargs=kwargs)
        require(named.args or named.kwargs or not named.refusal, str(named.refusal))
        if dynamic_shapes is None and opset == "full" and named.default_axes:
            dynamic_shapes = named.axes(method) or None
        model, args, kwargs = named.module, named.args, named.kwargs

    model = merged_if_it_can_be(model)
    attempt = partial(lowered, model, args, kwargs, method, opset, metadata, check)
    try:
        borrowing, captured = varying_what_can(dynamic_shapes, attempt)
    except ExamplesError as error:
        error.advice = _MADE_UP if made_up else _GIVEN
        raise
    for warning in captured.warnings:
        warnings.warn(warning, stacklevel=2)
    call = None if is_graph(model) else partial(flat_call, model, args, kwargs, method)
    program = with_padding(optimise(borrowing), call)
    if named and named.checkpoint:
        report_stage("Checking the task")
        program = with_checked_task(program, named, check=check)
    if opset == "base":
        program = to_base(program)
    examples = [captured.examples] if captured.examples and not made_up else None
    return owning(narrowed(program, examples), borrowing)


def _of_networks(named: LoadedModel, metadata: Mapping[str, Any], check: bool) -> Model:
    programs: dict[str, Any] = {}
    for name, network in named.networks.items():
        with located(f"program '{name}'"):
            programs[name] = export(network, check=check)
    report_stage("Checking the task")
    return with_checked_task(Model(programs, named.connections, metadata), named, check=check)


def require_sound_narrowing(
    precision: str, quantize: str | None, calibration: Any, keep_float32: Sequence[str]
) -> None:
    require(precision in ("fp32", "fp16"), f"precision must be 'fp32' or 'fp16', not {precision!r}")
    require(
        precision == "fp16" or quantize or (calibration is None and not keep_float32),
        "calibration and keep_float32 apply only to precision='fp16' and to quantize=",
    )
    if quantize is not None:
        quantization.bits_of(quantize)


def owning(program: Program, borrowing: Program) -> Program:
    """With copies of the weights that it still shares with a lowered program, and so the model.

    This comes last, so that weights which are narrowed are never copied whole.
    """

    def memory(entry: Any) -> int | None:
        array = getattr(entry, "data", None)
        while isinstance(array, np.ndarray) and array.base is not None:
            array = array.base
        return None if array is None else id(array)

    lent, values = set(map(memory, borrowing.values)), list(program.values)
    for index, entry in enumerate(values):
        if isinstance(entry, Tensor) and entry.data is not None and memory(entry) in lent:
            values[index] = Tensor.constant(entry.data.copy())
    return replace(program, values=tuple(values))


def lowered(
    model: Any,
    args: Sequence[Any] | None,
    kwargs: Mapping[str, Any] | None,
    method: str | None,
    opset: str,
    metadata: Mapping[str, Any] | None,
    check: bool,
    dynamic_shapes: Any,
) -> tuple[Program, Capture]:
    report_stage("Capturing the graph")
    with TRACING, unrolling(opset == "base"):
        call = None if is_graph(model) else flat_call(model, args, kwargs, method)
        observed = observe_module(call) if check and call else None
        captured = capture(model, args, kwargs, method, dynamic_shapes)
        symbols = captured.symbols
        require(
            opset == "full" or not symbols.sizes,
            "the base operator set has fixed shapes: give example inputs of the size that you "
            "will run, or export for opset='full' and convert program.specialise(...)",
        )
        doubts = doubtful_sizes(symbols, testable=not is_graph(model), ones=check)
        graph = captured.digest if is_graph(model) or symbols.sizes else None
        origin = replace(captured.origin, method=method, graph=graph)
        # A range that the module itself rejects is the plainest cause.
        require_agreement_at_other_sizes(call, captured, doubts)
        # Lowering goes first, because it can name an operator that makes the two differ.
        program = lower(captured, {**(metadata or {}), **origin.as_metadata()})
        if check and captured.traced is not None:
            report_stage("Checking the graph against the model")
            observed = observed or observe_graph(captured.traced)
            require_agreement(observed, captured)
            require_agreement_over_steps(observed, captured)
            tried = [point for point, _ in doubts]
            others = [(point, None) for point in other_sizes(symbols) if point not in tried]
            require_agreement_at_other_sizes(call, captured, others)
            require_no_hazards(captured)
    return keep_packed(program, captured) if opset == "full" else program, captured


def made_up_sample(program: Program | Model) -> Sequence[Any]:
    warnings.warn(
        "fp16 ranges are measured on made-up inputs. Real example inputs or calibration "
        "samples are safer.",
        stacklevel=3,
    )
    return made_up_inputs(program)
