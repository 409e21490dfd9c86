"""The flags for precision and operator set, which `export` and `convert` share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import StrEnum
from typing import Annotated, Any

import typer

from wgtorch.errors import require
from wgtorch.program.networks import Whole


class Scheme(StrEnum):
    int8 = "int8"
    int4 = "int4"


QuantizeOption = Annotated[
    Scheme | None, typer.Option(help="Pack the weights of linear layers and embeddings.")
]


class Opset(StrEnum):
    full = "full"
    base = "base"


def require_sound_precision(
    fp16: bool, scheme: Scheme | None, opset: Opset, budget: float | None
) -> None:
    require(fp16 or budget is None, "--budget needs --fp16")
    require(0 <= (budget or 0) < math.inf, f"--budget must be 0 or more, not {budget}")
    require(not scheme or opset is Opset.full, "the base operator set has no quantised weights")


def quantized(
    program: Whole,
    scheme: Scheme,
    calibration: Sequence[Any],
    examples: Sequence[Any],
    keep_float32: Sequence[str],
) -> Whole:
    from wgtorch.precision.quantization import quantize

    samples, measured = calibration or None, examples or None
    return quantize(program, scheme.value, samples, examples=measured, keep_float32=keep_float32)
