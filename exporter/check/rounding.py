"""Whether a graph's results differ from the expected ones by more than rounding explains.

Each element is judged alone. One that is not plainly close is excused only if it moves about as
far when the graph itself is rounded differently: so are cancellation, ties and half precision
told from faults, with no tolerance to choose for a model.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from wgtorch.exporter.fx.evaluation import evaluate
from wgtorch.exporter.rewrite.aten_graph import Capture
from wgtorch.exporter.sources.capture import graph_outputs
from wgtorch.exporter.trace.products import Products

aten = torch.ops.aten

_RELATIVE = 2e-5
_ABSOLUTE = 1e-4
"""As a share of a small element of the same tensor."""
_BITS = {torch.float16: 10, torch.bfloat16: 7}
_MOST_BITS = 17
"""Fewer than each dtype has: a kernel rounds many times, and this rounds once."""
_PAIRS_OF_RUNS = 8
_MARGIN = 2
_UNSTABLE_SORTS: dict[Any, int] = {aten.topk.default: 2, aten.sort.default: 1}
"""Each may put equal elements in any order. The number is the position of `dim`."""


@dataclass(frozen=True)
class Trial:
    """What a module gave for one set of inputs, and what it computed in."""

    inputs: Sequence[torch.Tensor]
    outputs: Mapping[str, torch.Tensor]
    dtypes: frozenset[torch.dtype] = frozenset()
    off_cpu: bool = False
    steps: int = 1
    """How often it ran on them in a row. The outputs are the last run's."""
    products: Products = field(default_factory=Products)


def differences(captured: Capture, trial: Trial) -> dict[str, str]:
    """How each output that both have differs, for those that do, in the trial's order."""
    actual = graph_outputs(captured, trial.inputs, trial.products.evaluate, trial.steps)
    expected = {name: value for name, value in trial.outputs.items() if name in actual}
    found, gaps = {}, {}
    for name, wanted in expected.items():
        if wanted.shape != actual[name].shape:
            shapes = f"{list(actual[name].shape)}, and the module's has {list(wanted.shape)}"
            found[name] = f"has the shape {shapes}"
        elif (gap := _beyond_tolerance(actual[name], wanted)).any():
            gaps[name] = gap

    others = _rounded_otherwise(captured, trial)
    while gaps and (other := next(others, None)) is not None:
        for name, gap in list(gaps.items()):
            moved = _distance(other[name], actual[name])
            # An index that can change at all can change to any other.
            excused = _MARGIN * moved >= gap if other[name].is_floating_point() else moved > 0
            if not gap.masked_fill_(excused, 0).any():
                del gaps[name]
    found.update({name: _worst(gap, actual[name], expected[name]) for name, gap in gaps.items()})
    return {name: found[name] for name in expected if name in found}


