"""Reading one method of an ExecuTorch `.pte` file as a torch module."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from executorch.exir import schema
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.exir.tensor import get_scalar_type

from wgtorch.errors import WgtorchError, require
from wgtorch.exporter.fx.internals import FakeTensorMode
from wgtorch.exporter.sources.executorch.replay import Items, Replay, Slot, Step, read_tensor
from wgtorch.exporter.sources.executorch.steps import make_step
from wgtorch.exporter.sources.executorch.vulkan import read_delegate
from wgtorch.exporter.sources.executorch.xnnpack import XnnpackDelegate
from wgtorch.program.messages import brief, located

_XNNPACK = "XnnpackBackend"
_OUR_DELEGATES = ("VulkanBackend", "WebGPUBackend", _XNNPACK)


class Method(torch.nn.Module):
    """A method of a `.pte` file. It takes that method's tensor inputs, in order."""

    def __init__(self, chain: Replay, result_layout: Any) -> None:
        super().__init__()
        self.chain, self.result_layout = chain, result_layout
        self.ports: list[Slot] = [chain.entry(index) for index in chain.inputs]

    def forward(self, *inputs: torch.Tensor) -> Any:
        results = iter(self.chain(*inputs))
        rebuilt = _rebuild(self.result_layout, results)
        require(not list(results), "the method has more outputs than its result holds")
        return rebuilt


def read_method(data: bytes, name: str | None) -> Method:
    """Whatever is wrong with the bytes is a `WgtorchError`, raised here."""
    require(
        not data.startswith(b"version https://git-lfs"), "it is a Git LFS pointer: git lfs pull"
    )
    require(data[4:6] == b"ET", "it is not an ExecuTorch program")
    require(data[4:8] == b"ET12", f"unknown ExecuTorch format {brief(data[4:8])}: expected ET12")
    try:
        method = _read(data, name)
        with FakeTensorMode(allow_non_fake_inputs=True):
            method(*(torch.empty(port.shape, dtype=_given_as(port)) for port in method.ports))
    except WgtorchError:
        raise
    except Exception as error:  # flatbuffers checks nothing: a bad offset fails wherever it lands.
        cause = f"{type(error).__name__}: {str(error)[:200]}"
        raise WgtorchError(f"it is cut short or damaged ({cause})") from error
    return method


def blank_inputs(method: Method) -> tuple[torch.Tensor, ...]:
    return tuple(torch.zeros(port.shape, dtype=_given_as(port)) for port in method.ports)


def refuse_foreign_delegates(names: Sequence[str]) -> None:
    foreign = ", ".join(brief(name)[1:-1] for name in sorted(set(names) - set(_OUR_DELEGATES)))
    require(
        not foreign,
        f"it is delegated to {foreign}, whose compiled graph cannot run on WebGPU. Export the "
        "module itself with wgtorch.export, or lower it again with no partitioner, "
        "XnnpackPartitioner or VulkanPartitioner.",
    )


def choose_method(names: Sequence[str], wanted: str | None) -> str:
    chosen = wanted or (names[0] if len(names) == 1 else "forward")
    require(chosen in names, f"there is no method {chosen!r}. Choose one of {brief(list(names))}.")
    return chosen


def _given_as(port: Slot) -> torch.dtype:
    return torch.float32 if port.dtype.is_floating_point else port.dtype


