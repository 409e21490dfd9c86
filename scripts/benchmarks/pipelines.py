"""Whole pipelines, each beside the sum of its networks' own times. Nothing is downloaded.

    python -m scripts.benchmarks.pipelines prepare NAME -o results    # smolvlm, sd15, sam, mms
    python -m scripts.benchmarks.pipelines time -o results

`prepare` exports a model and runs it once, which leaves its Plans and shaders in their caches.
Several may run side by side. `time` needs no torch, and should have the GPU alone. A pipeline's
target is 1.15 times the sum of its networks' resident times, and a millisecond for each read-back.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import functools
import itertools
import json
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import wgtorch
from wgtorch.runtime.gpu.resident import GpuTensor
from wgtorch.runtime.gpu.runner import Runner
from wgtorch.runtime.gpu.stepper import Stepper
from wgtorch.tasks.rehearsal import made_up_picture

Call = Callable[[], object]
PHOTOGRAPH = 1280, 960
SLACK, READ_BACK = 1.15, 1e-3
_REPLAYING, _CALLING = 0.05, 0.5
"""Seconds for which one network, and one pipeline, is timed."""


@contextlib.contextmanager
def smolvlm(model: Any) -> Iterator[Call]:
    """The first token about a photograph that it has not seen, which makes 13 tiles."""
    picture, count = made_up_picture(0).resize(PHOTOGRAPH), itertools.count()
    content = [{"type": "image", "image": picture}, {"type": "text", "text": "What is this?"}]

    def call() -> object:
        picture.paste((*divmod(next(count), 256), 0), (0, 0, 200, 200))
        return list(generator.chat([{"role": "user", "content": content}], max_new_tokens=1))

    with wgtorch.Generator(model) as generator:
        yield call


@contextlib.contextmanager
def sd15(model: Any) -> Iterator[Call]:
    """A picture of 512 pixels in 20 guided steps."""
    with wgtorch.Pipeline(model) as paint:
        yield lambda: paint("a red fox in the snow", steps=20, seed=1)


@contextlib.contextmanager
def sam(model: Any) -> Iterator[Call]:
    """A mask after a click on a photograph that it has encoded. All its pixels are compared."""
    picture = made_up_picture(0).resize(PHOTOGRAPH)
    with wgtorch.Pipeline(model) as segment:
        yield lambda: segment(picture, points=[(600, 400)])


@contextlib.contextmanager
def sam_file(model: Any) -> Iterator[Call]:
    """The same for a JPEG, of which only the bytes are compared."""
    with tempfile.TemporaryDirectory() as folder, wgtorch.Pipeline(model) as segment:
        made_up_picture(0).resize(PHOTOGRAPH).save(file := Path(folder) / "photograph.jpg")
        yield lambda: segment(file, points=[(600, 400)])


@contextlib.contextmanager
def mms(model: Any) -> Iterator[Call]:
    """A second of speech, or a little more."""
    with wgtorch.Pipeline(model) as voice:
        speak, speed = functools.partial(voice, "the quick brown", seed=1), 4.0
        while len((sound := speak(speed=speed)).samples) < sound.rate:
            speed *= 0.95 * len(sound.samples) / sound.rate
        yield lambda: speak(speed=speed)


CASES = {case.__name__: case for case in (sam, sam_file, mms, smolvlm, sd15)}
"""Each runs the model whose name it starts with. The slowest come last."""
MODELS = [name for name in CASES if "_" not in name]


def prepare(name: str, folder: Path, *, tiny: bool) -> None:
    began = time.perf_counter()
    import torch

    from scripts.benchmarks import pipeline_models

    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        getattr(pipeline_models, name)(Path(scratch), tiny).save(folder / name)
    print(f"{name}: exported after {time.perf_counter() - began:.0f} s", flush=True)
    with CASES[name](wgtorch.load(folder / name)) as call:
        call()
    print(f"{name}: ran after {time.perf_counter() - began:.0f} s", flush=True)


def measure(call: Call) -> dict[str, Any]:
    """In milliseconds. `host` is the calling thread's CPU time, with any wait in which it spins."""
    call()
    walls: list[float] = []
    busy = time.thread_time()
    while len(walls) < 2 or sum(walls) < _CALLING:
        began = time.perf_counter()
        call()
        walls.append(time.perf_counter() - began)
    busy, whole = (time.thread_time() - busy) / len(walls), statistics.median(walls)
    networks, read_backs = _parts(call)
    resident = sum(count * seconds for count, seconds in networks)
    target = SLACK * resident + READ_BACK * read_backs
    times = {"whole": whole, "networks": resident, "target": target, "host": busy}
    return {name: round(1000 * seconds, 2) for name, seconds in times.items()} | {
        "read-backs": read_backs,
        "met": whole <= target,
        "runs": [(count, round(1000 * seconds, 3)) for count, seconds in networks],
    }


