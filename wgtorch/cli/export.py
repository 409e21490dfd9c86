"""`wgtorch export`."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer

from wgtorch.cli.common import (
    CropOption,
    InputsOption,
    InterpolationOption,
    MeanOption,
    Opset,
    StdOption,
    console,
    format_bytes,
    plain,
    step,
    with_image_options,
)
from wgtorch.cli.files import Port, input_ports, is_image, named_file, read_arrays, read_inputs
from wgtorch.errors import WgtorchError, require
from wgtorch.ops.core.value import DTYPES
from wgtorch.program.inference import check_type
from wgtorch.program.messages import located
from wgtorch.program.model import Tensor

if TYPE_CHECKING:
    from wgtorch.exporter.models import Model


def _fp16_option(name: str, help: str, metavar: str) -> Any:
    return typer.Option(name, help=help, metavar=metavar, rich_help_panel="With --fp16")


def export(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="file.py:name, package.module:name, timm:NAME, hf:NAME, a .pt2 or a .pte.",
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="Where to write the program.")
    ],
    shapes: Annotated[
        list[str] | None,
        typer.Option(
            "--input",
            metavar="[NAME=]SHAPE[:DTYPE]",
            help="One for each input, such as 1x3x224x224 or input_ids=1x128:int64.",
        ),
    ] = None,
    files: InputsOption = None,
    weights: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A .safetensors file for the module.")
    ] = None,
    method: Annotated[
        str | None, typer.Option(metavar="NAME", help="The method to export. Default: forward.")
    ] = None,
    opset: Annotated[
        Opset, typer.Option(help="base writes only what the TypeScript engine runs.")
    ] = Opset.full,
    no_check: Annotated[
        bool, typer.Option("--no-check", help="Do not compare the exported graph with the module.")
    ] = False,
    fp16: Annotated[bool, typer.Option("--fp16", help="Store floats in half precision.")] = False,
    calibration: Annotated[
        list[Path] | None,
        _fp16_option("--calibration", "Samples to measure ranges on, or a folder.", "PATH"),
    ] = None,
    keep_float32: Annotated[
        list[str] | None,
        _fp16_option("--keep-float32", "A module path or glob to leave in fp32.", "MODULE"),
    ] = None,
    budget: Annotated[
        float | None, _fp16_option("--budget", "The relative L2 error to stay within.", "ERROR")
    ] = None,
    mean: MeanOption = None,
    std: StdOption = None,
    crop: CropOption = None,
    interpolation: InterpolationOption = None,
) -> None:
    """Export a PyTorch or ExecuTorch model as a program."""
    require(
        fp16 or not (calibration or keep_float32 or budget is not None),
        "--calibration, --keep-float32 and --budget need --fp16",
    )
    require(not output.is_file() or output.suffix == ".json", f"{output} is a file, not a folder")
    declared = [_parse_port(text) for text in shapes or ()]
    with step(f"Loading {model}"):
        from wgtorch import exporter
        from wgtorch.exporter.models import load_model
        from wgtorch.exporter.pipeline import made_up_sample
        from wgtorch.precision.float16 import describe, to_float16

        loaded = load_model(model, weights)
    metadata = with_image_options(loaded.metadata, mean, std, crop, interpolation)
    args, kwargs = _examples(loaded, declared, files or [], method)
    require(
        args or kwargs or loaded.is_exported,
        f"{model} does not say what inputs it takes. Give --input 1x3x224x224, or -i FILE.",
    )
    with step("Exporting"):
        program = exporter.export(
            loaded.module,
            args,
            kwargs=kwargs,
            opset=opset.value,
            method=method,
            metadata=metadata,
            check=not no_check,
        )
    # Only now are the inputs' names and shapes known for every kind of model.
    given = [read_inputs(files, input_ports(program), metadata)] if files else []
    if fp16:
        from wgtorch.cli.calibration import read_calibration

        samples: list[Any] = read_calibration(calibration, program) if calibration else given
        if not samples and not declared and loaded.real_examples is not None:
            samples = [loaded.real_examples]
        with step("Converting to fp16"):
            program = to_float16(
                program,
                samples or [made_up_sample(program)],
                keep_float32=keep_float32 or (),
                budget=budget,
                opset=opset.value,
            )
    path = program.save(output)

    for line in describe(program):
        console.print(plain(line))
    for name, shape, dtype in input_ports(program):
        console.print(plain(f"input {name}: {dtype} {list(shape)}"))
    for name, index in zip(program.output_names, program.output_ids, strict=True):
        tensor = program.tensor(index)
        console.print(plain(f"output {name}: {tensor.dtype} {list(tensor.shape)}"))
    size = sum(
        e.data.nbytes for e in program.values if isinstance(e, Tensor) and e.data is not None
    )
    summary = f"Wrote {path}: {len(program.chain)} calls, {format_bytes(size)} of weights."
    console.print(plain(summary), soft_wrap=True)


def _parse_port(text: str) -> Port:
    """`[NAME=]SHAPE[:DTYPE]`. A name or dtype that is left out is empty."""
    match = re.fullmatch(r"(?:(\w+)=)?(\d+(?:[x,]\d+)*|scalar)(?::(\w+))?", text, re.ASCII)
    if match is None:
        raise WgtorchError(
            f"--input takes a shape such as 1x3x224x224 or ids=1x128:int64, not {text!r}. "
            "For a file, use -i."
        )
    shape = tuple(int(length) for length in re.findall(r"\d+", match[2]))
    with located(f"--input {text}"):
        check_type(shape, match[3] or "float32")
    return match[1] or "", shape, match[3] or ""


def _examples(
    model: Model, declared: Sequence[Port], files: Sequence[Path], method: str | None
) -> tuple[tuple[Any, ...] | None, Mapping[str, Any] | None]:
    """Inputs to trace with. Their shapes come from --input, or else files, or else the model."""
    parameters = model.parameters(method)
    defaults = {**dict(zip(parameters, model.args or (), strict=False)), **(model.kwargs or {})}
    examples: list[tuple[str, Any]] = []
    for position, (name, shape, dtype) in enumerate(declared):
        # Token ids need no ":int64" where the model says what it takes.
        default = defaults.get(name or "".join(parameters[position : position + 1]))
        usual = str(getattr(default, "dtype", "float32")).removeprefix("torch.")
        examples.append((name, np.ones(shape, dtype or (usual if usual in DTYPES else "float32"))))
    if not declared and not isinstance(model.module, Path):
        paths = [named_file(path) for path in files]
        if any(is_image(path) for _, path in paths):
            require(
                defaults or model.is_exported,
                "an image has to be resized: give --input 1x3x224x224 as well",
            )
        else:
            for name, path in paths:
                arrays = read_arrays(path).items()
                examples += [(name or (key if key in parameters else ""), a) for key, a in arrays]
    if not examples:
        return model.args, model.kwargs
    # Files often hold float64 where the model has float32.
    examples = [(n, a.astype("float32") if a.dtype == "float64" else a) for n, a in examples]
    return tuple(a for n, a in examples if not n), {n: a for n, a in examples if n}
