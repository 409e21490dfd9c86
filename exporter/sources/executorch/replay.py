"""A chain of calls read from an ExecuTorch file, as a torch module.

As a module it is exported like any other, so its calls get torch's own argument checks,
decompositions and shapes, and its delegates and portable operators become one graph.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from wgtorch.errors import WgtorchError, require
from wgtorch.exporter.fx.arguments import dtype_name
from wgtorch.exporter.fx.evaluation import working_copy, working_dtype
from wgtorch.program.inference import check_type
from wgtorch.program.messages import brief, located


@dataclass(frozen=True, eq=False)
class Slot:
    """A tensor as the file declares it. A constant has `data`.

    `place` is where the file's memory plan puts it. A reshape is not a call there, but another
    tensor in the same place. `order` lists its axes as they lie in memory, if that is stated.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    data: torch.Tensor | None = None
    place: tuple[int, int] | None = None
    order: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        check_type(self.shape, dtype_name(self.dtype))


@dataclass(frozen=True)
class Items:
    """A list of other values, by index. None is a gap."""

    indices: tuple[int | None, ...]


@dataclass(frozen=True)
class Step:
    """`function(**arguments)`, or `function(*arguments)`, whose results define `results`."""

    name: str
    function: Callable[..., Any]
    arguments: Mapping[str, int] | Sequence[int]
    results: Sequence[int]


def read_tensor(data: bytes, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    size = torch.Size(Slot(tuple(shape), dtype).shape).numel() * dtype.itemsize
    require(len(data) >= size, f"a {list(shape)} weight needs {size} bytes, and has {len(data)}")
    if size == 0:
        return torch.empty(shape, dtype=working_dtype(dtype))
    return working_copy(torch.frombuffer(bytearray(data[:size]), dtype=dtype).view(list(shape)))


class Replay(torch.nn.Module):
    """`values` holds `Slot`s, `Items` and plain Python values, which the steps refer to."""

    def __init__(
        self,
        values: Sequence[Any],
        steps: Sequence[Step],
        inputs: Sequence[int],
        outputs: Sequence[int],
    ) -> None:
        super().__init__()
        self.values, self.steps = tuple(values), tuple(steps)
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        for position, step in enumerate(steps):
            if isinstance(step.function, torch.nn.Module):
                self.add_module(f"delegate_{position}", step.function)

    def entry(self, index: int) -> Any:
        require(0 <= index < len(self.values), f"value {index} does not exist")
        return self.values[index]

    def forward(self, *given: Any) -> list[Any]:
        live: dict[Any, Any] = {}
        self._define(self.inputs, given, live)
        for position, step in enumerate(self.steps):
            with located(f"call {position} ({brief(step.name)[1:-1]})"):
                self._define(step.results, self._run(step, live), live)
        return [self._read(index, live) for index in self.outputs]

    def _run(self, step: Step, live: Mapping[Any, Any]) -> Sequence[Any]:
        try:
            if isinstance(step.arguments, Mapping):
                named = {name: self._read(index, live) for name, index in step.arguments.items()}
                result = step.function(**named)
            else:
                result = step.function(*(self._read(index, live) for index in step.arguments))
        except WgtorchError:
            raise
        except Exception as error:
            raise WgtorchError(f"invalid arguments: {str(error)[:300]}") from error
        return result if isinstance(result, tuple | list) else [result]

    def _read(self, index: int, live: Mapping[Any, Any], *, nested: bool = False) -> Any:
        entry = self.entry(index)
        if isinstance(entry, Items):
            require(not nested, f"value {index} is a list inside a list")
            return [i if i is None else self._read(i, live, nested=True) for i in entry.indices]
        if not isinstance(entry, Slot):
            return entry
        if index not in live and entry.place in live:
            return live[entry.place].reshape(entry.shape)
        require(
            index in live or entry.data is not None,
            f"tensor {index} is read before anything writes it. If it is state kept between "
            "runs, export the model again with that state as an input and an output",
        )
        return live.get(index, entry.data)

    def _define(self, indices: Sequence[int], tensors: Sequence[Any], live: dict[Any, Any]) -> None:
        require(len(indices) == len(tensors), f"{len(tensors)} values came for {len(indices)}")
        for index, tensor in zip(indices, tensors, strict=True):
            slot = self.entry(index)
            both = isinstance(slot, Slot) and isinstance(tensor, torch.Tensor)
            require(both and slot.data is None, f"value {index} is not a tensor to be computed")
            require(index not in live, f"tensor {index} is written twice")
            # Batch norm's unused statistics are empty in torch, whatever the file says.
            same = tuple(tensor.shape) == slot.shape or (tensor.numel() == 0 and len(indices) > 1)
            require(same, f"tensor {index} is {list(tensor.shape)}, not {list(slot.shape)}")
            # A delegate holds int64 in 32 bits, so widths differ across its edge.
            if {tensor.dtype, slot.dtype} == {torch.int32, torch.int64}:
                tensor = tensor.to(slot.dtype)
            same = tensor.dtype == working_dtype(slot.dtype) or index != indices[0]
            require(same, f"tensor {index} is {tensor.dtype}, not {slot.dtype}")
            live[index] = tensor
            if slot.place is not None and tensor.numel():
                live[slot.place] = tensor
