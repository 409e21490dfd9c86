"""Every image processor of transformers and every data config of timm, against our pixels.

    python -m scripts.sweeps.processors [PART OF A NAME ...]

No model is needed. Each is judged on pictures that export never sees, of other sizes. The status
is 1 if one is wrong, or if what is refused differs either way from `processors_refused.py`.
"""

from __future__ import annotations

import collections
import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import skimage.data
import timm
import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

from scripts.sweeps.processors_refused import REFUSED
from wgtorch import load_image
from wgtorch.exporter.sources.processors import CLOSE, EXACT, follow, gap, sharp_picture
from wgtorch.exporter.sources.timm_models import image_settings
from wgtorch.program.metadata import ImageSettings
from wgtorch.tasks.inputs.placement import wanted_sides


def _square(side: int) -> dict[str, int]:
    return {"height": side, "width": side}


_DETECTOR = {"shortest_edge": 512, "longest_edge": 864}
_IN_PROPORTION = {"keep_aspect_ratio": True, "ensure_multiple_of": 14, "size": _square(518)}
VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "as ResNet": ("ConvNext", {"size": {"shortest_edge": 224}}),
    "as DINOv2": ("Bit", {"size": {"shortest_edge": 256}}),
    "as Depth Anything": ("DPT", _IN_PROPORTION),
    "as BEiT's DPT": ("DPT", _IN_PROPORTION | {"ensure_multiple_of": 32, "size": _square(384)}),
    "padded": ("DPT", {"do_resize": False, "do_pad": True, "size_divisor": 14}),
    "small": ("Yolos", {"size": _DETECTOR}),
    "stretched": ("Yolos", {"size": {"height": 300, "width": 500}}),
    "with a mask": ("Detr", {"size": _DETECTOR, "pad_size": _square(864)}),
    "letterboxed": (
        "RTDetr",
        {"size": {"max_height": 640, "max_width": 640}, "do_pad": True, "pad_size": _square(640)},
    ),
    "as published": ("MobileViT", {"size": {"shortest_edge": 288}, "resample": 2}),
    "by the nearest": ("EfficientNet", {"resample": 0, "size": _square(224)}),
    "with an offset": ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5}),
    "cropped": ("EfficientNet", {"do_center_crop": True, "include_top": False}),
    "in 0..255": ("ViT", {"do_rescale": False, "do_normalize": False}),
    "with one mean": ("ViT", {"image_mean": 0.3, "image_std": 0.7}),
    "not resized": ("CLIP", {"do_resize": False}),
    "not cropped": ("CLIP", {"do_center_crop": False}),
    "oblong": ("CLIP", {"crop_size": {"height": 161, "width": 240}}),
    "stretched and cropped": ("Beit", {"size": _square(257), "do_center_crop": True}),
    "at another fraction": ("PoolFormer", {"crop_pct": 0.95}),
}
"""Settings that published checkpoints have, or that take another path than a class's defaults."""

Case = Callable[[], tuple[ImageSettings, Callable[[Image.Image], Any]]]


@functools.cache
def _pictures() -> list[Image.Image]:
    sizes = [(1280, 720), (427, 640), (500, 333), (401, 400), (61, 97), (577, 203), (274, 318)]
    return [Image.fromarray(skimage.data.coffee()), *(sharp_picture(*size) for size in sizes)]


def from_transformers(name: str, settings: dict[str, Any]) -> Any:
    processor = getattr(transformers, name)(**settings)
    return follow(processor).settings, lambda picture: processor(picture)["pixel_values"][0]


def from_timm(config: dict[str, Any]) -> Any:
    return image_settings(config), timm.data.create_transform(**config)


def cases() -> Iterator[tuple[str, Case]]:
    # Of each model's classes, the one that transformers takes by default.
    names = {
        each.get("torchvision") or each.get("pil")
        for each in IMAGE_PROCESSOR_MAPPING_NAMES.values()
    }
    # TimmWrapper is nothing but a data config.
    for name in sorted(filter(None, names - {"TimmWrapperImageProcessor"})):
        yield name.replace("ImageProcessor", ""), functools.partial(from_transformers, name, {})
    for how, (name, settings) in VARIANTS.items():
        yield (
            f"{name}, {how}",
            functools.partial(from_transformers, f"{name}ImageProcessor", settings),
        )
    configs: dict[str, Any] = {}
    for name in timm.list_pretrained():
        config = timm.data.resolve_data_config(timm.get_pretrained_cfg(name).to_dict())
        # Two that differ only in their colours take the same path.
        configs.setdefault(repr(config | {"mean": 0, "std": 0}), (name, config))
        configs.setdefault(repr((config["mean"], config["std"])), (name, config))
    for name, config in dict(configs.values()).items():
        yield f"timm:{name}", functools.partial(from_timm, config)


def judge(case: Case) -> tuple[str, str]:
    """The verdict, and its reason. `close` is within two levels of 255, and `right` is exact."""
    settings, library = case()
    if settings.refused:
        return "refused", settings.refused
    worst, usual = 0.0, np.shape(library(_pictures()[0]))[1:]
    for picture in _pictures():
        expected = np.asarray(library(picture), np.float32)
        sides = wanted_sides(picture.size, settings)[1][::-1] if settings.longest else None
        shape = (len(expected), *(sides or usual))
        worst = max(
            worst, gap(load_image(picture, shape, settings.as_metadata()), expected, settings)
        )
        if worst > CLOSE:
            return "wrong", f"{worst:.0f} levels away at {picture.size}, with {settings}"
    return "right" if worst <= EXACT else "close", f"{worst:.2f} levels away"


def main(parts: list[str]) -> int:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    surprises = 0
    for name, case in cases():
        if parts and not any(part in name for part in parts):
            continue
        verdict, reason = judge(case)
        group = "timm" if ":" in name else "variants" if "," in name else "transformers"
        counts[group][verdict] += 1
        surprise = verdict == "wrong" or (verdict == "refused") != (name in REFUSED)
        surprises += surprise
        print(f"{'UNEXPECTED ' * surprise}{name}: {verdict}: {reason}", flush=True)
    for group, count in counts.items():
        print(group, *(f"{count[each]} {each}" for each in ("right", "close", "refused", "wrong")))
    return int(surprises > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
