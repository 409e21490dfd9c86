"""What `export` and `convert` share of quantising."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from wgtorch.cli.common import Opset, Scheme, step
from wgtorch.errors import require
from wgtorch.precision.conversion import Quantization
from wgtorch.program.model import Program
from wgtorch.program.networks import Whole


def require_full_opset(scheme: Scheme | None, opset: Opset) -> None:
    require(not scheme or opset is Opset.full, "the base operator set has no quantised weights")


def quantized(
    program: Whole,
    scheme: Scheme,
    calibration: Sequence[Any],
    examples: Sequence[Any],
    keep_float32: Sequence[str],
) -> Whole:
    with step(f"Quantising to {scheme}") as progress:
        from wgtorch.precision.quantization import quantize

        return quantize(
            program,
            scheme.value,
            calibration or None,
            examples=examples or None,
            keep_float32=keep_float32,
            progress=progress,
        )


def describe_quantizing(program: Program) -> list[str]:
    return facts.describe() if (facts := Quantization.of(program)) else []
