"""What the demo page needs beyond the task: which view shows it, and something to start with."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from wgtorch.errors import require
from wgtorch.program import generation
from wgtorch.program.messages import located
from wgtorch.program.model import Program
from wgtorch.program.networks import Model, programs_of
from wgtorch.program.vision import sees
from wgtorch.reference.samples import synthetic_inputs
from wgtorch.web.scripts import DEMO
from wgtorch.web.store import Json, Store

_USUAL_VIEWS = {"text": "reading", "audio": "listening", "image": "looking"}
"""For a task that has no file of its own name in demo/."""
_BROWSER_FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "PNG", "WEBP")
_MADE_UP_ELEMENTS = 2**14


def page_json(
    store: Store, program: Program | Model, task: Json | None, sample: Path | None
) -> Json:
    """A model that the page cannot show has no module. It still gets the other panels."""
    generates, view, module = generation.generates(program) or sees(program), None, None
    if task:
        own = (DEMO / f"{task['answer']}.js").exists()
        module = task["answer"] if own else _USUAL_VIEWS[task["reads"]]
        view = None if task["answer"] == "tensors" else task["answer"]
    elif sees(program) or (generation.generates(program) and _takes_text(program)):
        view, module = "chat", "chatting"
    return {
        "view": view,
        "module": module,
        "sample": _add_sample(store, sample) if sample else None,
        "madeUp": [] if generates else _made_up(store, program),
    }


def _takes_text(program: Program) -> bool:
    integers = all("int" in program.tensor(index).dtype for index in program.input_ids[2:])
    return bool(generation.Generation.of(program).tokenizer and integers)


def _made_up(store: Store, whole: Program | Model) -> list[Json]:
    """Zeros would let a GPU, which saves power on them, seem faster than it is."""
    arrays = {
        f"{name}.{port}" if name else port: array
        for name, program in programs_of(whole).items()
        for port, array in zip(program.inputs, synthetic_inputs(program), strict=True)
    }
    starts = (arrays[port].ravel()[:_MADE_UP_ELEMENTS] for port in whole.inputs)
    words = (each.astype(np.float32 if each.dtype.kind == "f" else np.int32) for each in starts)
    return [store.add_file(each.tobytes(), ".bin") for each in words]


def _add_sample(store: Store, path: Path) -> Json:
    from wgtorch.tasks.inputs.image_files import opened

    with located(path), opened(path) as image:
        image.load()
        content = path.read_bytes()
    require(image.format in _BROWSER_FORMATS, f"{path}: browsers cannot show {image.format}")
    return store.add_file(content, f".{str(image.format).lower()}")
