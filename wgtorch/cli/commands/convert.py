"""`wgtorch convert`."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from wgtorch.cli.console import console, format_bytes, plain
from wgtorch.cli.input_files import program_inputs
from wgtorch.cli.options.calibration import read_calibration
from wgtorch.cli.options.images import (
    CropOption,
    InterpolationOption,
    MeanOption,
    StdOption,
    with_image_options,
)
from wgtorch.cli.options.precision import (
    Opset,
    QuantizeOption,
    describe_quantizing,
    quantized,
    require_full_opset,
)
from wgtorch.cli.options.running import InputsOption, ProgramArgument
from wgtorch.cli.options.shapes import SizesOption, given_sizes
from wgtorch.cli.progress import step
from wgtorch.errors import require
from wgtorch.ops.core.sizes import describe as describe_sizes
from wgtorch.program.files import ProgramFiles
from wgtorch.program.loading import load
from wgtorch.program.model import Program, Tensor
from wgtorch.program.networks import Model, programs_of
from wgtorch.program.sizing import chosen_sizes

_MADE_UP_SAMPLES = 3


def convert(
    program: ProgramArgument,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="Where to write the program.")
    ],
    fp16: Annotated[bool, typer.Option("--fp16", help="Store floats in half precision.")] = False,
    quantize: QuantizeOption = None,
    opset: Annotated[
        Opset, typer.Option(help="base writes only what the TypeScript engine runs.")
    ] = Opset.full,
    sizes: SizesOption = None,
    inputs: InputsOption = None,
    calibration: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH...", help="Typical inputs: files, or a folder."),
    ] = None,
    keep_float32: Annotated[
        list[str] | None, typer.Option(metavar="MODULE", help="A path or glob to leave in fp32.")
    ] = None,
    budget: Annotated[
        float | None, typer.Option(metavar="ERROR", help="The relative L2 error for fp16.")
    ] = None,
    mean: MeanOption = None,
    std: StdOption = None,
    crop: CropOption = None,
    interpolation: InterpolationOption = None,
) -> None:
    """Convert any program to fp16, quantised weights, fixed shapes or the base operator set."""
    require(
        fp16 or quantize or opset is Opset.base or sizes,
        "say what to convert to: --fp16, --quantize, --opset base, --size NAME=N, or several",
    )
    require(
        fp16 or quantize or not (inputs or calibration or keep_float32),
        "-i, --calibration and --keep-float32 need --fp16 or --quantize",
    )
    require(fp16 or budget is None, "--budget needs --fp16")
    require_full_opset(quantize, opset)
    with step("Loading"):
        original = load(program)
    converted: Any = original
    destination = ProgramFiles.destination(output).json
    kind = quantize or ("fp16" if fp16 else "base" if opset is Opset.base else "fixed")
    require(
        destination.resolve() != ProgramFiles.existing(program).json.resolve(),
        f"that would replace the original, {destination}. To keep both in one folder, give "
        f"-o {destination.with_name(f'program-{kind}.json')}",
    )
    point = chosen_sizes(original, given_sizes(original, sizes))
    if sizes:
        original = converted = original.specialise(**point)
    if opset is Opset.base:
        from wgtorch.exporter.lower.base_opset.narrowing import to_base

        whole = isinstance(converted, Model)
        converted = converted.map(lambda _, each: to_base(each)) if whole else to_base(converted)
    decisions: list[str] = []
    metadata = with_image_options(original.metadata, mean, std, crop, interpolation)
    samples = read_calibration(calibration, original, metadata) if calibration else []
    given = [program_inputs(original, inputs, metadata, {})] if inputs else []
    if quantize:
        converted = quantized(converted, quantize, samples, given, keep_float32 or ())
        decisions += _by_program(converted, describe_quantizing)
    if fp16:
        from wgtorch.precision.float16 import describe, to_float16
        from wgtorch.reference.networks import made_up_inputs

        samples += given
        if not samples:
            advice = "Real ones are safer: give --calibration."
            warnings.warn(f"fp16 ranges are measured on made-up inputs. {advice}", stacklevel=1)
            samples = [made_up_inputs(original, seed) for seed in range(_MADE_UP_SAMPLES)]
        with step("Converting to fp16"):
            converted = to_float16(
                converted, samples, keep_float32=keep_float32 or (), budget=budget, opset=opset
            )
        decisions += _by_program(converted, describe)
    path = converted.save(output)
    if sizes:
        console.print(plain(f"The shapes are fixed at {describe_sizes(point)}."), soft_wrap=True)
    for line in decisions:
        console.print(plain(line), soft_wrap=True)
    before, after = (format_bytes(_weight_bytes(each)) for each in (original, converted))
    console.print(plain(f"Wrote {path}: {after} of weights, from {before}."), soft_wrap=True)


def _by_program(whole: Program | Model, describe: Callable[[Program], list[str]]) -> list[str]:
    programs = programs_of(whole).items()
    return [f"{name}: " * bool(name) + line for name, each in programs for line in describe(each)]


def _weight_bytes(whole: Program | Model) -> int:
    entries = (entry for each in programs_of(whole).values() for entry in each.values)
    return sum(e.data.nbytes for e in entries if isinstance(e, Tensor) and e.data is not None)
