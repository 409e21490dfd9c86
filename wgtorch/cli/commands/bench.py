"""`wgtorch bench` and `wgtorch tune`."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import box
from rich.table import Table

from wgtorch.cli.console import console, format_bytes, plain, print_json, say
from wgtorch.cli.input_files import program_inputs
from wgtorch.cli.options.running import DeviceOption, InputsOption, JsonOption, ProgramArgument
from wgtorch.cli.options.shapes import SizesOption, given_sizes
from wgtorch.cli.progress import step
from wgtorch.errors import require
from wgtorch.ops.core.sizes import Point, describe
from wgtorch.program.loading import load
from wgtorch.program.model import Program
from wgtorch.program.networks import Model, programs_of, sizes_for
from wgtorch.writing import write_file

if TYPE_CHECKING:
    from wgtorch.runtime.gpu.profiling import Benchmark


def bench(
    program: ProgramArgument,
    inputs: InputsOption = None,
    sizes: SizesOption = None,
    runs: Annotated[int, typer.Option(min=1, help="How many runs to time.")] = 50,
    top: Annotated[
        int, typer.Option(min=0, help="How many of the slowest dispatches to list.")
    ] = 15,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the profile as a Chrome trace.")
    ] = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure latency, load time and memory, and profile each dispatch."""
    from wgtorch.runtime.gpu.profiling import benchmark, chrome_trace

    loaded = load(program)
    point = given_sizes(loaded, sizes)
    with step("Measuring"):
        result = benchmark(loaded, _arrays(loaded, inputs, point), device, runs, point)
    if trace is not None:
        require(result.dispatch_count, "the program has no dispatches, so there is no trace")
        require(result.dispatches, f"{result.adapter} gave no timestamps, so there is no trace")
        write_file(trace, json.dumps(chrome_trace(result.dispatches)).encode())
    if as_json:
        print_json(dataclasses.asdict(result))
    else:
        _print_benchmark(result, top)


def tune(
    program: ProgramArgument,
    inputs: InputsOption = None,
    sizes: SizesOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Time every kernel candidate on this adapter, and save the fastest right ones."""
    from wgtorch.runtime.gpu import tuning, tuning_file
    from wgtorch.runtime.gpu.device import open_device

    loaded, opened = load(program), open_device(device)
    point = given_sizes(loaded, sizes)
    with step("Tuning") as progress:
        results = [
            result
            for each, arrays in _with_inputs(loaded, _arrays(loaded, inputs, point), opened)
            for result in tuning.tune(each, opened, arrays, progress, sizes_for(each, point))
        ]
    file = tuning_file.update(opened.info, {result.key: result.choice for result in results})
    before = sum(r.uses * r.microseconds[r.default] for r in results) / 1e3
    after = sum(r.uses * r.microseconds[r.choice] for r in results) / 1e3
    if as_json:
        report = {"adapter": opened.name, "file": str(file), "before_ms": before, "after_ms": after}
        print_json({**report, "problems": [dataclasses.asdict(result) for result in results]})
    else:
        changed = sum(result.choice != result.default for result in results)
        summary = f"{changed} of {len(results)} problems have a faster kernel on {opened.name}"
        say(f"{summary}: {before:.3f} ms of kernels became {after:.3f} ms.")
        for result in results:
            for name in result.rejected:
                say(f"{name} gave another answer on {result.key}", "red")
        say(f"Saved to {file}, which every later run reads.", "dim")
    if any(result.rejected for result in results):
        raise typer.Exit(1)


def _with_inputs(
    whole: Program | Model, arrays: list[Any] | None, device: Any
) -> list[tuple[Program, list[Any] | None]]:
    from wgtorch.reference.networks import inputs_by_program
    from wgtorch.runtime.gpu.runner import Runner

    if isinstance(whole, Program) or arrays is None:
        return [(each, arrays) for each in programs_of(whole).values()]

    def run(name: str, given: list[Any]) -> list[Any]:
        with Runner(whole.programs[name], device) as runner:
            return runner.run(*given)

    found = inputs_by_program(whole, arrays, run)
    return [(each, found[name]) for name, each in whole.programs.items()]


def _arrays(program: Program | Model, paths: list[Path] | None, sizes: Point) -> list[Any] | None:
    return program_inputs(program, paths, program.metadata, sizes) if paths else None


def _print_benchmark(result: Benchmark, top: int) -> None:
    latency = "  ".join(f"{name} {ms:.3f}" for name, ms in result.latency_ms.items())
    memory = ", ".join(f"{role} {format_bytes(n)}" for role, n in result.memory_bytes.items())
    summary = Table.grid(padding=(0, 2))
    for label, text in (
        ("adapter", result.adapter),
        ("backend", result.library),
        *([("sizes", describe(result.sizes))] if result.sizes else []),
        ("latency", f"{latency} ms, over {result.runs} runs".replace("p0 ", "best ")),
        ("resident", f"{result.resident_ms:.3f} ms a run, with inputs and outputs on the GPU"),
        ("load", f"{result.load_ms:.0f} ms, then {result.first_run_ms:.1f} ms for the first run"),
        ("memory", memory),
        ("dispatches", result.dispatch_count),
    ):
        summary.add_row(plain(label, "bold"), plain(text))
    console.print(summary)
    if result.dispatch_count and not result.dispatches:
        say("This adapter gave no timestamps, so dispatches are not timed.", "dim")
    if not (top and result.dispatches):
        return
    total = sum(row.microseconds for row in result.dispatches)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in ("#", "µs", "share", "GFLOP/s", "GB/s"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("kernel", overflow="fold")
    table.add_column("module", overflow="fold")
    for row in sorted(result.dispatches, key=lambda row: -row.microseconds)[:top]:
        figures = (
            f"{row.index} {row.microseconds:,.1f} {row.microseconds / total:.1%} "
            f"{row.gflops:,.1f} {row.gigabytes_per_second:,.1f}"
        )
        table.add_row(*figures.split(), row.kernel, plain(row.module or row.problem))
    console.print(table)
