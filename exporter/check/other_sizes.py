"""The sizes at which a graph must be compared with its module, and what rules a range out."""

from __future__ import annotations

from wgtorch.exporter.fx.refusals import RangeError
from wgtorch.exporter.shapes.ranges import SHARE, fixed_size
from wgtorch.exporter.shapes.symbols import Guard, Symbols
from wgtorch.ops.core.sizes import describe, symbols_of
from wgtorch.program.sizing import odd_sizes

_NARROW = "Narrow the range, or make the axis a multiple, as in 8 * Dim('blocks')."


def doubtful_sizes(
    symbols: Symbols, *, testable: bool, ones: bool
) -> list[tuple[dict[str, int], Guard]]:
    """Sizes at which an assumption of the trace fails, although the graph may still be right.

    An assumption that only a run of the module could clear is refused, unless it is `testable`.
    Without `ones`, an assumption that a length is not 1 is taken on trust.
    """
    usual = {symbol.name: symbol.example for symbol in symbols.sizes}
    doubts: list[tuple[dict[str, int], Guard]] = []
    for guard, point in symbols.broken(symbols.guards()):
        varied = symbols_of(*(symbols.bound[each] for each in guard.expression.free_symbols))
        if guard.fixes_a_length:
            raise fixed_size(varied[0].name, symbols, guard)
        if guard.excludes_one and not ones:
            continue
        if not guard.excludes_one and (guard.is_branch or not testable):
            raise outside(symbols, guard, point)
        ends = [usual | point | {s.name: end} for s in varied for end in (s.min, s.max)]
        furthest = [end for end in ends if not guard.excludes_one and not symbols.holds(guard, end)]
        if all(symbols.holds(guard, known) for known, _ in doubts):
            doubts += [(usual | point, guard), *((end, guard) for end in furthest[:1])]
    return doubts


def outside(symbols: Symbols, guard: Guard, point: dict[str, int], how: str = "") -> RangeError:
    at = f"\n  at {guard.place.quote}" if guard.place.quote else ""
    what = "branches on a size" if guard.is_branch else "does not suit every size in the range"
    several = len(guard.expression.free_symbols) > 1
    return RangeError(
        f"the model {what}: the trace assumes {symbols.describe(guard)}, "
        f"which is false at {describe(point)}{at}{how}",
        SHARE if guard.ties_lengths and several else _NARROW,
        list(point),
    )


def other_sizes(symbols: Symbols) -> list[dict[str, int]]:
    """A second size, which shows a length that the trace froze, and the smallest."""
    smallest = {symbol.name: symbol.min for symbol in symbols.sizes}
    return [odd_sizes(symbols.sizes), smallest] if symbols.sizes else []
