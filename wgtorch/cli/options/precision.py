"""The flags for precision and operator set, which `export` and `convert` share."""

from __future__ import annotations

from collections.abc import Sequence
from enum import StrEnum
from typing import Annotated, Any

import typer

from wgtorch.cli.progress import step
from wgtorch.errors import require
from wgtorch.precision.conversion import Quantization
from wgtorch.program.model import Program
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
