"""`wgtorch convert`."""

from __future__ import annotations

import warnings
from typing import Any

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
    BudgetOption,
    CalibrationOption,
    Fp16Option,
    KeepFloat32Option,
    Opset,
    OpsetOption,
    OutputOption,
    QuantizeOption,
    quantized,
    require_sound_precision,
)
from wgtorch.cli.options.running import InputsOption, ProgramArgument
from wgtorch.cli.options.shapes import SizesOption, given_sizes
from wgtorch.cli.progress import VerboseOption, stages
from wgtorch.cli.summary import summarise
from wgtorch.errors import require
from wgtorch.ops.core.sizes import describe as describe_sizes
from wgtorch.program.files import ProgramFiles
from wgtorch.program.loading import load
from wgtorch.program.networks import Model
from wgtorch.program.sizing import chosen_sizes
from wgtorch.stages import report_stage

_MADE_UP_SAMPLES = 3


def convert(
    program: ProgramArgument,
    output: OutputOption,
    fp16: Fp16Option = False,
    quantize: QuantizeOption = None,
    opset: OpsetOption = Opset.full,
    sizes: SizesOption = None,
    inputs: InputsOption = None,
    calibration: CalibrationOption = None,
    keep_float32: KeepFloat32Option = None,
    budget: BudgetOption = None,
    mean: MeanOption = None,
    std: StdOption = None,
    crop: CropOption = None,
    interpolation: InterpolationOption = None,
    verbose: VerboseOption = False,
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
    require_sound_precision(fp16, quantize, opset, budget)
    source = ProgramFiles.existing(program).json
    (files := ProgramFiles.destination(output)).require_replaceable()
    destination = files.json
    kind = quantize or ("fp16" if fp16 else "base" if opset is Opset.base else "fixed")
    require(
        destination.resolve() != source.resolve(),
        f"that would replace the original, {destination}. To keep both in one folder, give "
        f"-o {destination.with_name(f'program-{kind}.json')}",
    )
    with stages(f"Loading {program}", verbose):
        original = load(program)
        converted: Any = original
        point = chosen_sizes(original, given_sizes(original, sizes))
        if sizes:
            original = converted = original.specialise(**point)
        if opset is Opset.base:
            from wgtorch.exporter.lower.base_opset.narrowing import to_base

            whole = isinstance(converted, Model)
            converted = (
                converted.map(lambda _, each: to_base(each)) if whole else to_base(converted)
            )
        metadata = with_image_options(original.metadata, mean, std, crop, interpolation)
        samples = read_calibration(calibration, original, metadata) if calibration else []
        given = [program_inputs(original, inputs, metadata, {})] if inputs else []
        if quantize:
            converted = quantized(converted, quantize, samples, given, keep_float32 or ())
        if fp16:
            from wgtorch.precision.float16 import to_float16
            from wgtorch.reference.networks import made_up_inputs

            samples += given
            if not samples:
                advice = "Real ones are safer: give --calibration."
                warnings.warn(f"fp16 ranges are measured on made-up inputs. {advice}", stacklevel=1)
                samples = [made_up_inputs(original, seed) for seed in range(_MADE_UP_SAMPLES)]
            report_stage("Converting to fp16")
            converted = to_float16(
                converted, samples, keep_float32=keep_float32 or (), budget=budget, opset=opset
            )
        report_stage(f"Writing {output}")
        path = converted.save(output)
    summarise(converted, path, verbose, source, describe_sizes(point) if sizes else "")
