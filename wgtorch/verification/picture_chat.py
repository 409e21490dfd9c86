"""What the two programs of a chat about pictures are given, when it is asked one question."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from wgtorch.errors import require
from wgtorch.program.generation import Generation
from wgtorch.program.metadata import ImageSettings
from wgtorch.program.networks import Model
from wgtorch.program.steps import LENGTH, width_of
from wgtorch.program.vision import TEXT, VISION, Vision
from wgtorch.reference.flow import Array
from wgtorch.tasks.rehearsal import made_up_picture


def modules_of(module: Any) -> Any:
    """Both programs come from the one model of transformers."""
    if module is None or hasattr(module, "items"):
        return module
    from wgtorch.exporter.generation.picture_step import encoder_of, reads_pictures

    sees = hasattr(getattr(module, "config", None), "model_type") and reads_pictures(module)
    require(sees, f"{type(module).__name__} does not chat about pictures")
    require(not module.training, "the model is in training mode: call model.eval() first")
    return {VISION: encoder_of(module), TEXT: module}


def question_runs(
    model: Model, given: Any, encode: Callable[[list[Array]], Sequence[Array]]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each program's name, with its inputs as `verify` takes them.

    `given` is a message, a picture, or None. `encode` runs the vision program, on every tile. The
    first tile is the one to check call by call.
    """
    from wgtorch.tasks.generation.pictures import PictureCodec, tiles_of
    from wgtorch.tasks.generation.rehearsal import asking, rehearsed_prompt, steps_of

    encoder, step = model.programs[VISION], model.programs[TEXT]
    facts, vision = Generation.of(step), Vision.of(step)
    require(facts.tokenizer, "this model has no tokenizer")
    assert facts.tokenizer is not None
    codec = PictureCodec(facts.tokenizer, facts.context, vision)
    if given is None:  # Where tokens follow from its size, a small one fits a short context.
        given = made_up_picture(0).reduce(4 if vision.patching else 1)
    message = given if isinstance(given, Mapping) else asking([given])
    plain = codec.encode_chat([message], {})
    require(plain.pictures, "this model is checked on a message that has a picture")
    problem = f"the message has {len(plain):,} tokens, and the context is {facts.context:,}"
    require(len(plain) <= facts.context, problem)
    shape, *_ = encoder.input_shapes.values()
    settings = ImageSettings.from_metadata(encoder.metadata)
    yield VISION, {"inputs": next(tiles_of(plain.pictures[0], vision, shape, settings))}

    def features(picture: Any) -> list[Array]:
        return [encode(tile)[0] for tile in tiles_of(picture, vision, shape, settings)]

    prompt, chunk = rehearsed_prompt(codec, message, features), step.sizes[LENGTH].max
    steps = steps_of(prompt, step.input_names, chunk, facts.context, width_of(step))
    yield TEXT, {"steps": [tuple(each.values()) for each in steps]}
