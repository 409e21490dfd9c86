"""A task as its JavaScript twin reads it: the settings, and the shapes that go with them."""

from __future__ import annotations

import dataclasses

from wgtorch.errors import WgtorchError, require
from wgtorch.program import generation
from wgtorch.program.messages import brief
from wgtorch.program.metadata import ImageSettings
from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.tasks.inputs.lengths import example, holding, lengths_of
from wgtorch.tasks.rows import roles_of
from wgtorch.tasks.task import Task
from wgtorch.tasks.transcript import Transcript
from wgtorch.web.store import Json, Store, in_camel_case

_VIEWS = ("labels", "mask", "depth", "boxes", "picture")


def task_json(
    store: Store, program: Program | Model, view: str | None, has_sample: bool
) -> Json | None:
    """`view` stands in for the task. None if there is none that the browser can carry out."""
    require(view in (None, *_VIEWS), f"view must be one of {', '.join(_VIEWS)}, not {brief(view)}")
    task, image = Task.of(program), _image_json(program)
    if (view or has_sample) and image is None:
        inputs = ", ".join(str(list(shape)) for shape in program.input_shapes.values())
        raise WgtorchError(
            "a view or a sample needs one image input, such as [1, 3, height, width], "
            f"but this model takes {inputs or 'none'}"
        )
    if view and (task is None or view != task.answer):
        task = Task.parse({"answer": view})
    if task is None and has_sample:  # It is still something to time the model on.
        return {"answer": "tensors", "reads": "image", "image": _prepared(image, program, None)}
    if task is None or (task.reads == "image" and image is None):
        return None

    task.check(program)
    record = dataclasses.asdict(task, dict_factory=in_camel_case)
    record |= {"answer": task.answer, "reads": task.reads}
    if record.get("tokenizer"):
        record["tokenizer"] = store.add_file(record["tokenizer"].encode(), ".json")
    if task.reads == "image":
        record["image"] = _prepared(image, program, task)
    elif not generation.generates(program):
        batches, lengths = lengths_of(next(iter(program.input_shapes.values())))
        row = {"batch": holding(batches, 1), "lengths": _lengths(lengths)}
        record["row"] = row | {"roles": roles_of(program)}
        record |= {"hop": task.hop_in(program)} if isinstance(task, Transcript) else {}
    return record


def _lengths(lengths: range) -> Json:
    return {"min": lengths[0], "max": lengths[-1], "step": lengths.step}


def _image_json(program: Program | Model) -> Json | None:
    """A picture fills the first item of the batch."""
    shapes = list(program.input_shapes.items())
    if len(shapes) != 1 or not program.outputs:
        return None
    ((name, varying),) = shapes
    shape = example(varying)
    dtype = program.inputs[name].dtype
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


def _prepared(image: Json | None, program: Program | Model, task: Task | None) -> Json:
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
