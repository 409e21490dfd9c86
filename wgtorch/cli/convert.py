"""`wgtorch convert`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from numpy.typing import NDArray
from PIL import Image

from wgtorch.cli.common import (
    CropOption,
    InputsOption,
    InterpolationOption,
    MeanOption,
    ProgramArgument,
    StdOption,
    console,
    format_bytes,
    plain,
    step,
    with_image_options,
)
from wgtorch.cli.export import Opset
from wgtorch.cli.files import input_ports, is_image, read_inputs
from wgtorch.errors import require
from wgtorch.program.messages import located
from wgtorch.program.model import Program, Tensor
from wgtorch.program.pair import Pair
from wgtorch.program.storage import load

_MADE_UP_SAMPLES = 3


def convert(
    program: ProgramArgument,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="Where to write the program.")
    ],
    fp16: Annotated[bool, typer.Option("--fp16", help="Store floats in half precision.")] = False,
    opset: Annotated[
        Opset, typer.Option(help="base writes only what the TypeScript engine runs.")
    ] = Opset.full,
    inputs: InputsOption = None,
    calibration: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH...", help="Samples to measure ranges on: files, or a folder."),
    ] = None,
    keep_float32: Annotated[
        list[str] | None, typer.Option(metavar="MODULE", help="A path or glob to leave in fp32.")
    ] = None,
    budget: Annotated[
        float | None, typer.Option(metavar="ERROR", help="The relative L2 error to stay within.")
    ] = None,
    mean: MeanOption = None,
    std: StdOption = None,
    crop: CropOption = None,
    interpolation: InterpolationOption = None,
) -> None:
    """Convert any program to fp16 safely, or to the base operator set."""
    require(fp16 or opset is Opset.base, "say what to convert to: --fp16, --opset base, or both")
    require(
        fp16 or not (inputs or calibration or keep_float32 or budget is not None),
        "-i, --calibration, --keep-float32 and --budget need --fp16",
    )
    with step("Loading"):
        original = converted = load(program)
        from wgtorch.numerics.precision import describe, to_float16
        from wgtorch.numerics.samples import synthetic_inputs
    destination = Pair.destination(output).json
    require(
        destination.resolve() != Pair.existing(program).json.resolve(),
        f"that would replace the original, {destination}. To keep both in one folder, give "
        f"-o {destination.with_name('program-fp16.json' if fp16 else 'program-base.json')}",
    )
    if opset is Opset.base:
        from wgtorch.exporter.base import to_base

        converted = to_base(converted)
    if fp16:
        metadata = with_image_options(original.metadata, mean, std, crop, interpolation)
        samples = read_calibration(calibration, original, metadata) if calibration else []
        if inputs:
            samples.append(read_inputs(inputs, input_ports(original), metadata))
        if not samples:
            advice = "Real ones are safer: give --calibration."
            warnings.warn(f"fp16 ranges are measured on made-up inputs. {advice}", stacklevel=1)
            samples = [synthetic_inputs(original, seed) for seed in range(_MADE_UP_SAMPLES)]
        with step("Converting to fp16"):
            converted = to_float16(
                converted, samples, keep_float32=keep_float32 or (), budget=budget, opset=opset
            )
    path = converted.save(output)
    for line in describe(converted):
        console.print(plain(line), soft_wrap=True)
    before, after = (format_bytes(_weight_bytes(each)) for each in (original, converted))
    console.print(plain(f"Wrote {path}: {after} of weights, from {before}."), soft_wrap=True)


def read_calibration(
    paths: Sequence[Path], program: Program, metadata: Mapping[str, Any] | None = None
) -> list[list[NDArray[Any]]]:
    """Samples of inputs, one from each file. A folder stands for the images and arrays in it.

    Images fill the program's batch in turn, and the last batch is topped up from the first ones.
    """
    from wgtorch.runtime.inputs import check_inputs

    files = []
    for path in paths:
        require(path.exists(), f"{path}: no such file or folder")
        found = sorted(filter(_is_sample, path.iterdir())) if path.is_dir() else [path]
        require(found, f"{path} holds no images, .npy, .npz or .safetensors files")
        files += found
    ports = input_ports(program)
    images = [file for file in files if is_image(file)]
    batch = max(ports[0].shape[0], 1) if ports and len(ports[0].shape) == 4 else 1
    groups = [[file] for file in files if not is_image(file)]
    for start in range(0, len(images), batch):
        groups.append([images[(start + offset) % len(images)] for offset in range(batch)])
    samples = []
    for group in groups:
        samples.append(
            read_inputs(group, ports, program.metadata if metadata is None else metadata)
        )
        with located(group[0]):
            check_inputs(ports, samples[-1], {})
    return samples


def _is_sample(path: Path) -> bool:
    picture = Image.registered_extensions().get(path.suffix.lower()) in Image.OPEN
    return path.is_file() and not path.name.startswith(".") and (picture or not is_image(path))


def _weight_bytes(program: Program) -> int:
    tensors = (entry for entry in program.values if isinstance(entry, Tensor))
    return sum(tensor.data.nbytes for tensor in tensors if tensor.data is not None)
