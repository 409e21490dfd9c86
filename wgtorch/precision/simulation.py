"""Runs a program in eager torch with chosen tensors rounded to float16, and prices each rounding.

Every chosen tensor is rounded, although the runtime never rounds one that it fuses away, so the
error found here is on the high side.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import torch

from wgtorch.precision.half_sums import summed_in_half
from wgtorch.program.generation import starts_a_text
from wgtorch.program.model import Program
from wgtorch.program.state import initial_state, opened
from wgtorch.reference.distance import distance
from wgtorch.reference.evaluation import apply, blaming, to_torch
from wgtorch.reference.flow import Array, Flow
from wgtorch.reference.traits import aten_name

Sample = Sequence[Array]
Visitor = Callable[[int, torch.Tensor], torch.Tensor]
Listener = Callable[[torch.Tensor], None]
_ELEMENTS_AT_ONCE = 2**22
"""A vocabulary's table takes a gigabyte, and so would each step of arithmetic on all of it."""


def run(flow: Flow, sample: Sample, visit: Visitor, half_sums: bool = False) -> list[torch.Tensor]:
    """The outputs, when each float tensor is replaced by what `visit` makes of it."""
    (read,) = deque(steps(flow, sample, visit, half_sums), maxlen=1)
    return [read(index) for index in flow.program.output_ids]


def steps(
    flow: Flow, sample: Sample, visit: Visitor, half_sums: bool = False
) -> Iterator[Callable[[int], torch.Tensor]]:
    """Pauses before each call and after the last, with a function that reads the live tensors.

    A constant is widened and visited each time that it is read, so no copy of the weights is held.
    """
    flow = flow.at(sample)
    program = flow.program

    def visited(index: int, tensor: torch.Tensor) -> torch.Tensor:
        return visit(index, tensor) if tensor.is_floating_point() and tensor.numel() else tensor

    def read(index: int) -> torch.Tensor:
        return live[index] if index in live else visited(index, to_torch(flow.constants[index]))

    live = {i: visited(i, to_torch(array)) for i, array in zip(flow.inputs, sample, strict=True)}
    for position, call in enumerate(program.chain):
        yield read
        written = program.writes(call)
        arguments = program.arguments(call, {index: read(index) for index in program.reads(call)})
        if "batch_norm" in aten_name(call):  # Autograd refuses to differentiate by the statistics.
            arguments[1:] = [a.detach() if torch.is_tensor(a) else a for a in arguments[1:]]
        with blaming(program, position):
            dtype = program.tensor(written[0]).dtype if written else None
            summed = summed_in_half(call.name, arguments) if half_sums else None
            results = apply(call.name, arguments, dtype) if summed is None else [summed]
        live.update((i, visited(i, result)) for i, result in zip(written, results, strict=True))
        for index in flow.expiring[position]:
            del live[index]
    yield read


def in_a_row(program: Program, samples: Sequence[Sample]) -> Iterator[list[Array]]:
    """Inputs for `opened(program)`: each sample, and the state that those before it leave."""
    flow, initial = Flow(opened(program)), [a.copy() for a in initial_state(program).values()]
    inputs: list[Array] = []
    for sample in samples:
        state = initial
        if initial and inputs and not starts_a_text(program, sample):
            results = run(flow, inputs, lambda index, tensor: tensor)
            state = [result.numpy() for result in results[len(program.output_ids) :]]
        yield (inputs := [*sample, *state])


def rounding_error(
    flow: Flow,
    samples: Sequence[Sample],
    expected: Sequence[Sample],
    half: Collection[int],
    half_sums: bool = False,
) -> list[float]:
    """For each sample, the largest relative L2 error among the float outputs."""

    def store(index: int, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.half().float() if index in half else tensor

    errors = []
    for sample, outputs in zip(samples, expected, strict=True):
        pairs = zip(run(flow, sample, store, half_sums), outputs, strict=True)
        gaps = [distance(a.numpy(), e).relative for a, e in pairs if a.is_floating_point()]
        errors.append(max(gaps, default=0.0))
    return errors


def sensitivities(flow: Flow, sample: Sample, half: Collection[int]) -> Mapping[int, float]:
    """Each tensor's share of the squared relative error of the outputs, if it is rounded.

    Rounding errors are small and independent, so their effects add in quadrature, and one
    backward pass from a random direction measures them all.
    """
    shares: dict[int, float] = defaultdict(float)

    def watch(index: int, tensor: torch.Tensor) -> Listener | None:
        values = tensor.detach()

        def record(gradient: torch.Tensor) -> None:
            count = 1 + values.numel() // _ELEMENTS_AT_ONCE
            pieces = (t.chunk(count) if t.dim() else [t] for t in (gradient, values))
            for slope, part in zip(*pieces, strict=True):
                effect = slope * (part.half().float() - part).nan_to_num(0, 0, 0)
                shares[index] += float(effect.norm()) ** 2

        return record if index in half else None

    if not pull_back(flow, sample, watch):  # The caller has coarser means.
        return {}
    return {index: share for index, share in shares.items() if math.isfinite(share)}


def pull_back(
    flow: Flow, sample: Sample, watch: Callable[[int, torch.Tensor], Listener | None]
) -> Sample | None:
    """Give each tensor's listener the gradient of a random direction in the outputs.

    It returns the outputs, or None if an operator has no derivative.
    """

    def visit(index: int, tensor: torch.Tensor) -> torch.Tensor:
        if (listener := watch(index, tensor)) is None:
            return tensor

        def hook(gradient: torch.Tensor) -> torch.Tensor:
            gradient = gradient.nan_to_num(0, 0, 0)  # A mask's infinities must not spread.
            listener(gradient)
            return gradient

        watched = tensor.view_as(tensor) if tensor.requires_grad else tensor.detach()
        if not watched.requires_grad:  # A weight's gradient is dropped as soon as it is measured.
            watched.requires_grad_().register_post_accumulate_grad_hook(_drop_gradient)  # type: ignore[no-untyped-call]
        watched.register_hook(hook)  # type: ignore[no-untyped-call]
        return watched

    generator = torch.Generator().manual_seed(0)
    with torch.inference_mode(False), torch.enable_grad():
        results = run(flow, sample, visit)
        outputs = [output for output in results if output.requires_grad]
        directions = [
            torch.randn(output.shape, generator=generator) / _norm(output) for output in outputs
        ]
        try:
            torch.autograd.backward(outputs, directions)
        except RuntimeError:
            return None
    return [result.detach().numpy() for result in results]


def _drop_gradient(leaf: torch.Tensor) -> None:
    leaf.grad = None


def _norm(tensor: torch.Tensor) -> float:
    return float(tensor.detach().nan_to_num(0, 0, 0).double().norm()) or 1.0