def _parts(call: Call) -> tuple[list[tuple[int, float]], int]:
    """How often a call runs each network, with its resident time, and how often it reads back."""
    counts, seconds = collections.Counter[Any](), dict[Any, float]()
    submit = Runner.submit

    def timed(runner: Runner, *args: Any, **named: Any) -> Any:
        results, inputs = submit(runner, *args, **named), runner.inputs
        counts[key := (runner, *(each.shape for each in inputs))] += 1
        if key in seconds:
            return results
        seconds[key] = _resident(lambda: submit(runner, *inputs), runner.wait)
        return submit(runner, *inputs, **named)

    def spy(kind: type, name: str) -> Any:
        return mock.patch.object(kind, name, autospec=True, side_effect=getattr(kind, name))

    with (
        mock.patch.object(Runner, "submit", timed),
        spy(Stepper, "start") as starts,
        spy(Stepper, "finish") as finishes,
        spy(GpuTensor, "numpy") as reads,
    ):
        call()
    networks = [(counts[key], seconds[key]) for key in counts]
    for stepper, point, arrays, _, keys in (each.args for each in starts.call_args_list):
        step = functools.partial(stepper.start, point, arrays, (), keys)
        networks.append((1, _resident(step, stepper.wait)))
    return networks, reads.call_count + finishes.call_count


def _resident(start: Call, wait: Call) -> float:
    """Seconds for each of many runs in a row, on inputs that are already on the GPU."""

    def mean(count: int) -> float:
        wait()
        began = time.perf_counter()
        for _ in range(count):
            start()
        wait()
        return (time.perf_counter() - began) / count

    return mean(int(np.clip(_REPLAYING / mean(1), 2, 100)))


def time_all(folder: Path, names: list[str]) -> bool:
    """Whether every case ran. `pipelines.json` has the figures of those that did."""
    figures: dict[str, Any] = {}
    for name in names:
        began = time.perf_counter()
        try:
            with CASES[name](wgtorch.load(folder / name.partition("_")[0])) as call:
                figures[name] = measure(call)
        except Exception:
            traceback.print_exc()
            continue
        print(f"{name} ({time.perf_counter() - began:.1f} s): {figures[name]}", flush=True)
        (folder / "pipelines.json").write_text(json.dumps(figures, indent=2))
    return len(figures) == len(names)


def main() -> None:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout)
    parser.add_argument("phase", choices=["prepare", "time"])
    parser.add_argument("names", nargs="*", metavar="NAME", help="by default, all")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--tiny", action="store_true", help="prepare toy models, to rehearse")
    args = parser.parse_intermixed_args()
    known = [*CASES] if args.phase == "time" else MODELS
    if not set(names := args.names or known) <= {*known}:
        parser.error(f"the names are {', '.join(known)}")
    if args.phase == "time":
        sys.exit(not time_all(args.output, names))
    for name in names:
        prepare(name, args.output, tiny=args.tiny)


if __name__ == "__main__":
    main()
