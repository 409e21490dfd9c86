"""A task as its JavaScript twin reads it: the settings, and the shapes that go with them."""

from __future__ import annotations

import dataclasses

from wgtorch.errors import WgtorchError, require
from wgtorch.program import generation
from wgtorch.program.messages import brief
from wgtorch.program.metadata import ImageSettings
from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.program.steps import SOURCE
from wgtorch.program.vision import sees
from wgtorch.tasks.inputs.lengths import example, holding, lengths_of
from wgtorch.tasks.looking import takes_a_picture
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
    task = Task.of(program)
    if task and task.programs:
        require(view is None, f"the {task.answer} task has its own view: leave out the view")
        return _settings(store, program, task) | _programs_json(program, task)
    if sees(program):  # Its page is a chat, which attaches a sample to the first message.
        require(view is None, "a chat about pictures has its own view: leave out the view")
        return None
    image = _image_json(program)
    if ImageSettings.from_metadata(program.metadata).refused and not (view or has_sample):
        return None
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

    record = _settings(store, program, task)
    if task.reads == "image":
        record["image"] = _prepared(image, program, task)
    elif not generation.generates(program):
        record["row"] = _row_json(program)
        record |= {"hop": task.hop_in(program)} if isinstance(task, Transcript) else {}
    return record


def _settings(store: Store, program: Program | Model, task: Task) -> Json:
    task.check(program)
    record = dataclasses.asdict(task, dict_factory=in_camel_case)
    record |= {"answer": task.answer, "reads": task.reads}
    record.pop("mel", None)  # The page gets its program.
    if record.get("tokenizer"):
        record["tokenizer"] = store.add_file(record["tokenizer"].encode(), ".json")
    if others := record.get("moreTokenizers"):
        record["moreTokenizers"] = [store.add_file(each.encode(), ".json") for each in others]
    return record


def _programs_json(model: Program | Model, task: Task) -> Json:
    """For each program that the task drives, what a task on that program alone would have."""
    assert isinstance(model, Model)
    programs: Json = {name: {} for name in task.programs}
    for name, reads in task.programs.items():
        if reads == "image":
            programs[name]["image"] = _prepared(_image_json(model.programs[name]), model, task)
        elif reads == "text":
            programs[name]["row"] = _row_json(model.programs[name])
    return {"programs": programs, "connections": model.connections}


def preparation_json(program: Program) -> Json:
    """How a picture fills its first input."""
    return _prepared(_image_json(program, 1), program, None)


def _row_json(program: Program | Model) -> Json:
    batches, lengths = lengths_of(next(iter(program.input_shapes.values())))
    return {"batch": holding(batches, 1), "lengths": _lengths(lengths), "roles": roles_of(program)}


def _lengths(lengths: range) -> Json:
    return {"min": lengths[0], "max": lengths[-1], "step": lengths.step}


def _image_json(program: Program | Model, inputs: int | None = None) -> Json | None:
    """A picture fills the first item of the batch."""
    shapes = list(program.input_shapes.items())[:inputs]
    if generation.generates(program):
        shapes = [(name, shape) for name, shape in shapes if name == SOURCE]
    if not takes_a_picture(dict(shapes)) or not program.outputs:
        return None
    name, varying = shapes[0]
    shape = example(varying)
    dtype = program.inputs[name].dtype
    if 0 in shape or not dtype.startswith(("float", "uint8")):
        return None
    planar = shape[1] in (1, 3)
    channels, *sides = (1, 3, 2) if planar else (3, 2, 1)
    if shape[channels] not in (1, 3):
        return None
    return {
        "frame": [shape[axis] for axis in sides],
        "sides": [_lengths(lengths_of(varying)[axis]) for axis in sides],
        "channels": shape[channels],
        "channelsLast": not planar,
        "integer": dtype == "uint8",
        "masked": len(shapes) == 2,
    }


def _prepared(image: Json | None, program: Program | Model, task: Task | None) -> Json:
    assert image is not None
    settings = ImageSettings.from_metadata(program.metadata)
    settings.check(image["channels"])
    settings = task.preparation(settings) if task else settings
    colours = {name: (list(getattr(settings, name)) * 3)[:3] for name in ("mean", "std", "fill")}
    follows = getattr(task, "layout", None) != "rows"  # A letterbox has the example's sides.
    return image | vars(settings) | colours | {"follows": follows}
