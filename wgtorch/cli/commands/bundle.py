"""`wgtorch bundle`."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wgtorch.cli.console import format_bytes, say
from wgtorch.cli.options.images import (
    CropOption,
    InterpolationOption,
    MeanOption,
    StdOption,
    with_image_options,
)
from wgtorch.cli.options.tasks import read_labels
from wgtorch.cli.progress import VerboseOption, stages
from wgtorch.cli.summary import typed
from wgtorch.environment import readable
from wgtorch.errors import require
from wgtorch.stages import report_stage

if TYPE_CHECKING:
    from wgtorch.program.model import Program
    from wgtorch.program.networks import Model
    from wgtorch.verification.recorded import References


def bundle(
    sources: Annotated[
        list[Path],
        typer.Argument(
            metavar="PROGRAM",
            help="A program, or the fp32 and fp16 forms of one. A folder gives all that it holds.",
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="Where to write.")],
    view: Annotated[
        str | None,
        typer.Option(
            metavar="VIEW",
            help="How the page draws the first output: labels, mask, depth, boxes or picture. "
            "Default: the program's task.",
        ),
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="The page's title. Default: the program's folder.")
    ] = None,
    labels: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Class names, one a line.")
    ] = None,
    inputs: Annotated[
        list[Path] | None,
        typer.Option(
            "--input-file",
            "-i",
            metavar="FILE...",
            help="An image for the page to start with, and the inputs for --verify.",
        ),
    ] = None,
    verify: Annotated[
        bool,
        typer.Option(
            "--verify", help="Add PyTorch's results, so that the page can check a visitor's GPU."
        ),
    ] = False,
    references: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help="The same without torch, from `verify --save-references`. One for each program.",
        ),
    ] = None,
    demo: Annotated[bool, typer.Option(help="Write the demo page.")] = True,
    webnn: Annotated[bool, typer.Option("--webnn", help="Let a page run it on WebNN too.")] = False,
    mean: MeanOption = None,
    std: StdOption = None,
    crop: CropOption = None,
    interpolation: InterpolationOption = None,
    verbose: VerboseOption = False,
) -> None:
    """Write a static folder that runs a program in the browser."""
    from wgtorch.cli.input_files import is_media, named_file
    from wgtorch.program.loading import load
    from wgtorch.tasks.task import Task
    from wgtorch.web import bundle as bundling

    require(not (verify and references), "--verify makes what --references reads: give just one")
    paths = [path for source in sources for path in _programs_in(source)]
    overrides = {"labels": read_labels(labels)} if labels else {}
    with stages(f"Loading {sources[0]}", verbose):
        programs: list[Program | Model] = []
        for program in map(load, paths):
            metadata = with_image_options(program.metadata, mean, std, crop, interpolation)
            programs.append(dataclasses.replace(program, metadata=metadata | overrides))
        files = [named_file(path)[1] for path in inputs or ()]
        listens = (task := Task.recorded(programs[0].metadata)) and task.reads == "audio"
        sample = files[0] if demo and files and is_media(files[0]) and not listens else None
        problem = "-i takes an image for the page, or needs --verify"
        require(verify or len(files) == (sample is not None), problem)

        recorded = _record(programs, inputs) if verify else []
        if references:
            recorded = _read_references(programs, references)
        report_stage("Compiling for browsers")
        result = bundling.bundle(
            programs,
            output,
            name=readable(name or paths[0].resolve().parent.name),
            view=view,
            sample=sample,
            references=recorded,
            demo=demo,
            webnn=webnn,
        )
    fetched = " or ".join(f"{format_bytes(n)} for {kind}" for kind, n in result.downloads.items())
    lines = [f"Wrote {output} ({format_bytes(result.size)}). A visitor downloads {fetched}."]
    lines += [_past_the_limit(programs[0], *each) for each in result.oversized.items()]
    if demo:
        shown = (
            f"has the {result.view} view"
            if result.view
            else "shows no task (see --view, and export's --task)"
        )
        lines.append(f"The page {shown}. Try it: wgtorch serve {typed(output)}")
    say("\n".join(lines))


def _past_the_limit(whole: Program | Model, name: str, size: int) -> str:
    from wgtorch.program.networks import programs_of
    from wgtorch.program.steps import SQUARES

    sizes = programs_of(whole)[name].sizes
    lower = "--max-pixels" if SQUARES in sizes else "--size" if sizes else "--input"
    return (
        f"{f'The program {name!r}' if name else 'It'} has a tensor of {-(-size // 2**20):,} MiB, "
        "and WebGPU promises only 128. The page asks for more, and where a visitor's GPU does not "
        f"allow it, says so and does not load. To fit, export it smaller, as with {lower}."
    )


def _programs_in(source: Path) -> list[Path]:
    """With program.json first. A folder with none is left for `load` to explain."""
    return sorted(source.glob("program*.json"), key=lambda path: path.stem) or [source]


def _record(programs: list[Program | Model], paths: list[Path] | None) -> list[References]:
    from wgtorch.cli.input_files import is_media, one_prompt, sample_inputs
    from wgtorch.program.generation import generates
    from wgtorch.program.steps import encodes_pictures
    from wgtorch.program.vision import sees
    from wgtorch.tasks.generation.rehearsal import asking
    from wgtorch.verification.recorded import record_references

    first = programs[0]
    inputs: Any = None
    if paths and sees(first):
        inputs = asking(paths)
    elif paths and generates(first):
        fits = encodes_pictures(first) or not any(map(is_media, paths))
        require(fits, "for this generator, -i takes an array of ids or features. Or leave it out")
        inputs = one_prompt(None, paths)
    elif paths:
        inputs = sample_inputs(first, paths, first.metadata)
    report_stage("Running PyTorch for the references")
    return [record_references(program, inputs) for program in programs]


def _read_references(programs: list[Program | Model], paths: list[Path]) -> list[References]:
    from wgtorch.verification.recorded import load_references

    problem = f"give --references once for each program: {len(programs)}, not {len(paths)}"
    require(len(paths) == len(programs), problem)
    return [load_references(path, program) for path, program in zip(paths, programs, strict=True)]
