"""The report of `wgtorch verify`, as a terminal shows it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rich.box import SIMPLE_HEAD
from rich.table import Table

from wgtorch.cli.console import console, plain, say

if TYPE_CHECKING:
    from wgtorch.verification.report import Report
    from wgtorch.verification.rows import Row

_FAILURES_SHOWN = 8
_LARGEST_SHOWN = 4


def print_report(report: Report, everything: bool) -> None:
    rows = report.rows if everything else _rows_that_matter(report)
    if rows:
        console.print(_table(rows, console.width))
    if len(rows) < len(report.rows):
        which = "largest own errors" if not report.failures else "first failures"
        at = f" at {report.where}" if report.where else ""
        legend = f"The {which}, of {len(report.rows)} calls{at}. --all prints every row."
        say(legend, "dim")
    say(f"Checked on {report.device}.", "dim")
    for output in report.shown_outputs:
        say(report.describe(output), "" if output.ok else "red")
    for other, line in zip(report.others, report.elsewhere, strict=True):
        say(line, "" if other.ok else "red")
    for note in report.notes:
        say(note, "yellow")
    colour = "red" if report.failed else "green" if report.ok else "yellow"
    say(report.verdict, f"bold {colour}")


def _rows_that_matter(report: Report) -> Sequence[Row]:
    if report.failures:
        return report.failures[:_FAILURES_SHOWN]
    ranked = sorted(report.rows, key=lambda row: -row.error.relative if row.error else 0)
    return sorted(ranked[:_LARGEST_SHOWN], key=lambda row: row.index)


def _table(rows: Sequence[Row], width: int) -> Table:
    """A narrow terminal gets the columns that say who is to blame."""

    def error(distance: Any, measure: str) -> str:
        return f"{getattr(distance, measure):.1e}" if distance else "fused"

    def cells(row: Row) -> dict[str, tuple[int, str]]:
        span = "" if row.minimum is None else f"{row.minimum:.3g} to {row.maximum:.3g}"
        return {
            "call": (0, str(row.index)),
            "operator": (0, row.short_op),
            "module": (0, row.place),
            "shape": (100, "x".join(map(str, row.shape))),
            "dtype": (110, row.dtype),
            "own max": (130, error(row.error, "largest")),
            "own L2": (0, error(row.error, "relative")),
            "so far max": (160, error(row.accumulated, "largest")),
            "so far L2": (0, error(row.accumulated, "relative")),
            "range": (140, span),
            "non-finite": (180, str(row.non_finite)),
            "near overflow": (180, str(row.near_overflow)),
            "result": (0, row.result),
        }

    table = Table(box=SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    shown = [name for name, (needed, _) in cells(rows[0]).items() if width >= needed]
    for name in shown:
        table.add_column(name, overflow="fold", no_wrap=name not in ("operator", "module"))
    for row in rows:
        texts = cells(row)
        table.add_row(*(plain(texts[name][1]) for name in shown), style="" if row.ok else "red")
    return table
