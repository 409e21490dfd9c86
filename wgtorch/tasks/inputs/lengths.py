"""The lengths that the axes of an input can have."""

from __future__ import annotations

from wgtorch.ops.core.sizes import symbols_of, value_at


def example(shape: tuple[int, ...]) -> tuple[int, ...]:
    point = {symbol.name: symbol.example for symbol in symbols_of(*shape)}
    return tuple(value_at(length, point) for length in shape)


def lengths_of(shape: tuple[int, ...]) -> list[range]:
    """Those that each axis can have. Axes that depend on each other keep the example's."""
    ranges = []
    for axis, (length, usual) in enumerate(zip(shape, example(shape), strict=True)):
        own, others = list(symbols_of(length)), symbols_of(*shape[:axis], *shape[axis + 1 :])
        if len(own) != 1 or own[0] in others:
            ranges.append(range(usual, usual + 1))
            continue
        name, low, high = own[0].name, own[0].min, own[0].max
        least, second, most = (value_at(length, {name: n}) for n in (low, low + 1, high))
        ranges.append(range(least, most + 1, second - least))
    return ranges


def holding(lengths: range, count: int) -> int:
    """The shortest that has room for `count`, or else the longest."""
    steps = max(-((lengths.start - count) // lengths.step), 0)
    return lengths[min(steps, len(lengths) - 1)]
