"""Narrowing a program to the base operator set, which is all that the TypeScript engine runs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from wgtorch.errors import WgtorchError, require
from wgtorch.exporter.fx.refusals import Refusal, refuse
from wgtorch.exporter.lower.base_opset import images
from wgtorch.exporter.lower.base_opset.rewrites import REWRITES, Writer
from wgtorch.ops.core.value import FLOATS
from wgtorch.program.builder import Builder, Ref
from wgtorch.program.inference import with_defaults
from wgtorch.program.memory import plan_memory
from wgtorch.program.model import Call, Program, Source, Tensor
from wgtorch.program.passes import remove_dead_code
from wgtorch.program.writer import version_of
from wgtorch.reference.folding import folded


def _adjacent(x: Ref, dims: Sequence[int] | None, *_: Any) -> bool:
    axes = sorted(dim % max(len(x.shape), 1) for dim in dims or ())
    return bool(axes and x.shape) and axes == list(range(axes[0], axes[-1] + 1))


def _tensors(*operands: Any) -> bool:
    return all(isinstance(operand, Ref) for operand in operands[:2])


def _always(*_: Any) -> bool:
    return True


BASE: Mapping[str, Callable[..., object]] = {
    "aten.add.Tensor": _tensors,
    "aten.sub.Tensor": _tensors,
    "aten.mul.Tensor": _tensors,
    "aten.relu.default": _always,
    "aten.sigmoid.default": _always,
    "aten.hardswish.default": _always,
    "aten.mm.default": _always,
    "aten.bmm.default": _always,
    "aten.mean.dim": _adjacent,
    "aten._softmax.default": lambda x, *_: x.shape,
    "aten.convolution.default": images.takes_convolution,
    "et_vk.conv_with_clamp.default": lambda x, *rest: len(x.shape) == 4 and not rest[5],
    images.MAX_POOL: images.takes_max_pool,
    "aten.upsample_bilinear2d.vec": lambda x, size, *_: size is not None,
    "aten.upsample_nearest2d.vec": images.takes_nearest,
    "aten.cat.default": _always,
    "aten.constant_pad_nd.default": lambda x, pad, *_: 0 < len(x.shape) <= 4 and min(pad) >= 0,
    "aten.split_with_sizes_copy.default": lambda x, sizes, *_: all(sizes),
    "aten.permute_copy.default": _always,
    "aten.view_copy.default": _always,
    "aten.clone.default": _always,
    "aten.squeeze_copy.dims": _always,
    "aten.unsqueeze_copy.default": _always,
    "et_vk.prepack.default": _always,
}
"""The operators of the base set, each with the test of the arguments that it takes there."""


class _BaseWriter(Writer):
    def call(self, name: str, *args: Any) -> Any:
        arguments = with_defaults(name, args)
        for tensor in (a for item in args for a in (item if isinstance(item, list) else [item])):
            if isinstance(tensor, Ref):
                require(tensor.dtype in FLOATS, f"the base set has no {tensor.dtype} tensors")
                require(math.prod(tensor.shape), "the base set has no empty tensors")
        if name in BASE and BASE[name](*arguments):
            return self.builder.call(name, *arguments, source=self.source)
        problem = "not with these arguments" if name in BASE else "not in the base set"
        require(name in REWRITES, problem)
        return REWRITES[name](self, *arguments)


def to_base(program: Program) -> Program:
    """The same function in base operators, or one error naming each call with no such form."""
    require(
        not program.sizes,
        f"the base operator set has fixed shapes: give --size for {', '.join(program.sizes)}",
    )
    program = folded(program)
    require(
        not program.state,
        "the base operator set keeps no state: take it as an input, and return its new value",
    )
    builder, refusals = Builder(), []
    writer, refs = _BaseWriter(builder), dict[int, Ref]()
    for name, index in zip(program.input_names, program.input_ids, strict=True):
        require(program.tensor(index).size, f"input '{name}' is empty, as no base tensor may be")
        refs[index] = builder.input(name, program.tensor(index).shape, program.tensor(index).dtype)
    for index, entry in enumerate(program.values):
        if isinstance(entry, Tensor) and entry.data is not None:
            refs[index] = writer.constant(entry.data, entry.dtype)
    read = {*program.output_ids, *(i for call in program.chain for i in program.reads(call))}

    for position, call in enumerate(program.chain):
        writer.source = call.source
        try:
            refs.update(_rewritten(writer, program, call, refs, read))
        except WgtorchError as error:
            source = call.source or Source()
            refusals.append(Refusal(call.name, str(error), source.module, source.line))
            for index in program.writes(call):
                tensor = program.tensor(index)
                refs[index] = builder.input(
                    f"refused {position} {index}", tensor.shape, tensor.dtype
                )
    if refusals:
        advice = "Leave out opset='base' to export these for wgtorch's own runtime."
        raise refuse(refusals, "the base operator set cannot express the model", advice)

    outputs: dict[str, Ref] = {}
    for name, index in zip(program.output_names, program.output_ids, strict=True):
        result, writer.source = refs[index], Source()
        # The engine reads each output from a buffer that a call wrote for it alone.
        shared = result in outputs.values() or result in map(refs.get, program.input_ids)
        if shared or writer.data(result) is not None:
            result = writer.call("aten.clone.default", result)
        outputs[name] = result
    # The engine opens only version 1. It reads no metadata, so it can misread none.
    mark = {"opset": "base"} if version_of(program) == "3" else {}
    built = builder.build(
        outputs, structure=program.structure, metadata={**program.metadata, **mark}
    )
    built = _with_narrow_indices(_with_exact_sources(built, program, refs))
    return plan_memory(remove_dead_code(built))


def _rewritten(
    writer: Writer, program: Program, call: Call, refs: Mapping[int, Ref], read: set[int]
) -> dict[int, Ref]:
    written = program.writes(call)
    writer.shape = program.tensor(written[0]).shape
    result = writer.call(call.name, *program.arguments(call, refs))
    pairs = zip(written, result if isinstance(result, tuple) else (result,), strict=False)
    results = {index: ref for index, ref in pairs if ref is not None}
    for index in read.intersection(written):
        wanted, got = program.tensor(index), results.get(index)
        require(wanted.dtype in FLOATS, f"the base set has no {wanted.dtype} tensors")
        require(got is not None and got.shape == wanted.shape, "not with these arguments")
    return results


def _with_narrow_indices(program: Program) -> Program:
    """The engine wants max-pool's indices to be int32, although nothing reads them."""
    values = list(program.values)
    for call in program.chain:
        if call.name == images.MAX_POOL:
            _, indices = program.writes(call)
            values[indices] = replace(program.tensor(indices), dtype="int32")
    return replace(program, values=tuple(values))


def _with_exact_sources(built: Program, original: Program, refs: Mapping[int, Ref]) -> Program:
    """Leave graph nodes only on the calls whose whole result is the node's value."""
    exact = {
        (call.source, tuple(refs[index].index for index in original.writes(call) if index in refs))
        for call in original.chain
        # Without its empty pieces, a split's results are no longer the node's.
        if "split" not in call.name or refs.keys() >= {*original.writes(call)}
    }
    chain = [
        call
        if call.source is None or (call.source, built.writes(call)) in exact
        else replace(call, source=replace(call.source, nodes=()))
        for call in built.chain
    ]
    return replace(built, chain=tuple(chain))
