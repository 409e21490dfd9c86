"""The graph of ExecuTorch's XNNPACK delegate, as a torch module.

A quantised tensor is held as the floats that its levels stand for, and is rounded to those levels
wherever XNNPACK would write it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from executorch.backends.xnnpack.serialization.xnnpack_graph_serialize import XNNHeader

from wgtorch.errors import WgtorchError, require
from wgtorch.exporter.custom_ops.quantize_dequantize import Affine, along, fitted, quantized
from wgtorch.exporter.sources.executorch import xnnpack_nodes
from wgtorch.exporter.sources.executorch.flatbuffer import Schema, constant_bytes
from wgtorch.exporter.sources.executorch.quantized import INT8, nibbles, weight
from wgtorch.exporter.sources.executorch.replay import Slot, read_tensor
from wgtorch.exporter.sources.executorch.xnnpack_nodes import Held
from wgtorch.program.messages import located

_NONE = 2**32 - 1
_STORED = {
    **{"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16},
    **dict.fromkeys(["qint8", "qcint8", "qdint8"], torch.int8),
    **dict.fromkeys(["qint32", "qcint32"], torch.int32),
    **dict.fromkeys(["qcint4", "qbint4"], torch.uint8),
}
_TINY = torch.finfo(torch.float32).smallest_normal


@dataclass(frozen=True, eq=False)
class _Value:
    """`rounding` is the file's record of its quantisation. A constant has `data`."""

    shape: tuple[int, ...]
    port: int
    rounding: Any = None
    data: torch.Tensor | None = None
    scales: torch.Tensor | None = None

    def constant(self) -> torch.Tensor:
        assert self.data is not None
        if self.scales is None:
            return self.data
        levels = self.data
        if levels.dtype == torch.uint8:
            levels = nibbles(levels)[:, : self.shape[-1]]
        zero = getattr(self.rounding, "zero_point", 0)
        return weight(levels, self.scales, torch.full(self.scales.shape, zero) if zero else None)

    def levels(self, x: torch.Tensor) -> Affine:
        return quantized(x, self.rounding.scale, self.rounding.zero_point, *INT8)

    def rounded(self, held: Held) -> Held:
        if self.rounding.kind == "PerTensorQuant":
            return Held(self.levels(held.tensor).floats(), held.axes)
        require(
            self.rounding.kind == "PerTokenDynamicQuant", "a result has a scale for each channel"
        )
        x = held.plain()
        ranges = fitted(x, range(-self.rounding.num_nonbatch_dims, 0), *INT8, _TINY)
        return Held.of(quantized(x, *ranges, *INT8).floats())


