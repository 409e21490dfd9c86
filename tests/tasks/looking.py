"""Programs that show how a picture was prepared, and settings that take every path."""

import numpy as np

from tests.operators.variable import size
from wgtorch import Builder
from wgtorch.ops.core.sizes import largest, smallest
from wgtorch.program.metadata import ImageSettings
from wgtorch.tasks.inputs.placement import place
from wgtorch.tasks.looking import MASK

SCALED = {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4]}
# The settings, the input's height and width or None where they vary, and whether it has a mask.
PREPARATIONS = {
    "of Pillow": ({"crop": 0.8, "interpolation": "lanczos"}, (12, 12)),
    "of torch": (
        {"crop": 0.8, "fit": "cover", "align": "floor", "interpolation": "bicubic"}
        | {"resampler": "torch", "bgr": True},
        (12, 12),
    ),
    "with no rounding": (
        {"resampler": "float", "antialias": False, "interpolation": "bicubic"},
        (30, 9),
    ),
    "with a mask": (
        {"fit": "contain", "align": "start", "fill": SCALED["mean"], "interpolation": "nearest"}
        | {"resampler": "torch"},
        (16, 16),
        True,
    ),
    "in proportion": (
        {"fit": "closest", "size": [16, 16], "multiple": 4, "rounding": "even", "longest": 40},
        None,
    ),
}


def echo(settings, sides, masked=False):
    """Its features are its input, with 10 added where the mask is 1."""
    b = Builder()
    x = b.input("image", (1, 3, *(sides or [size(name, 4, 40, 16) for name in "hw"])))
    if masked:
        mask = b.call("aten.mul.Tensor", b.input(MASK, (1, *sides), "int64"), 10.0)
        x = b.call("aten.add.Tensor", x, mask)
    metadata = ImageSettings(**SCALED, **settings).as_metadata() | {"task": {"answer": "features"}}
    return b.build([b.call("aten.view_copy.default", x, [1, -1])], metadata=metadata)


def mapper(answer, channels, batch=1):
    """Its scores are the first channels of a 7 x 9 picture."""
    b = Builder()
    x = b.input("image", (batch, 3, 7, 9))
    y = b.call("aten.slice_copy.Tensor", x, 1, 0, channels, 1)
    metadata = {"task": {"answer": answer}, "image": {"mean": [0.45, 0.35, 0.25], "std": [0.1]}}
    return b.build([y], metadata=metadata)


def placements():
    """Python's `place`, and arguments for it in the form that JavaScript's takes."""
    free = [size(name, 1, 4000, 224) for name in "wh"]
    rules = [
        {"edges": [800, 1333], "fit": "cover", "multiple": 16, "longest": 4000},
        {"fit": "closest", "size": [518, 518], "multiple": 14, "rounding": "even", "longest": 4000},
        {"fit": "own", "pad": 14, "align": "floor", "longest": 4000},
        {"fit": "cover", "size": [64, 64], "multiple": 32, "rounding": "ceil", "longest": 4000},
        {"crop": 1.15},
        {"crop": 0.9, "fit": "stretch"},
        *({"crop": 1.1, "fit": f, "rounding": r} for f in ("cover", "contain") for r in ROUNDINGS),
    ]
    random = np.random.default_rng(0)
    for rule in rules:
        settings, allowed = ImageSettings(**rule), free if "longest" in rule else [224, 160]
        sides = [range(smallest(each), largest(each) + 1) for each in allowed]
        image = vars(settings) | {"frame": [224, 160], "sides": sides, "follows": "longest" in rule}
        for own in ([450, 300], random.integers(300, 2000, 2).tolist()):
            yield (lambda _, own, how=(allowed, settings): place(own, *how)), image, own


ROUNDINGS = ("floor", "even", "half-up")
