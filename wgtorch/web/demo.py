"""What the demo page needs to know: how a picture becomes the input, and how to draw the result."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from wgtorch.errors import WgtorchError, require
from wgtorch.ops.core.layout import Shape
from wgtorch.program.messages import brief, located
from wgtorch.program.metadata import ImageSettings
from wgtorch.program.model import Program
from wgtorch.program.sizing import example_sizes
from wgtorch.runtime.compiler.plan import Plan, Port
from wgtorch.web.store import Json, Store

_VIEWS: dict[str, tuple[str, Callable[[Shape], bool]]] = {
    "labels": ("[batch, classes]", lambda shape: len(shape) > 1 and set(shape[2:]) <= {1}),
    "mask": ("[batch, classes, height, width]", lambda shape: len(shape) in (3, 4)),
    "depth": ("[batch, 1, height, width]", lambda shape: len(shape) == 3 or shape[1:-2] == (1,)),
    "boxes": ("[batch, 4 + classes, boxes]", lambda shape: len(shape) == 3 and shape[1] > 4),
}
_BROWSER_FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "PNG", "WEBP")


def demo_json(
    store: Store, program: Program, plan: Plan, view: str | None, sample: Path | None
) -> Json | None:
    """None for a model that the page cannot show: it still gets the benchmark and verification."""
    require(view in (None, *_VIEWS), f"view must be one of {', '.join(_VIEWS)}, not {brief(view)}")
    plan = plan.at(example_sizes(program))
    image = _image_json(plan.inputs[0]) if len(plan.inputs) == 1 and plan.outputs else None
    if image is not None:
        view = view or _guess_view(program, plan.outputs[0])
    if view is None and sample is None:
        return None
    if image is None:
        inputs = ", ".join(f"{port.dtype} {list(port.shape)}" for port in plan.inputs)
        raise WgtorchError(
            "the demo page needs one image input, such as [1, 3, height, width], "
            f"but this model takes {inputs or 'none'}"
        )
    output = plan.outputs[0]
    got = f"{output.dtype} {list(output.shape)}"
    if view is None:
        raise WgtorchError(f"choose a view ({', '.join(_VIEWS)}) for a first output of {got}")
    wanted = f"the {view} view needs a first output of floats, {_VIEWS[view][0]}"
    require(_fits(view, output), f"{wanted}, but this model gives {got}")
    if (labels := program.metadata.get("labels")) and view in ("labels", "boxes"):
        classes = output.shape[1] - 4 * (view == "boxes")
        require(len(labels) == classes, f"there are {len(labels)} labels for {classes} classes")
    return {
        "view": view,
        "image": image | _preparation_json(program, view, image["channels"]),
        "sample": _add_sample(store, sample) if sample else None,
    }


def _fits(view: str, output: Port) -> bool:
    drawable = output.dtype.startswith("float") and 0 not in output.shape
    return drawable and _VIEWS[view][1](output.shape)


def _guess_view(program: Program, output: Port) -> str | None:
    makers = [call.name for call in program.chain if program.output_ids[0] in program.writes(call)]
    if _fits("labels", output):
        return "labels"
    if _fits("depth", output) and len(output.shape) == 4:
        return "mask" if makers == ["aten.sigmoid.default"] else "depth"
    return "boxes" if _fits("boxes", output) and makers == ["aten.cat.default"] else None


def _image_json(port: Port) -> Json | None:
    """A picture fills the first item of the batch."""
    if len(port.shape) != 4 or 0 in port.shape or not port.dtype.startswith(("float", "uint8")):
        return None
    planar = port.shape[1] in (1, 3)
    channels, height, width = port.shape[1:] if planar else (port.shape[3], *port.shape[1:3])
    if channels not in (1, 3):
        return None
    return {
        "width": width,
        "height": height,
        "channels": channels,
        "channelsLast": not planar,
        "integer": port.dtype == "uint8",
    }


def _preparation_json(program: Program, view: str, channels: int) -> Json:
    settings = ImageSettings.from_metadata(program.metadata)
    for name, numbers in (("mean", settings.mean), ("std", settings.std)):
        problem = f"{name} has {len(numbers)} numbers, for {channels} channels"
        require(len(numbers) in (1, channels), problem)
    # A result that is drawn over the picture must cover all of it.
    fits = {"labels": "crop" if settings.crop else "stretch", "boxes": "letterbox"}
    return {
        "mean": (list(settings.mean) * 3)[:3],
        "std": (list(settings.std) * 3)[:3],
        "fit": fits.get(view, "stretch"),
        "crop": settings.crop or 1,
        "cubic": settings.interpolation in ("bicubic", "lanczos"),
    }


def _add_sample(store: Store, path: Path) -> Json:
    from wgtorch.tasks.image_files import opened

    with located(path), opened(path) as image:
        image.load()
        content = path.read_bytes()
    require(image.format in _BROWSER_FORMATS, f"{path}: browsers cannot show {image.format}")
    return store.add_file(content, f".{str(image.format).lower()}")
