"""The report as one HTML page. Charts are drawn here as SVG; the page's script only sorts."""

from __future__ import annotations

import base64
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from wgtorch.reference.distance import HALF_MAX, HALF_NORMAL, HEADROOM
from wgtorch.reference.flow import Array

_HEAT = np.array([(8, 6, 30), (90, 20, 110), (190, 55, 85), (248, 140, 15), (252, 250, 165)])


@dataclass(frozen=True)
class _Axes:
    """Calls along, in percent of any screen's width, and powers of ten upwards, in pixels.

    What is off the scale is drawn at its edge, and what is infinite on a line of its own above.
    """

    calls: int
    low: int
    high: int
    infinite, top, bottom = 12, 36, 226

    @staticmethod
    def around(calls: int, values: Sequence[float | None], low: int, high: int) -> _Axes:
        powers = [math.log10(value) for value in values if value and math.isfinite(value)]
        least, most = math.floor(min(powers, default=low)), math.ceil(max(powers, default=high))
        return _Axes(max(calls, 1), max(min(least, low), low - 3), min(max(most, high), high + 5))

    @property
    def pitch(self) -> float:
        return 100 / self.calls

    def x(self, position: int) -> float:
        return round((position + 0.5) * self.pitch, 3)

    def y(self, value: float) -> float:
        if value == math.inf:
            return self.infinite
        power = min(max(math.log10(value), self.low), self.high) if value else self.low
        share = (power - self.low) / (self.high - self.low)
        return round(self.bottom - share * (self.bottom - self.top), 1)

    @property
    def powers(self) -> range:
        return range(self.low, self.high + 1, 1 + (self.high - self.low) // 10)

    @property
    def positions(self) -> range:
        steps = (base * 10**power for power in range(8) for base in (1, 2, 5))
        return range(0, self.calls, next(step for step in steps if self.calls / step <= 8))


def render(report: Any, title: str) -> str:
    """`report` is a `Report`, which report.html reads by attribute."""
    rows = report.rows
    errors = [e.relative for row in rows for e in (row.error, row.accumulated) if e]
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters.update(picture=_data_url, extent=_extent)
    template = resources.files("wgtorch.verification").joinpath("report.html").read_text("utf-8")
    return environment.from_string(template).render(
        title=title,
        report=report,
        errors=_Axes.around(len(rows), errors, -8, -4),
        ranges=_Axes.around(len(rows), [row.peak for row in rows], -5, 5),
        infinity=math.inf,
        limit=HALF_MAX,
        tight=HALF_MAX / HEADROOM,
        smallest=HALF_NORMAL,
    )


def _peak(plane: Array) -> float:
    return float(plane[np.isfinite(plane)].max(initial=0))


def _extent(plane: Array) -> str:
    if np.isfinite(plane).all():
        return f"up to {_peak(plane):.3g}"
    return "infinite where cyan" + f", elsewhere up to {_peak(plane):.3g}" * (_peak(plane) > 0)


def _data_url(plane: Array) -> str:
    """Dark to bright up to the plane's peak, and cyan where a value is not finite."""
    level = np.nan_to_num(plane / (_peak(plane) or 1), posinf=1)
    stops = np.linspace(0, 1, len(_HEAT))
    pixels = np.stack([np.interp(level, stops, channel) for channel in _HEAT.T], -1)
    pixels[~np.isfinite(plane)] = (0, 229, 255)
    file = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
