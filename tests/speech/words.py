"""What both languages' timing of words is tried on."""

import numpy as np

SCORES = list(np.random.default_rng(0).normal(0, 2, (9, 3, 40)).astype(np.float32))
"""For each token, heads x frames."""
_SAID = ' “Well,” she said - (it\'s 3.5%)... ¿Qué?\n 你好，世界。 🙂 [ "a" ]'  # noqa: RUF001
TEXT = [*_SAID.encode(), 0xE4, *b" x", 0xE4, 0xBD]
"""Each token is a byte. It has a stray one, and ends within a character."""


def of_bytes(tokens):
    return bytes(tokens).decode(errors="replace")
