"""A generator that the second release stored, whose position is a size."""

import json
from dataclasses import fields
from pathlib import Path

import wgtorch
from wgtorch.program.generation import Generation, Settings

STORED = Path(__file__).with_name("version-2") / "generator"
PROMPT = [3, 4, 5, 6, 7, 8, 9]
GREEDY, OF_THREE_BEAMS = [8, 2, 9, 16, 31, 12, 25, 16], [8, 11, 16, 5, 16, 17, 14, 16]
"""From transformers' generate, on the model that it was exported from."""


def test_a_generator_generates(device):
    program = wgtorch.load(STORED)
    with wgtorch.Generator(program, device, batch=2) as generator:
        first, second = (generator.generate(PROMPT, max_new_tokens=n) for n in (8, 5))
        assert (list(second), list(first)) == (GREEDY[:5], GREEDY)
        assert list(generator.generate(PROMPT, max_new_tokens=8, num_beams=3)) == OF_THREE_BEAMS


def test_settings_that_came_later_have_their_defaults(tmp_path):
    program = wgtorch.load(STORED)
    # `wgtorch generate` names every setting, given or not.
    changed = Generation.of(program).settings.changed({"num_beams": None, "max_length": 9})
    assert (changed.num_beams, changed.max_length) == (1, 9)
    wgtorch.bundle(program, tmp_path, demo=False)
    settings = json.loads((tmp_path / "bundle.json").read_bytes())["generation"]["settings"]
    assert (len(settings), settings["numBeams"]) == (len(fields(Settings)), 1)
