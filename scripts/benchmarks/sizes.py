"""What sizes that vary cost, and what they gain over ONNX Runtime's WebGPU provider.

    python -m scripts.benchmarks.sizes

prints Markdown tables. docs/performance.md explains the measures.
"""

from __future__ import annotations

import copy
import statistics
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import wgtorch
from scripts.benchmarks.models import build
from scripts.benchmarks.runners import peer_session, steady
from wgtorch.runtime.gpu.profiling import milliseconds, warm_up

SENTENCES, PADDED = 200, 128
random = np.random.default_rng(0)


def tokens(batch: int, length: int) -> Any:
    return random.integers(30_000, size=(batch, length))


def image(height: int, width: int) -> Any:
    return random.standard_normal((1, 3, height, width), np.float32)


def against_fixed(
    name: str, program: wgtorch.Program, make: Callable[..., Any], points: Sequence[dict[str, int]]
) -> None:
    with wgtorch.Runner(program, choices={}) as runner:
        for point in points:
            x = make(**point)
            with wgtorch.Runner(program.specialise(**point), choices={}) as fixed:
                own, plain = (steady(partial(each.run, x), 50) for each in (runner, fixed))
            # Each neighbouring size is new to the runner, and comes twice with different data.
            last = list(point)[-1]
            nearby = [make(**point | {last: point[last] - n // 2}) for n in range(2, 32)]
            warm_up(partial(runner.run, x))
            times = [milliseconds(partial(runner.run, each), 1)[0] for each in nearby]
            firsts = [first / again for first, again in zip(times[::2], times[1::2], strict=True)]
            ratios = f"{own / plain:.2f} | {statistics.median(firsts):.2f}"
            sides = " x ".join(map(str, point.values()))
            print(f"| {name} | {sides} | {own:.2f} | {plain:.2f} | {ratios} |")


def export_peer(module: torch.nn.Module, folder: Path) -> None:
    example, half = (torch.tensor(tokens(1, PADDED)),), copy.deepcopy(module).half()
    for name, shapes in (("padded", None), ("varying", ({1: torch.export.Dim.DYNAMIC},))):
        path = folder / f"{name}.onnx"
        torch.onnx.export(half, example, path, dynamic_shapes=shapes, verbose=False)


def stream(module: torch.nn.Module, program: wgtorch.Program, folder: Path) -> None:
    lengths = np.clip(random.lognormal(3, 0.7, SENTENCES).astype(int), 3, PADDED)
    sentences = [tokens(1, length) for length in lengths]
    with torch.no_grad():
        expected = module(torch.tensor(sentences[0])).numpy()
    varying = peer_session(folder / "varying.onnx", capture=False)
    padded = peer_session(folder / "padded.onnx", capture=True)
    given = padded.create_ortvalue_from_shape_and_type([1, PADDED], np.int64, "webgpu")
    result = padded.create_ortvalue_from_shape_and_type([1, PADDED, 384], np.float16, "webgpu")
    binding = padded.io_binding()
    binding.bind_ortvalue_input("tokens", given)
    binding.bind_ortvalue_output(padded.get_outputs()[0].name, result)

    def captured(ids: Any) -> Any:
        """With no mask, which capture refuses: its answers are not the sentence's."""
        given.update_inplace(np.pad(ids, ((0, 0), (0, PADDED - ids.size))))
        padded.run_with_iobinding(binding)
        return [binding.copy_outputs_to_cpu()[0][:, : ids.size]]

    print(f"\n| {SENTENCES} sentences, {lengths.min()} to {lengths.max()} tokens | ms | Error |")
    print("|---|---|---|")
    with wgtorch.Runner(program, choices={}) as runner:
        for name, run, repeats in (
            ("wgtorch", runner.run, 3),
            ("The peer, at each length", lambda ids: varying.run(None, {"tokens": ids}), 1),
            (f"The peer, padded to {PADDED} and captured", captured, 3),
        ):
            taken = steady(lambda: [run(ids) for ids in sentences], repeats)  # noqa: B023
            error = np.linalg.norm(run(sentences[0])[0] - expected) / np.linalg.norm(expected)
            print(f"| {name} | {taken:.0f} | {error:.1e} |")


def main(folder: Path) -> None:
    import timm

    dim = torch.export.Dim
    text, _ = build("MiniLM-L6", Path())
    shapes = ({0: dim("batch", min=1, max=32), 1: dim("length", min=1, max=512)},)
    encoder = wgtorch.export(
        text, torch.tensor(tokens(2, 24)), dynamic_shapes=shapes, precision="fp16"
    )
    shapes = ({2: dim("height", min=32, max=1024), 3: dim("width", min=32, max=1024)},)
    example, vision = torch.tensor(image(224, 224)), timm.create_model("resnet18").eval()
    classifier = wgtorch.export(vision, example, dynamic_shapes=shapes, precision="fp16")

    export_peer(text, folder)

    print("| Model | Size | Varying, ms | Fixed, ms | Ratio | First run over a repeated one |")
    print("|---|---|---|---|---|---|")
    points = [{"batch": b, "length": n} for b, n in ((1, 16), (1, 128), (8, 64), (32, 512))]
    against_fixed("MiniLM-L6", encoder, tokens, points)
    points = [{"height": h, "width": w} for h, w in ((224, 224), (480, 640), (1024, 1024))]
    against_fixed("resnet18", classifier, image, points)
    stream(text, encoder, folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
