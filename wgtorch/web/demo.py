"""What the demo page needs to know: the program's task, and the shapes that go with it."""

from __future__ import annotations

import dataclasses
from pathlib import Path

import numpy as np

from wgtorch.errors import WgtorchError, require
from wgtorch.program import generation
from wgtorch.program.messages import brief, located
from wgtorch.program.metadata import ImageSettings
from wgtorch.program.model import Program
from wgtorch.reference.samples import synthetic_inputs
from wgtorch.tasks.inputs.lengths import example, holding, lengths_of
from wgtorch.tasks.rows import roles_of
from wgtorch.tasks.task import Task
from wgtorch.tasks.transcript import Transcript
from wgtorch.web.store import Json, Store

_VIEWS = ("labels", "mask", "depth", "boxes", "picture")
_MODULES = {"text": "reading", "audio": "listening", "image": "looking"}
_BROWSER_FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "PNG", "WEBP")
_MADE_UP_ELEMENTS = 2**14


def demo_json(store: Store, program: Program, view: str | None, sample: Path | None) -> Json:
    """A model that the page cannot show has no module. It still gets the other panels."""
    require(view in (None, *_VIEWS), f"view must be one of {', '.join(_VIEWS)}, not {brief(view)}")
    task, image = Task.of(program), _image_json(program)
    if (view or sample) and image is None:
        inputs = ", ".join(str(list(shape)) for shape in program.input_shapes.values())
        raise WgtorchError(
            "a view or a sample needs one image input, such as [1, 3, height, width], "
            f"but this model takes {inputs or 'none'}"
        )
    if view and (task is None or view != task.answer):
        task = Task.parse({"answer": view})
    page: Json = {"view": None, "module": None, "task": None, "madeUp": []}
    page["sample"] = _add_sample(store, sample) if sample else None
    if not generation.generates(program):
        page["madeUp"] = _made_up(store, program)
    elif task is None and _takes_text(program):
        return page | {"view": "chat", "module": "chatting"}

    if task is None or (task.reads == "image" and image is None):
        # With no task, a sample is still something to time the model on.
        shown = {"module": "looking", "image": _prepared(image, program, None)} if sample else {}
        return page | shown
    task.check(program)
    settings = dataclasses.asdict(task) | {"answer": task.answer}
    page |= {"view": task.answer, "module": _MODULES[task.reads], "task": settings}
    if task.reads == "image":
        module = "redrawing" if task.answer == "picture" else "looking"
        return page | {"module": module, "image": _prepared(image, program, task)}
    if tokenizer := settings.get("tokenizer"):
        page["task"]["tokenizer"] = store.add_file(tokenizer.encode(), ".json")
    if settings.get("mel"):
        return page
    page["task"]["hop"] = task.hop_in(program) if isinstance(task, Transcript) else None
    batches, lengths = lengths_of(next(iter(program.input_shapes.values())))
    row = {"batch": holding(batches, 1), "lengths": _lengths(lengths), "roles": roles_of(program)}
    return page | {"row": row}


def _takes_text(program: Program) -> bool:
    integers = all("int" in program.tensor(index).dtype for index in program.input_ids[2:])
    return bool(generation.Generation.of(program).tokenizer and integers)


def _made_up(store: Store, program: Program) -> list[Json]:
    """Zeros would let a GPU, which saves power on them, seem faster than it is."""
    starts = (array.ravel()[:_MADE_UP_ELEMENTS] for array in synthetic_inputs(program))
    words = (each.astype(np.float32 if each.dtype.kind == "f" else np.int32) for each in starts)
    return [store.add_file(each.tobytes(), ".bin") for each in words]


def _lengths(lengths: range) -> Json:
    return {"min": lengths[0], "max": lengths[-1], "step": lengths.step}


def _image_json(program: Program) -> Json | None:
    """A picture fills the first item of the batch."""
    shapes = list(program.input_shapes.items())
    if len(shapes) != 1 or not program.output_ids:
        return None
    ((name, varying),) = shapes
    shape = example(varying)
    dtype = program.tensor(program.input_ids[program.input_names.index(name)]).dtype
    if len(shape) != 4 or 0 in shape or not dtype.startswith(("float", "uint8")):
        return None
    planar = shape[1] in (1, 3)
    channels, *sides = (1, 3, 2) if planar else (3, 2, 1)
    if shape[channels] not in (1, 3):
        return None
    return {
        "size": [shape[axis] for axis in sides],
        "sides": [_lengths(lengths_of(varying)[axis]) for axis in sides],
        "channels": shape[channels],
        "channelsLast": not planar,
        "integer": dtype == "uint8",
    }


def _prepared(image: Json | None, program: Program, task: Task | None) -> Json:
    assert image is not None
    settings, channels = ImageSettings.from_metadata(program.metadata), image["channels"]
    for name, numbers in (("mean", settings.mean), ("std", settings.std)):
        problem = f"{name} has {len(numbers)} numbers, for {channels} channels"
        require(len(numbers) in (1, channels), problem)
    # A result that is drawn over the picture must cover all of it.
    answer = getattr(task, "layout", task.answer) if task else None
    fit = {"labels": "crop" if settings.crop else "stretch", "rows": "letterbox"}
    return image | {
        "mean": (list(settings.mean) * 3)[:3],
        "std": (list(settings.std) * 3)[:3],
        "fit": fit.get(answer or "", "stretch"),
        "crop": settings.crop or 1,
        "interpolation": settings.interpolation,
        "edges": settings.edges if answer == "queries" else None,
    }


def _add_sample(store: Store, path: Path) -> Json:
    from wgtorch.tasks.inputs.image_files import opened

    with located(path), opened(path) as image:
        image.load()
        content = path.read_bytes()
    require(image.format in _BROWSER_FORMATS, f"{path}: browsers cannot show {image.format}")
    return store.add_file(content, f".{str(image.format).lower()}")
