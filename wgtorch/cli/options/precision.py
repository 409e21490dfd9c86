"""The flags that `export` and `convert` share: precision, operator set and destination."""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from wgtorch.cli.options.panels import Panel
from wgtorch.errors import require
from wgtorch.program.networks import Whole


class Scheme(StrEnum):
    int8 = "int8"
    int4 = "int4"


class Opset(StrEnum):
    full = "full"
    base = "base"


_option = Panel("With --fp16 or --quantize")

OutputOption = Annotated[
    Path, typer.Option("--output", "-o", metavar="DIR", help="Where to write the program.")
]
OpsetOption = Annotated[
    Opset, typer.Option(help="base writes only what the TypeScript engine runs.")
]
Fp16Option = Annotated[bool, typer.Option("--fp16", help="Store floats in half precision.")]
QuantizeOption = Annotated[
    Scheme | None, typer.Option(help="Pack the weights of linear layers and embeddings.")
]
CalibrationOption = Annotated[
    list[Path] | None, _option("Typical inputs: files, or a folder.", "PATH...")
]
KeepFloat32Option = Annotated[
    list[str] | None, _option("A module path or glob to leave in fp32.", "MODULE")
]
BudgetOption = Annotated[float | None, _option("The relative L2 error for fp16.", "ERROR")]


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