def are_close(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> bool:
    """Plainly so, with no excuse for ill conditioning."""
    return [t.shape for t in first] == [t.shape for t in second] and not any(
        _beyond_tolerance(*pair).any() for pair in zip(first, second, strict=True)
    )


def _distance(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Zero between two NaNs or equal infinities, and infinite between one and anything else."""
    first, second = first.double(), second.double()
    same = (first == second) | (first.isnan() & second.isnan())
    return (first - second).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)


def _beyond_tolerance(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    if actual.dtype == expected.dtype and torch.equal(actual, expected):
        return torch.zeros((), device="cpu")
    distance = _distance(actual, expected)
    if not expected.is_floating_point():
        return distance
    size = expected.double().abs().nan_to_num(0, 0)
    # The largest say nothing about the rest: they may be a mask's -1e9, and most of the tensor.
    small = size[(distance > 0) & (size < size.max() / 16)]
    floor = _ABSOLUTE * small.median() if len(small) else 0
    return (distance - _RELATIVE * size - floor).clamp(min=0)


def _worst(gap: torch.Tensor, actual: torch.Tensor, expected: torch.Tensor) -> str:
    at = tuple(int(index) for index in torch.unravel_index(gap.argmax(), gap.shape))
    return (
        f"differs in {int(gap.count_nonzero())} of {gap.numel()} elements: at {list(at)} the "
        f"module gives {expected[at].item():.7g}, and the graph {actual[at].item():.7g}"
    )


def _rounded_otherwise(captured: Capture, trial: Trial) -> Iterator[dict[str, torch.Tensor]]:
    traced = {dtype for node in captured.graph.nodes for dtype in _dtypes(node)}
    if traced & _BITS.keys():
        yield graph_outputs(captured, trial.inputs, _as_traced, trial.steps)
    # Autocast leaves no mark on some graphs, and a GPU may use TF32, which has float16's bits.
    unmarked = (trial.dtypes - traced) | ({torch.float16} if trial.off_cpu else set())
    bits = min((_BITS.get(dtype, _MOST_BITS) for dtype in unmarked), default=_MOST_BITS)
    for seed in range(_PAIRS_OF_RUNS):
        # Opposite errors, so that one run of the two tips a near tie.
        for opposite in (False, True):
            rounding = _RandomRounding(seed, opposite, bits)
            inputs = [rounding.rounded(x.cpu(), x.dtype) for x in trial.inputs]
            yield graph_outputs(captured, inputs, rounding.evaluate, trial.steps)


def _dtypes(node: Node) -> list[Any]:
    traced = node.meta.get("val")
    results = traced if isinstance(traced, list | tuple) else [traced]
    return [getattr(result, "dtype", None) for result in results]


def _map_floats(node: Node, value: Any, function: Callable[[torch.Tensor, Any], Any]) -> Any:
    def apply(item: Any, dtype: Any) -> Any:
        is_float = isinstance(item, torch.Tensor) and item.is_floating_point()
        return function(item, dtype) if is_float and dtype is not None else item

    if isinstance(value, list | tuple):
        return list(map(apply, value, _dtypes(node)))
    return apply(value, _dtypes(node)[0])


def _as_traced(node: Node, value_of: Callable[[Node], Any]) -> Any:
    """With the overflow and underflow of the dtype that the module computes this node in."""
    return _map_floats(node, evaluate(node, value_of), lambda x, dtype: x.to(dtype).to(x.dtype))


class _RandomRounding:
    """Rounds every result up or down to fewer bits. Exact values, as in masks, stay exact."""

    def __init__(self, seed: int, opposite: bool, bits: int) -> None:
        self._generator = torch.Generator().manual_seed(seed)
        self._opposite, self._bits = opposite, bits

    def rounded(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor
        scale = 2.0 ** min(self._bits, _BITS.get(dtype, _MOST_BITS))
        fraction, exponent = torch.frexp(tensor)
        upwards = torch.rand(tensor.shape, generator=self._generator, device="cpu") < 0.5
        steps = fraction * scale
        steps = torch.where(upwards ^ self._opposite, steps.ceil(), steps.floor())
        result = torch.ldexp(steps / scale, exponent).to(tensor.dtype)
        return result.where(result.isfinite(), tensor)

    def evaluate(self, node: Node, value_of: Callable[[Node], Any]) -> Any:
        compute = self._shuffled_sort if node.target in _UNSTABLE_SORTS else evaluate
        return _map_floats(node, compute(node, value_of), self.rounded)

    def _shuffled_sort(self, node: Node, value_of: Callable[[Node], Any]) -> Any:
        source, position = node.all_input_nodes[0], _UNSTABLE_SORTS[node.target]
        dim: Any = node.args[position] if node.args[position:] else node.kwargs.get("dim", -1)
        tensor = value_of(source)
        if tensor.dim() == 0:
            return evaluate(node, value_of)
        order = torch.randperm(tensor.shape[dim], generator=self._generator, device="cpu")
        order = order.flip(0) if self._opposite else order
        shuffled = tensor.index_select(dim, order)
        values, indices = evaluate(node, lambda n: shuffled if n is source else value_of(n))
        return values, order[indices]
