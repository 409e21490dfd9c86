"""The sampler's rules for timestamps are transformers', in their definition and on the GPU."""

import numpy as np
import torch
import transformers

import wgtorch
from wgtorch.ops.sampling import NEXT_TOKEN, Choice
from wgtorch.reference.evaluation import evaluate

TOKENS, END, NO_TIMESTAMPS, LATEST, LENGTH = 1301, 1000, 1010, 5, 9
RULES = [END, NO_TIMESTAMPS, NO_TIMESTAMPS + 1 + LATEST]


def steps():
    """Random histories, with logits that make text and timestamps about as likely to win."""
    random = np.random.default_rng(0)
    for _ in range(300):
        times = np.sort(random.integers(NO_TIMESTAMPS + 1, TOKENS, LENGTH))
        history = np.where(random.random(LENGTH) < 0.5, times, random.integers(END, size=LENGTH))
        first = int(random.integers(LENGTH - 4, LENGTH + 1))
        history[first - 1] = NO_TIMESTAMPS - (random.random() < 0.9)
        logits = random.normal(0, 1, TOKENS).astype(np.float32)
        logits[NO_TIMESTAMPS + 1 :] -= random.uniform(0, 4)
        logits[random.choice([3, END, NO_TIMESTAMPS, times[-1]])] += 3
        yield (
            logits[None],
            history[None],
            np.zeros(TOKENS, np.uint8),
            np.float32(Choice(first=first)),
        )


def test_the_rules_are_those_of_transformers(device):
    config = transformers.GenerationConfig(
        eos_token_id=END, no_timestamps_token_id=NO_TIMESTAMPS, max_initial_timestamp_index=LATEST
    )
    builder, chosen = wgtorch.Builder(), []
    inputs = [builder.input(f"x{n}", a.shape, a.dtype) for n, a in enumerate(next(steps()))]
    with wgtorch.Runner(builder.build(builder.call(NEXT_TOKEN, *inputs, RULES)), device) as runner:
        for given in steps():
            scores, history = map(torch.tensor, given[:2])
            first = int(Choice(*given[3]).first)
            if history[0, first - 1] != NO_TIMESTAMPS:
                scores = transformers.WhisperTimeStampLogitsProcessor(config, first)(
                    history, scores
                )
            chosen.append(int(scores.argmax()))
            assert evaluate(NEXT_TOKEN, [*given, RULES])[0].item() == chosen[-1]
            assert runner.run(*given)[0].item() == chosen[-1]
    assert 50 < np.sum(np.array(chosen) > NO_TIMESTAMPS) < 250
    assert {END, NO_TIMESTAMPS} <= set(chosen)
