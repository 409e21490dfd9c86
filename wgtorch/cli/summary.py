"""What `export` and `convert` say at the end: what was made, at what cost, and what to run next."""

from __future__ import annotations

import os
import shlex
import subprocess
from collections.abc import Iterator
from pathlib import Path

from wgtorch.cli.console import format_bytes, say
from wgtorch.precision.conversion import Conversion, Quantization
from wgtorch.program.files import ProgramFiles
from wgtorch.program.generation import Generation, generates
from wgtorch.program.model import Program
from wgtorch.program.networks import Model, programs_of
from wgtorch.program.steps import FEATURES, SOURCE, encodes_pictures
from wgtorch.program.vision import sees, step_of
from wgtorch.tasks.task import Task

_PORTS_SHOWN = 3
_EXCEPTIONS = (
    "Some tensors are rescaled or kept in float32, for precision or for float16's limit of 65504: "
    "--verbose says which."
)
_TRIALS = {"text": '--text "Hello"', "audio": "-i recording.wav", "image": "-i photo.jpg"}
_TRIALS |= {
    "zero_shot": '-i photo.jpg --text "a cat" "a dog"',
    "question": '--text "Who wrote it?" "Ada wrote it in 1843."',
    "diffusion": '--text "a red fox" -o fox.png',
    "voice": '--text "Hello" -o hello.wav',
    "click_mask": "-i photo.jpg --point 120,80 -o mask.png",
}


def summarise(
    whole: Program | Model, path: Path, verbose: bool, source: Path | None = None, fixed: str = ""
) -> None:
    """`path` is the JSON that was written, and `source` the one that it was converted from.

    `fixed` gives the sizes that no longer vary.
    """
    generator = step_of(whole) if generates(whole) or sees(whole) else None
    task, programs = Task.recorded(whole.metadata), programs_of(whole)
    kind = "a generator" if generator else "a program"
    kind = f"a model of {', '.join(programs)}" if isinstance(whole, Model) else kind
    kind += f" for the {task.answer} task" if task else ""
    size = f"{_weight_size(path)} of weights" + (f", from {_weight_size(source)}" if source else "")
    lines = [f"Wrote {path}: {kind}, with {size}."]
    if generator:
        context = Generation.of(generator).context
        lines.append(f"Its context is {context:,} tokens of prompt and reply (--context).")
    if verbose or not generator:
        lines += _shapes(whole, verbose)
    if not whole.sizes:
        lines.append(f"The shapes are fixed at {fixed}." if fixed else "The shapes are fixed.")
    costs = [
        f"{name}: " * bool(name) + line
        for name, program in programs.items()
        for line in _costs(program, verbose)
    ]
    lines += costs or ["Nothing is quantised or converted to fp16, so there is no loss from that."]
    if verbose:
        lines.append(f"It has {sum(len(each.chain) for each in programs.values()):,} calls.")
    siblings = len(list(path.parent.glob("program*.json")))
    lines.append(_next_command(typed(path.parent if siblings == 1 else path), generator, task))
    say("\n".join(lines))


def typed(path: Path) -> str:
    """A path as it is typed in this system's shell."""
    word = os.path.join(os.curdir, path) if str(path).startswith("-") else str(path)
    return subprocess.list2cmdline([word]) if os.name == "nt" else shlex.quote(word)


def _weight_size(path: Path) -> str:
    weights = ProgramFiles.named(path).weights
    return format_bytes(weights.stat().st_size if weights.exists() else 0)


def _shapes(whole: Program | Model, verbose: bool) -> Iterator[str]:
    """Unless verbose, a line each for the inputs, the outputs and the ranges."""
    for kind, ports in (("input", whole.inputs), ("output", whole.outputs)):
        lines = [f"{kind} {name}: {port.dtype} {list(port.shape)}" for name, port in ports.items()]
        if not verbose and (rest := len(lines) - _PORTS_SHOWN) > 1:
            lines[_PORTS_SHOWN:] = [f"and {rest} more"]
        yield ("\n" if verbose else "; ").join(lines) or f"It has no {kind}s."
    lines = [f"size {n}: {s.min} to {s.max}, example {s.example}" for n, s in whole.sizes.items()]
    if lines:
        yield ("\n" if verbose else "; ").join(lines)


def _costs(program: Program, verbose: bool) -> Iterator[str]:
    """The measured loss of each conversion, and its decisions if they are asked for."""
    if packed := Quantization.of(program):
        shown = verbose or len(packed.decisions) == 1
        yield from packed.describe()[0 if shown else len(packed.decisions) :]
    if half := Conversion.of(program):
        yield from half.decisions if verbose else ()
        yield f"{half.loss} {_EXCEPTIONS}" if half.decisions and not verbose else half.loss


def _next_command(path: str, generator: Program | None, task: Task | None) -> str:
    takes_only_arrays = generator and encodes_pictures(generator) and not task
    if generator and Generation.of(generator).tokenizer and not takes_only_arrays:
        hears = len(generator.input_shapes.get(SOURCE, ())) > 2
        given = _TRIALS["audio"] if hears else '--prompt "Hello"'
        given = _TRIALS["image"] if encodes_pictures(generator) else given
        if FEATURES in generator.inputs:
            given = f'{_TRIALS["image"]} --prompt "What is this?"'
        return f"Next, try it: wgtorch generate {path} {given}"
    if task and not generator:
        return f"Next, try it: wgtorch run {path} {_TRIALS.get(task.answer, _TRIALS[task.reads])}"
    return f"Next, check it on your GPU: wgtorch verify {path}"
