"""Other inputs than the examples, which the module is likely to accept."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

Inputs = Sequence[torch.Tensor]


def variations(examples: Inputs) -> Iterator[Inputs]:
    """Inputs of the examples' shapes, the boldest first."""
    generator = torch.Generator().manual_seed(0)
    # A float may become an index, and on a GPU one out of range spoils the whole process.
    if all(example.is_cpu for example in examples):
        yield [_varied(example, generator, bold=True) for example in examples]
    mild = [_varied(example, generator, bold=False) for example in examples]
    yield mild
    yield [new if old.is_floating_point() else old for new, old in zip(mild, examples, strict=True)]
    yield [rolled(old) if old.is_floating_point() else old for old in examples]


def rolled(values: torch.Tensor) -> torch.Tensor:
    return values.flatten().roll(1).reshape(values.shape)


def _varied(example: torch.Tensor, generator: torch.Generator, *, bold: bool) -> torch.Tensor:
    if example.numel() == 0 or example.is_complex():
        return example
    values = example.cpu().to(torch.float64 if example.is_floating_point() else torch.int64)
    low, high = values.min(), values.max()
    if low != high and _is_mask(values, low, high):
        return example  # Its pattern has a meaning, such as padding on the right.
    if example.is_floating_point():
        return _floats(values, generator, bold=bold).to(example)
    if low == high:
        return _padded(example) if example.dtype == torch.bool or high > 0 else example
    if (values.diff() >= 0).all():
        return example  # Positions, offsets and boundaries have to stay in order.
    return rolled(values).to(example)


def _is_mask(values: torch.Tensor, low: torch.Tensor, high: torch.Tensor) -> bool:
    binary = low == 0 and high == 1
    additive = values.is_floating_point() and low <= -1e4 and high == 0
    return bool((binary or additive) and ((values == low) | (values == high)).all())


def _floats(values: torch.Tensor, generator: torch.Generator, *, bold: bool) -> torch.Tensor:
    """Bold ones have both signs and twice the size. The others stay in the example's range."""
    ordinary = values[values.isfinite() & (values != 0)]
    if bold:
        size = ordinary.abs().median() if len(ordinary) else 1
        drawn = 3 * size * torch.randn(values.shape, generator=generator, device="cpu").double()
    else:
        share = torch.rand(values.shape, generator=generator, device="cpu").double()
        other = rolled(values)
        if (values == other).all():  # A constant has no range: go towards zero, or up from it.
            other = values / 2 if len(ordinary) else values + 1
        drawn = values.lerp(other, share)
    return drawn.where(values.isfinite() & drawn.isfinite(), values)


def _padded(constant: torch.Tensor) -> torch.Tensor:
    """Another value in the last quarter of each row. Ones become a mask, and indices stay valid."""
    result = constant.clone()
    if constant.dim() and constant.shape[-1] > 1:
        tail = result[..., -max(1, constant.shape[-1] // 4) :]
        tail.copy_(~tail if constant.dtype == torch.bool else tail.long() - 1)
    return result
