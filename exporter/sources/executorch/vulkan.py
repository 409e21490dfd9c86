"""Reading the graph of ExecuTorch's Vulkan and WebGPU delegate."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from executorch.backends.vulkan.serialization.vulkan_graph_serialize import VulkanDelegateHeader

from wgtorch.errors import require
from wgtorch.exporter.sources.executorch.flatbuffer import Schema, constant_bytes
from wgtorch.exporter.sources.executorch.replay import Items, Slot, read_tensor


@dataclass(frozen=True)
class DelegateGraph:
    values: Sequence[Any]
    calls: Sequence[tuple[str, Sequence[int]]]
    inputs: Sequence[int]
    outputs: Sequence[int]


def read_delegate(payload: bytes, named_data: Mapping[str, bytes]) -> DelegateGraph:
    header = VulkanDelegateHeader.from_bytes(payload[: VulkanDelegateHeader.EXPECTED_LENGTH])
    graph = Schema.of("vulkan").read(payload[header.flatbuffer_offset :][: header.flatbuffer_size])
    inline = payload[header.bytes_offset :]
    constants = [
        constant_bytes(each.named_key, each.offset, each.length, inline, named_data)
        for each in graph.constants
    ]
    return DelegateGraph(
        values=[_value(each.value, constants) for each in graph.values],
        calls=[(call.name, call.args) for call in graph.chain],
        inputs=graph.input_ids,
        outputs=graph.output_ids,
    )


def _value(value: Any, constants: Sequence[bytes]) -> Any:
    match value.kind:
        case "Int" | "Double" | "Bool" | "String":
            return getattr(value, f"{value.kind.lower()}_val")
        case "IntList" | "DoubleList" | "BoolList":
            return value.items
        case "ValueList":
            return Items(tuple(value.items))
        case "VkTensor":
            return _tensor(value, constants)
    require(value.kind == "Null", "the delegate has dynamic shapes. Export again with fixed ones")
    return None


def _tensor(tensor: Any, constants: Sequence[bytes]) -> Slot:
    shape, constant = tuple(tensor.dims), tensor.constant_id
    stored = getattr(torch, tensor.datatype.lower(), None)
    require(stored, f"the delegate has a tensor of the unknown dtype {tensor.datatype}")
    require(constant < len(constants), f"the delegate has no constant {constant}")
    assert stored is not None
    data = read_tensor(constants[constant], shape, stored) if constant >= 0 else None
    # Delegates narrow int64 to int32, which torch's indexing operators would refuse.
    if stored == torch.int32:
        return Slot(shape, torch.int64, data if data is None else data.long())
    return Slot(shape, stored, data)
