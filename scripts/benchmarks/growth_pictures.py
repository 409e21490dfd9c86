"""The cases of `growth` that read pictures."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import wgtorch

_IMAGE = {"crop": 0.875, "preparation": {"resampler": "torch"}}


def models(folder: Path, size: int) -> None:
    """One convolution gives 21 maps, and each task reads its answer from those."""
    if (folder / "labels").exists():
        return
    import torch

    torch.manual_seed(0)
    maps = torch.nn.Conv2d(3, 21, 8, 8)
    heads: dict[str, Any] = {
        "mask": maps,
        "depth": lambda x: maps(x)[:, 0],
        "boxes": lambda x: (maps(x)[:, :3, 0].mT, maps(x)[:, :4, 1].mT.sigmoid()),
        "labels": lambda x: maps(x).mean((2, 3)),
    }
    batch = ({0: torch.export.Dim("batch", min=1, max=32)},)
    for name, head in heads.items():
        program = wgtorch.export(head, (torch.randn(2, 3, 224, 224),), dynamic_shapes=batch)
        task = {"answer": name} | ({"layout": "queries"} if name == "boxes" else {})
        dataclasses.replace(program, metadata={"task": task, "image": _IMAGE}).save(folder / name)


def _scene(width: int, height: int, seed: int = 0) -> Image.Image:
    colours = np.random.default_rng(seed).integers(0, 256, (9, 12, 3), np.uint8)
    return Image.fromarray(colours).resize((width, height), Image.Resampling.BILINEAR)


def photograph(folder: Path, megapixels: int) -> None:
    """It is stored on its side, as a phone's is, which takes the most memory to read."""
    models(folder, megapixels)
    unit, exif = round((megapixels * 1e6 / 12) ** 0.5), Image.Exif()
    exif[0x0112] = 6
    if not (path := folder / f"{megapixels}.jpg").exists():
        _scene(4 * unit, 3 * unit).save(path, exif=exif)


def drawing(name: str) -> Callable[[Path, int], Any]:
    return functools.partial(_command, name)


def _command(name: str, folder: Path, megapixels: int) -> Callable[[], None]:
    from wgtorch.cli import main

    with wgtorch.Pipeline(wgtorch.load(folder / name)) as pipeline:
        pipeline(_scene(64, 48))
    words = ["run", folder / name, "-i", folder / f"{megapixels}.jpg", "--threshold", 0.1]
    words += ["-o", folder / ("out.jpg" if name == "boxes" else "out.png")]

    def work() -> None:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            status = main(list(map(str, words)))
        assert not status

    return work


def both_ways(folder: Path, count: int) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """By hand, with `load_image` and a Runner, 32 at a time; and as a list in a `Pipeline`."""
    program = wgtorch.load(folder / "labels")
    pipeline, runner = wgtorch.Pipeline(program), wgtorch.Runner(program)
    scenes = [_scene(400, 300, seed) for seed in range(count)]

    def by_hand() -> None:
        for start in range(0, count, 32):
            some = scenes[start : start + 32]
            runner.run(
                np.stack([wgtorch.load_image(s, (3, 224, 224), program.metadata) for s in some])
            )

    return by_hand, lambda: pipeline(scenes)
