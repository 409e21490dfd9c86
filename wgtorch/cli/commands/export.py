"""`wgtorch export`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from wgtorch.cli.commands.export_generator import exported_generator
from wgtorch.cli.input_files import is_media, named_file, sample_inputs
from wgtorch.cli.options.calibration import check_calibration, read_calibration, read_prompts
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
from wgtorch.cli.options.running import InputsOption
from wgtorch.cli.options.shapes import parse_ranges
from wgtorch.cli.options.tasks import LabelsOption, TaskOption, TokenizerOption, with_task_options
from wgtorch.cli.progress import VerboseOption, stages
from wgtorch.cli.summary import summarise
from wgtorch.errors import require
from wgtorch.interpreter import collecting_rarely
from wgtorch.program.files import ProgramFiles
from wgtorch.program.metadata import ImageSettings
from wgtorch.stages import report_stage
from wgtorch.tasks.task import Task


def export(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="file.py:name, package.module:name, timm:NAME, hf:NAME, a .pt2 or a .pte.",
        ),
    ],
    output: OutputOption,
    shapes: Annotated[
        list[str] | None,
        typer.Option(
            "--input",
            metavar="[NAME=]SHAPE[:DTYPE]",
            help="One for each input, such as 1x3x224x224 or input_ids=1xlength:int64.",
        ),
    ] = None,
    sizes: Annotated[
        list[str] | None,
        typer.Option(
            "--size",
            metavar="NAME=MIN..MAX[@EXAMPLE]",
            help="The range of a size that --input or the model names. One number fixes it.",
        ),
    ] = None,
    files: InputsOption = None,
    weights: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A .safetensors file for the module.")
    ] = None,
    method: Annotated[
        str | None, typer.Option(metavar="NAME", help="The method to export. Default: forward.")
    ] = None,
    opset: OpsetOption = Opset.full,
    no_check: Annotated[
        bool, typer.Option("--no-check", help="Do not compare the exported graph with the module.")
    ] = False,
    fp16: Fp16Option = False,
    quantize: QuantizeOption = None,
    calibration: CalibrationOption = None,
    keep_float32: KeepFloat32Option = None,
    budget: BudgetOption = None,
    generate: Annotated[
        bool, typer.Option("--generate", help="Export a language model for `wgtorch generate`.")
    ] = False,
    context: Annotated[
        int | None,
        typer.Option(
            min=8, metavar="TOKENS", help="With --generate, the most in prompt and reply."
        ),
    ] = None,
    max_pixels: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="With --generate, the area to which Qwen-VL shrinks pictures."
        ),
    ] = None,
    task: TaskOption = None,
    tokenizer: TokenizerOption = None,
    labels: LabelsOption = None,
    mean: MeanOption = None,
    std: StdOption = None,
    crop: CropOption = None,
    interpolation: InterpolationOption = None,
    verbose: VerboseOption = False,
) -> None:
    """Export a PyTorch or ExecuTorch model as a program."""
    require(
        fp16 or quantize or not (calibration or keep_float32),
        "--calibration and --keep-float32 need --fp16 or --quantize",
    )
    require_sound_precision(fp16, quantize, opset, budget)
    require(generate or context is None, "--context needs --generate")
    require(generate or max_pixels is None, "--max-pixels needs --generate")
    require(
        not generate or not (shapes or sizes or files or method or budget or opset is Opset.base),
        "--generate takes none of --input, --size, -i, --method, --budget and --opset base",
    )
    problem = "--generate records the model's own task: leave out --task, --tokenizer and --labels"
    require(not generate or not (task or tokenizer or labels), problem)
    ranges = parse_ranges(sizes or ())
    ProgramFiles.destination(output).require_replaceable()
    ImageSettings.from_metadata(with_image_options({}, mean, std, crop, interpolation))
    require(labels is None or labels.exists(), f"{labels}: no such file")
    prompts = read_prompts(calibration or ()) if generate else []
    check_calibration(() if generate else calibration or ())
    with stages(f"Loading {model}", verbose):
        with collecting_rarely():
            from wgtorch import exporter
            from wgtorch.cli.options.examples import owning_up, shaped, with_sized_networks
            from wgtorch.exporter.pipeline import made_up_sample
            from wgtorch.exporter.sources.loading import load_model
            from wgtorch.precision.float16 import to_float16

        loaded = load_model(model, weights)
        if shapes or method or not all(is_media(named_file(path)[1]) for path in files or ()):
            loaded = loaded.alone()
        program: Any
        if generate:
            program = exported_generator(
                loaded,
                prompts,
                context=context,
                max_pixels=max_pixels,
                precision="fp16" if fp16 else "fp32",
                quantize=quantize and quantize.value,
                keep_float32=keep_float32 or (),
                check=not no_check,
            )
        else:
            metadata = with_image_options(loaded.facts(method), mean, std, crop, interpolation)
            metadata = with_task_options(metadata, task or (), tokenizer, labels)
            if loaded.networks:
                loaded, axes = with_sized_networks(loaded, ranges), loaded.axes()
            else:
                loaded, axes = shaped(
                    loaded.for_task(metadata), shapes or (), ranges, files or (), method
                )
            for _, file in map(named_file, files or ()):
                require(file.exists(), f"{file}: no such file")
            if opset is Opset.base:
                axes = axes.without_defaults()
            problem = f"{model} does not say what inputs it takes"
            problem = loaded.refusal or f"{problem}. Give --input 1x3x224x224, or -i FILE."
            require(loaded.args or loaded.kwargs or loaded.networks or loaded.is_exported, problem)
            with owning_up(loaded, shapes or (), files or ()):
                program = exporter.export(
                    replace(loaded, metadata=metadata, default_axes=None),
                    dynamic_shapes=axes or None,
                    opset=opset.value,
                    method=method,
                    check=not no_check,
                )
            if (task or tokenizer or labels) and (stated := Task.of(program)):
                stated.check(program)
            # Only now are the inputs' names and shapes known for every kind of model.
            given = [sample_inputs(program, files, metadata)] if files else []
            own = loaded.real_examples
            examples: list[Any] = given or ([] if own is None else [own])
            samples = read_calibration(calibration, program) if calibration else []
            if quantize:
                program = quantized(program, quantize, samples, examples, keep_float32 or ())
            if fp16:
                report_stage("Converting to fp16")
                program = to_float16(
                    program,
                    samples or examples or [made_up_sample(program)],
                    keep_float32=keep_float32 or (),
                    budget=budget,
                    opset=opset.value,
                )
        report_stage(f"Writing {output}")
        path = program.save(output)
    summarise(program, path, verbose)
