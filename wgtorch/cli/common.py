"""What the commands share: the consoles, progress, and the options that several of them take."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from wgtorch.errors import WgtorchError, require
from wgtorch.program.metadata import overridden
from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.program.sizing import chosen_sizes

console = Console(highlight=False, emoji=False)
"""For results. Wrap text from a file or a model in `plain`, or it is read as markup."""
messages = Console(stderr=True, highlight=False, emoji=False)
"""For progress, warnings and errors, so that standard output can be piped."""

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
SizesOption = Annotated[
    list[str] | None,
    typer.Option("--size", metavar="NAME=N...", help="The value of a size that varies."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


def given_sizes(program: Program | Model, texts: Sequence[str] | None) -> dict[str, int]:
    """The sizes that `--size` names, each within its range."""
    sizes: dict[str, int] = {}
    for text in texts or ():
        if (match := re.fullmatch(r"(\w+)=(-?\d{1,18})", text, re.ASCII)) is None:
            raise WgtorchError(f"--size takes a name and a number, as in length=128, not {text!r}")
        require(match[1] not in sizes, f"--size gives '{match[1]}' twice")
        sizes[match[1]] = int(match[2])
    chosen_sizes(program, sizes)
    return sizes


def _image_option(help: str, metavar: str) -> Any:
    return typer.Option(help=help, metavar=metavar, rich_help_panel="Images as inputs")


MeanOption = Annotated[str | None, _image_option("Subtracted from pixels in 0..1.", "R,G,B")]
StdOption = Annotated[str | None, _image_option("Divides the pixels after that.", "R,G,B")]
CropOption = Annotated[
    float | None,
    _image_option("Keep proportions and take this central part. 0 stretches.", "FRACTION"),
]
InterpolationOption = Annotated[
    str | None, _image_option("nearest, bilinear, bicubic, lanczos, box or hamming.", "NAME")
]


def with_image_options(
    metadata: Mapping[str, Any] | None,
    mean: str | None,
    std: str | None,
    crop: float | None,
    interpolation: str | None,
) -> dict[str, Any]:
    """A program's metadata, with the image settings that flags give in place of its own."""
    given: dict[str, Any] = {}
    for name, text in (("mean", mean), ("std", std)):
        if text is not None:
            try:
                given[name] = [float(number) for number in text.split(",")]
            except ValueError:
                problem = f"--{name} takes numbers such as 0.5 or 0.485,0.456,0.406, not {text!r}"
                raise WgtorchError(problem) from None
    if crop is not None:
        given["crop"] = crop or None
    if interpolation is not None:
        given["interpolation"] = interpolation
    merged = dict(metadata or {})
    if given:
        merged["image"] = overridden(merged.get("image") or {}, given)
    return merged


def plain(text: object, style: str = "") -> Text:
    """Text to be shown as it is: no markup, and no escape codes for the terminal to obey."""
    unsafe = r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]"
    return Text(re.sub(unsafe, lambda match: ascii(match[0])[1:-1], str(text)), style)


def print_json(report: Any) -> None:
    print(json.dumps(report, indent=2, allow_nan=False))


def format_bytes(count: int) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"


@contextmanager
def step(text: str) -> Iterator[Callable[[int, int], None]]:
    """Show a long step while it runs. It yields a function that takes (done, total).

    A terminal gets a spinner. A step that took a while leaves its time.
    """
    spinner = SpinnerColumn("line" if messages.options.ascii_only else "dots")
    columns = spinner, TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    progress = Progress(
        *columns,
        console=messages,
        transient=True,
        redirect_stdout=False,
        disable=not messages.is_terminal,
    )
    label, start = plain(text).plain, time.perf_counter()
    task = progress.add_task(label, total=None)
    with progress:
        yield lambda done, total: progress.update(task, description=f"{label} {done}/{total}")
    if (seconds := time.perf_counter() - start) >= 1:
        messages.print(plain(f"{label}: {seconds:.1f} s", "dim"), soft_wrap=True)


class Scheme(StrEnum):
    int8 = "int8"
    int4 = "int4"


QuantizeOption = Annotated[
    Scheme | None, typer.Option(help="Pack the weights of linear layers and embeddings.")
]


class Opset(StrEnum):
    full = "full"
    base = "base"