class XnnpackDelegate(torch.nn.Module):
    """`ports` are the tensors of the call that runs it: its inputs, and then its outputs."""

    def __init__(
        self, payload: bytes, named_data: Mapping[str, bytes], ports: Sequence[Slot]
    ) -> None:
        super().__init__()
        header = XNNHeader.from_bytes(payload[: XNNHeader.EXPECTED_LENGTH])
        flatbuffer = payload[header.flatbuffer_offset :][: header.flatbuffer_size]
        graph, inline = (
            Schema.of("xnnpack").read(flatbuffer),
            payload[header.constant_data_offset :],
        )
        constants = [
            constant_bytes(each.named_key, each.offset, each.size, inline, named_data)
            for each in graph.constant_data
        ]
        values = dict(_value(each.xvalue_union, constants) for each in graph.xvalues)
        unknown = {n.xnode_union.kind for n in graph.xnodes} - xnnpack_nodes.NODES.keys()
        require(
            not unknown,
            f"XNNPACK's {', '.join(sorted(unknown))} cannot be exported. Export the module itself "
            "with wgtorch.export",
        )
        self._values, self._nodes, self._ports = values, graph.xnodes, tuple(ports)
        self._inputs: list[int] = graph.input_ids
        self._outputs = {values[index].port: index for index in graph.output_ids}
        self.input_count = len(ports) - len(self._outputs)
        in_order = sorted(self._outputs) == list(range(self.input_count, len(ports)))
        require(in_order, "the delegate's outputs are not those of the call that runs it")

    def forward(self, *given: torch.Tensor) -> list[torch.Tensor]:
        live = {index: self._taken(self._values[index], given) for index in self._inputs}
        for position, node in enumerate(self._nodes):
            with located(f"node {position} ({node.xnode_union.kind})"):
                try:
                    self._run(node.xnode_union, node.output_min_max, live)
                except WgtorchError:
                    raise
                except Exception as error:
                    raise WgtorchError(f"invalid arguments: {str(error)[:300]}") from error
        outputs = sorted(self._outputs.items())
        return [self._given(self._values[index], live[index]) for _, index in outputs]

    def _run(self, node: Any, bounds: Any, live: dict[int, Held]) -> None:
        ids = {key: index for key, index in vars(node).items() if key.endswith("_id")}
        written = ids.pop("output_id")
        result, read = self._values[written], [index for index in ids.values() if index != _NONE]
        read = read[: xnnpack_nodes.OPERANDS.get(node.kind)]
        for index in set(read) - live.keys():
            require(self._values[index].data is not None, f"nothing writes its operand {index}")
            live[index] = Held.of(self._values[index].constant())
        held = xnnpack_nodes.run(node, [live[index] for index in read], result.shape)
        if bounds and (bounds.output_min, bounds.output_max) != (-math.inf, math.inf):
            low, high = (b if math.isfinite(b) else None for b in vars(bounds).values())
            held = Held(held.tensor.clamp(low, high), held.axes)
        same = all(self._values[index].rounding == result.rounding for index in read)
        if result.rounding and not (same and not bounds and node.kind in xnnpack_nodes.MOVES):
            held = result.rounded(held)
        require(
            held.shape == result.shape, f"it gives {list(held.shape)}, not {list(result.shape)}"
        )
        live[written] = held

    def _taken(self, value: _Value, given: Sequence[torch.Tensor]) -> Held:
        """XNNPACK sees a tensor as it lies in memory."""
        tensor, port = given[value.port], self._ports[value.port]
        require(tensor.is_floating_point() != bool(value.rounding), "an input has the wrong dtype")
        if value.rounding:
            tensor = Affine(tensor, value.rounding.scale, value.rounding.zero_point).floats()
        held = Held(tensor, port.order or ())
        return held if held.shape == value.shape else Held.of(held.plain().reshape(value.shape))

    def _given(self, value: _Value, held: Held) -> torch.Tensor:
        port = self._ports[value.port]
        order = port.order or ()
        if held.shape != (shape := tuple(port.shape[axis] for axis in order)):
            held = Held.of(held.plain().reshape(shape))
        tensor = held.lying_as(order)
        return value.levels(tensor).levels.to(port.dtype) if value.rounding else tensor


def _value(record: Any, constants: Sequence[bytes]) -> tuple[int, _Value]:
    tensor, rounding = (
        getattr(record, "tensor_value", record),
        getattr(record, "quant_params", None),
    )
    shape, kind = tuple(tensor.dims), tensor.datatype.removeprefix("xnn_datatype_")
    require(
        kind in _STORED, f"the delegate has a tensor of the type {kind}, which is not supported"
    )
    Slot(shape, _STORED[kind])
    if not tensor.constant_buffer_idx:
        return tensor.id_out, _Value(shape, tensor.external_id, rounding)
    stored = (shape[0], (shape[1] + 1) // 2) if kind.endswith("int4") else shape
    data = read_tensor(constants[tensor.constant_buffer_idx], stored, _STORED[kind])
    scales = _scales(rounding, data, shape, constants) if rounding else None
    return tensor.id_out, _Value(shape, tensor.external_id, rounding, data, scales)


def _scales(
    rounding: Any, data: torch.Tensor, shape: Sequence[int], constants: Sequence[bytes]
) -> torch.Tensor:
    """Of the tensor's rank. Those of groups are bfloat16."""
    if rounding.kind == "PerTensorQuant":
        return torch.full([1] * len(shape), rounding.scale)
    grouped = rounding.kind == "PerChannelGroupQuant"
    scales = torch.tensor(rounding.scale)
    if rounding.scale_buffer_idx:
        dtype = torch.bfloat16 if grouped else torch.float32
        scales = read_tensor(constants[rounding.scale_buffer_idx], [rounding.num_scales], dtype)
    return scales.reshape(shape[0], -1) if grouped else along(data, rounding.channel_dim, scales)[0]
