"""The arguments of the commands that run a program."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

ProgramArgument = Annotated[
    Path, typer.Argument(metavar="PROGRAM", help="A program's folder, or its program*.json.")
]
InputsOption = Annotated[
    list[Path] | None,
    typer.Option(
        "--input-file",
        "-i",
        metavar="FILE...",
        help="Inputs: .npy, .npz, .safetensors, images or audio, in order or as NAME=FILE.",
    ),
]
DeviceOption = Annotated[
    str | None,
    typer.Option(
        "--device",
        metavar="ADAPTER",
        help="Part of an adapter's name, high-performance or low-power. Default: $WGTORCH_DEVICE.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
