"""What the two programs of a chat about pictures are given, when it is asked one question."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from wgtorch.errors import require
from wgtorch.program.generation import Generation
from wgtorch.program.metadata import ImageSettings
from wgtorch.program.networks import Model
from wgtorch.program.steps import LENGTH, width_of
from wgtorch.program.vision import TEXT, VISION, Vision
from wgtorch.reference.flow import Array
from wgtorch.runtime.gpu.device import DeviceChoice
from wgtorch.runtime.gpu.runner import Runner
from wgtorch.tasks.rehearsal import made_up_picture


def modules_of(module: Any) -> Any:
    """Both programs come from the one model of transformers."""
    if module is None or hasattr(module, "items"):
        return module
    from wgtorch.exporter.generation.picture_step import FAMILIES, TileEncoder

    family = getattr(getattr(module, "config", None), "model_type", None)
    require(family in FAMILIES, f"{type(module).__name__} does not chat about pictures")
    require(not module.training, "the model is in training mode: call model.eval() first")
    return {VISION: TileEncoder(module).eval(), TEXT: module}


def check_question(
    model: Model, given: Any, check: Callable[..., None], device: DeviceChoice
) -> None:
    """`given` is a message, a picture, or None. `check(name, **inputs)` verifies one program.

    Every tile is encoded on the device, and the first is checked call by call.
    """
    from wgtorch.tasks.generation.pictures import PictureCodec, tiles_of
    from wgtorch.tasks.generation.rehearsal import asking, rehearsed_prompt, steps_of

    encoder, step = model.programs[VISION], model.programs[TEXT]
    facts, vision = Generation.of(step), Vision.of(step)
    require(facts.tokenizer, "this model has no tokenizer")
    assert facts.tokenizer is not None
    codec = PictureCodec(facts.tokenizer, facts.context, vision)
    picture = made_up_picture(0) if given is None else given
    message = given if isinstance(given, Mapping) else asking([picture])
    plain = codec.encode_chat([message], {})
    require(plain.pictures, "this model is checked on a message that has a picture")
    problem = f"the message has {len(plain):,} tokens, and the context is {facts.context:,}"
    require(len(plain) <= facts.context, problem)
    (shape,), settings = (
        encoder.input_shapes.values(),
        ImageSettings.from_metadata(encoder.metadata),
    )
    check(VISION, inputs=[next(tiles_of(plain.pictures[0], vision, shape, settings))])
    with Runner(encoder, device) as runner:

        def encode(each: Any) -> list[Array]:
            return [runner.run(tile)[0] for tile in tiles_of(each, vision, shape, settings)]

        prompt = rehearsed_prompt(codec, message, encode)
    steps = steps_of(prompt, step.sizes[LENGTH].max, facts.context, width_of(step))
    check(TEXT, steps=[tuple(each.values()) for each in steps])
