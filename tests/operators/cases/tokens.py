"""Choosing the next token. tests/generation holds these rules against transformers'."""

import numpy as np

from tests.operators.harness import Case, floats, given, integers
from wgtorch.ops.sampling import NEXT_TOKEN, TOP_LOGPROBS, Choice


def case(logits, **choice):
    history, bans = integers(1, 300, low=0, high=40), integers(logits.shape[-1], low=0, high=2)
    settings = given(np.float32(Choice(**choice)))
    return Case(NEXT_TOKEN, logits, history, bans, settings, precisions=("float32",))


CASES = [
    case(floats(1, 8197), repetition_penalty=1.5),
    case(floats(1, 1031, scale=3), temperature=0.7, top_k=50, top_p=0.9, seed_low=5),
    case(given(np.full(41, np.nan))),
    case(floats(1, 43), presence_penalty=0.5, frequency_penalty=-0.3, first=250),
    Case(
        TOP_LOGPROBS,
        floats(3, 1031, scale=3),
        integers(3, 1, low=0, high=1031),
        given(np.float32([Choice(logprobs=count) for count in (21, 0, 1)])),
        precisions=("float32",),
    ),
]
