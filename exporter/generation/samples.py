"""Inputs of a generator's program, on which its weights are quantised and its ranges measured."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from wgtorch.errors import require
from wgtorch.exporter.generation.step import Step
from wgtorch.exporter.trace.eager import undisturbed
from wgtorch.ops.core.sizes import example, largest
from wgtorch.program.generation import Generation, vocabulary_of
from wgtorch.program.metadata import ImageSettings
from wgtorch.program.model import Program
from wgtorch.program.steps import SOURCE, Row, encodes_pictures, step_inputs, width_of
from wgtorch.reference.flow import Array
from wgtorch.tasks.inputs.images import is_picture, load_image
from wgtorch.tasks.rehearsal import made_up_picture
from wgtorch.tasks.text import Tokenizer

_PASSAGE = (
    'The ferry left at 6:45, and by noon the harbour was a grey line behind us. "How far is it '
    'now?" asked Mira. About 120 km, the captain said.\n\nTo average a list in Python, write:\n'
    "def mean(values):\n    return sum(values) / len(values)\n"
)
_MADE_UP_TOKENS = 64


def samples_of(
    step: Step, program: Program, prompts: Iterable[Any] | None
) -> Iterator[list[Array]]:
    """Each starts a text. A prompt that is longer than a chunk gives several."""
    facts, chunk = Generation.of(program), program.sizes["length"].max
    if prompts is None:
        prompts = [_made_up(program, facts)]
    listed = isinstance(prompts, Iterable) and not isinstance(prompts, str | Mapping)
    require(listed and (prompts := list(prompts)), "calibration takes a list of prompts")
    tokenizer = Tokenizer(facts.tokenizer) if facts.tokenizer else None
    for prompt in prompts:
        if encodes_pictures(program) and is_picture(prompt):
            prompt = load_image(prompt, program.input_shapes[SOURCE], program.metadata)
        elif isinstance(prompt, str):
            require(tokenizer, "calibration on texts needs tokenizer=")
            prompt = tokenizer and tokenizer.encode(prompt)
        require(not is_picture(prompt), "this model is calibrated on texts or ids, not pictures")
        array = torch.as_tensor(prompt).cpu().numpy()
        require(array.size, "a calibration prompt is empty")
        shape = program.input_shapes.get(SOURCE)
        array = array.reshape(1, -1) if array.dtype.kind in "iu" else array.astype(np.float32)
        room = largest(shape[1]) if shape else chunk
        if array.dtype.kind == "f":
            pieces = [array[None] if array.ndim + 1 == len(shape or ()) else array]
        else:
            pieces = np.split(array, range(room, array.size, room), 1)
        for piece in pieces:
            tokens = _reply(step, facts, piece, chunk) if shape else piece
            rows = [Row.alone(0, tokens.size)]
            rest = tokens.size, array.size, piece, width_of(program)
            yield step_inputs(program.input_names, tokens, rows, *rest)


def _made_up(program: Program, facts: Generation) -> Any:
    seeded = np.random.default_rng(0)
    if encodes_pictures(program) and not ImageSettings.from_metadata(program.metadata).refused:
        return made_up_picture(0)
    if SOURCE in program.input_shapes:
        source = program.inputs[SOURCE]
        if "float" in source.dtype:
            problem = "ranges are measured on made-up features. Calibration samples are safer."
            warnings.warn(problem, stacklevel=4)
            return seeded.standard_normal([example(length) for length in source.shape])
    if facts.tokenizer:
        return _PASSAGE
    return seeded.integers(vocabulary_of(program), size=min(_MADE_UP_TOKENS, facts.context))


def _reply(step: Step, facts: Generation, source: Array, count: int) -> Array:
    """What a decoder reads is its own greedy reply."""
    model, language = step.model, next(iter(facts.languages.values()), 0)
    tokens = [language if token is None else token for token in facts.opening]
    given = torch.tensor(source, device=model.device)
    given = given.to(model.dtype) if given.is_floating_point() else given
    with undisturbed(step):
        while len(tokens) < count:
            tokens.append(int(step.read(tokens, [Row.alone(0, len(tokens))], 0, given).argmax()))
    return np.array([tokens[:count]])
