"""The benchmark's results as Markdown tables and a chart."""

from __future__ import annotations

import itertools
import math
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

Row = dict[str, Any]
SIDES = ("plain", "matrix", "peer")
"""wgtorch without matrix units (on wgpu, or as in a stock browser), with them, and the peer."""
BACKENDS = {"plain": "wgpu", "matrix": "dawn"}


def figure_at(row: Any, *path: str) -> float:
    """NaN where a runtime failed or is absent."""
    for key in path:
        row = row.get(key, {})
    return math.nan if isinstance(row, dict) else float(row)


def _speed_up(row: Row, side: str, measure: str) -> float:
    return figure_at(row, "peer", measure) / figure_at(row, side, measure)


def each_side(row: Row, style: str, *path: str, suffix: str = "") -> str:
    return " / ".join(f"{figure_at(row, side + suffix, *path):{style}}" for side in SIDES)


def table(headings: str, lines: Iterable[Sequence[str]]) -> str:
    cells = [headings.split("; "), ["---"] * len(headings.split("; ")), *lines]
    text = "".join(f"| {' | '.join(line)} |\n" for line in cells)
    return text.replace("nan", "-") if len(cells) > 2 else ""


def _label(row: Row) -> list[str]:
    return [row["name"], row["precision"]]


def _compared(row: Row, measure: str) -> list[str]:
    return [
        each_side(row, ".2f", measure),
        " / ".join(f"{_speed_up(row, side, measure):.1f}x" for side in SIDES[:2]),
    ]


def _summary(models: list[Row], title: str = "fp16") -> str:
    """Of the models that both sides ran."""
    lines = []
    for side, measure in itertools.product(SIDES[:2], ("latency", "resident", "load")):
        ratios = {row["name"]: _speed_up(row, side, measure) for row in models}
        if ratios := {name: ratio for name, ratio in ratios.items() if not math.isnan(ratio)}:
            mean = statistics.geometric_mean(ratios.values())
            worst = min(ratios, key=ratios.__getitem__)
            label = f"{side}, {measure.replace('load', 'cold load')}"
            lines.append([label, f"{mean:.2f}x", f"{ratios[worst]:.2f}x ({worst})"])
    return table(f"Speed-up over the peer, {title}; Geometric mean; Worst", lines)


def _gpu_microseconds(row: Row) -> float:
    return sum(each["microseconds"] for each in row.get("plain", {}).get("profile", [])) or math.nan


def _working_bytes(row: Row) -> float:
    return figure_at(row, "plain", "activations") - figure_at(row, "plain", "input_bytes")


def by_kernel(profile: Iterable[dict[str, Any]]) -> Counter[str]:
    times: Counter[str] = Counter()
    for each in profile:
        times[each["kernel"].split()[0]] += each["microseconds"]
    return times


def shares(times: Mapping[str, Any]) -> str:
    total = sum(times.values())
    return ", ".join(f"{name} {t / total:.0%}" for name, t in Counter(times).most_common(4))


def tables(rows: list[Row]) -> str:
    models, untuned, large, batches, operators = (
        [row for row in rows if row["kind"] == kind]
        for kind in ("model", "untuned", "large", "batch", "operator")
    )
    halves = {row["name"]: row for row in models if row["precision"] == "fp16"}
    speed = [
        [
            *_label(row),
            *_compared(row, "latency"),
            *_compared(row, "resident"),
            each_side(row, ".1e", "error"),
        ]
        for row in models + untuned + large
    ]
    loading = [
        [
            *_label(row),
            each_side(row, ".0f", "load"),
            each_side(row, ".0f", "load", suffix=" again"),
        ]
        for row in models + untuned + large
    ]
    resources = [
        [
            row["name"],
            f"{figure_at(row, 'plain', 'dispatches'):.0f}",
            f"{_working_bytes(row) / 1e6:.1f}",
            f"{figure_at(row, 'plain', 'input_bytes') / 1e6:.1f}",
            *(shares(by_kernel(row.get(side, {}).get("profile", []))) for side in SIDES[:2]),
        ]
        for row in [*halves.values(), *large]
        if "profile" in row.get("plain", {})
    ]
    scaling = [
        [
            name,
            *(
                f"{figure_at(row, 'plain', key) / figure_at(halves[name], 'plain', key):.1f}x"
                for key in ("latency", "resident", "activations")
            ),
        ]
        for row in batches
        if (name := row["name"].removesuffix(" batch 10")) in halves
    ]
    single = [
        [
            *_label(row),
            each_side(row, ".3f", "resident"),
            f"{_gpu_microseconds(row):.1f}",
            f"{figure_at(row, 'plain', 'flops') / _gpu_microseconds(row) / 1e6 or math.nan:.1f}",
            each_side(row, ".1e", "error"),
            f"{figure_at(row, 'cuda', 'resident'):.3f}",
        ]
        for row in operators
    ]
    failures = [
        f"- {' '.join(_label(row))}, {column}: {figures['failure'][:200]}\n"
        for row in rows
        for column, figures in row.items()
        if isinstance(figures, dict) and "failure" in figures
    ]
    adapter = next(rows[0][side] for side in SIDES if side in rows[0]).get("adapter")
    sections = [
        f"{adapter}. Times are in ms, and figures are {' / '.join(SIDES)}.\n",
        _summary(list(halves.values())),
        _summary(large, "large models"),
        table("Model; ; Latency; ; Resident; ; Relative L2 error", speed),
        table("Load and first run; ; Cold shader cache; Warm", loading),
        table("fp16; Dispatches; Activations, MB; Input, MB; Plain, by kernel; Matrix", resources),
        table("Batch 10 over batch 1, fp16; Latency; Resident; Memory", scaling),
        table("Operator; ; Resident; Our kernels, µs; TFLOP/s; Error; CUDA graph", single),
        "".join(failures),
    ]
    return "\n".join(filter(None, sections))


def chart(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    models = [row for row in rows if row["kind"] == "model" and row["precision"] == "fp16"]
    figure = Figure(figsize=(10, 1 + 0.4 * len(models)), layout="constrained")
    titles = {"latency": "Latency: numpy in, numpy out", "resident": "Resident on the GPU"}
    for axes, measure in zip(figure.subplots(1, 2, sharey=True), titles, strict=True):
        for shift, side, name, colour in (
            (-0.2, "plain", "wgtorch", "#2563eb"),
            (0.2, "peer", "ONNX Runtime WebGPU", "#b6bcc6"),
        ):
            times = [figure_at(row, side, measure) for row in models]
            places = [position + shift for position in range(len(models))]
            bars = axes.barh(places, times, 0.38, label=name, color=colour)
            axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
        axes.set_yticks(range(len(models)), [row["name"] for row in models])
        axes.set(title=titles[measure], xlabel="ms, fp16, batch 1", ylim=(len(models) - 0.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)