def _read(data: bytes, name: str | None) -> Method:
    file = deserialize_pte_binary(data)
    program, store = file.program, file.named_data
    named = {k: store.buffers[e.buffer_index] for k, e in store.pte_data.items()} if store else {}
    plans = {plan.name: plan for plan in program.execution_plan}
    plan = plans[choose_method(list(plans), name)]
    refuse_foreign_delegates([delegate.id for delegate in plan.delegates or ()])
    require(len(plan.chains) == 1, f"the method has {len(plan.chains)} chains, not one")

    values = []
    for index, value in enumerate(plan.values):
        with located(f"value {index}"):
            values.append(_value(value.val, program))
    steps: list[Step | None] = []
    unknown: dict[str, None] = {}

    def step(operator: str, args: Sequence[int], table: Sequence[Any]) -> Step | None:
        if (made := make_step(operator, args, table)) is None:
            unknown[brief(operator)[1:-1]] = None
        return made

    for position, instruction in enumerate(plan.chains[0].instructions or ()):
        with located(f"instruction {position}"):
            match instruction.instr_args:
                case schema.KernelCall(op_index=at, args=args):
                    operator = _item(plan.operators, at, "operator")
                    title = f"{operator.name.replace('::', '.')}.{operator.overload or 'default'}"
                    steps.append(step(title, args, values))
                case schema.DelegateCall(delegate_index=at, args=args):
                    delegate = _item(plan.delegates, at, "delegate")
                    blob = _item(program.backend_delegate_data, delegate.processed.index, "blob")
                    if delegate.id == _XNNPACK:
                        ports = [_item(values, index, "value") for index in args]
                        module = XnnpackDelegate(bytes(blob.data), named, ports)
                        count = module.input_count
                        steps.append(Step(delegate.id, module, args[:count], args[count:]))
                        continue
                    graph = read_delegate(bytes(blob.data), named)
                    inner = (step(title, ids, graph.values) for title, ids in graph.calls)
                    chain = Replay(
                        graph.values, [*filter(None, inner)], graph.inputs, graph.outputs
                    )
                    count = len(graph.inputs)
                    steps.append(Step(delegate.id, chain, args[:count], args[count:]))
                case schema.FreeCall():
                    pass
                case _:
                    raise WgtorchError(
                        "the method has control flow, and a program is one fixed chain of calls. "
                        "Compute both sides and choose with torch.where"
                    )
    require(
        not unknown,
        f"it has operators that cannot be exported: {', '.join(unknown)}. Export the module "
        "itself with wgtorch.export, or lower it again without them.",
    )
    inputs = [
        index for index in plan.inputs or () if isinstance(_item(values, index, "value"), Slot)
    ]
    chain = Replay(values, [*filter(None, steps)], inputs, plan.outputs or ())
    layout = plan.container_meta_type.encoded_out_str if plan.container_meta_type else ""
    return Method(chain, json.loads(layout)[1] if layout.startswith("[") else None)


def _item(items: Sequence[Any] | None, index: int, what: str) -> Any:
    require(items is not None and 0 <= index < len(items), f"{what} {index} does not exist")
    assert items is not None
    return items[index]


def _value(value: Any, program: schema.Program) -> Any:
    match value:
        case schema.Tensor():
            return _tensor(value, program)
        case schema.IntList() | schema.TensorList() | schema.OptionalTensorList():
            return Items(tuple(None if index == -1 else index for index in value.items or ()))
        case schema.DoubleList() | schema.BoolList():
            return list(value.items or ())
        case schema.Double():
            return float(value.double_val)
        case schema.Int():
            return value.int_val
        case schema.Bool():
            return value.bool_val
        case schema.String():
            return value.string_val
    return None


def _tensor(tensor: schema.Tensor, program: schema.Program) -> Slot:
    require(
        tensor.shape_dynamism == schema.TensorShapeDynamism.STATIC,
        "it has a dynamic shape, and a program's shapes are fixed. Export the model again "
        "without dynamic_shapes",
    )
    extra = tensor.extra_tensor_info
    require(
        extra is None or extra.location != schema.TensorDataLocation.EXTERNAL,
        "its data is in a separate .ptd file. Export the model again with external_constants=False",
    )
    shape, dtype = tuple(tensor.sizes or ()), get_scalar_type(tensor.scalar_type)
    order = tuple(tensor.dim_order or ())
    require(sorted(order) == list(range(len(shape))), f"{order} is not an order of dimensions")
    if (planned := tensor.allocation_info) is not None:
        return Slot(shape, dtype, place=(planned.memory_id, planned.memory_offset), order=order)
    if tensor.data_buffer_idx == 0:
        return Slot(shape, dtype, order=order)
    data = _item(program.constant_buffer, tensor.data_buffer_idx, "constant").storage
    stored = read_tensor(data, [shape[axis] for axis in order], dtype)
    axes = [order.index(axis) for axis in range(len(order))]
    return Slot(shape, dtype, stored.permute(axes), order=order)


def _rebuild(layout: Mapping[str, Any] | None, results: Iterator[Any]) -> Any:
    """Follow a serialised pytree. torch's own reader would import the modules that it names."""
    if layout is None:
        return tuple(results)
    if layout["type"] is None:
        return next(results)
    items = [_rebuild(child, results) for child in layout["children_spec"]]
    if layout["type"] in ("builtins.dict", "collections.OrderedDict"):
        return dict(zip(json.loads(layout["context"]), items, strict=True))
    return items if layout["type"] == "builtins.list" else tuple(items)
