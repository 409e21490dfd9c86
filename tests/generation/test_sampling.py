"""The GPU draws tokens as transformers' logits processors would have them drawn."""

import numpy as np
import pytest
import torch
import transformers

import wgtorch
from wgtorch.ops.sampling import NEXT_TOKEN, NO_TOKEN, Choice
from wgtorch.reference.evaluation import evaluate

TOKENS, DRAWS = 1100, 500
LOGITS = np.random.default_rng(0).normal(0, 3, (1, TOKENS)).astype(np.float32)
BEST = np.argsort(-LOGITS[0])
HISTORY = np.array([[BEST[0], 7, BEST[1], BEST[2], 7]])
BANS = np.zeros(TOKENS, np.uint8)
CHOICES = [
    (Choice(0.7), []),
    (Choice(2.0, top_k=5), [transformers.TopKLogitsWarper(5)]),
    (Choice(1.0, top_p=0.5), [transformers.TopPLogitsWarper(0.5)]),
    (
        Choice(3.0, top_k=20, top_p=0.4),
        [transformers.TopKLogitsWarper(20), transformers.TopPLogitsWarper(0.4)],
    ),
    (Choice(1.0, min_p=0.3), [transformers.MinPLogitsWarper(0.3)]),
    (Choice(1.0, repetition_penalty=1.2), [transformers.RepetitionPenaltyLogitsProcessor(1.2)]),
    (Choice(1.0, no_repeat_ngram_size=2), [transformers.NoRepeatNGramLogitsProcessor(2)]),
]


def arguments(choice, seed):
    return [LOGITS, HISTORY, BANS, np.float32(choice._replace(seed_low=seed))]


@pytest.mark.parametrize(("choice", "processors"), CHOICES)
def test_the_definition_has_the_distribution_of_transformers(choice, processors):
    scores = torch.tensor(LOGITS) / choice.temperature
    for processor in processors:
        scores = processor(torch.tensor(HISTORY), scores)
    chances = scores.softmax(-1)[0].numpy()
    drawn = [evaluate(NEXT_TOKEN, arguments(choice, seed))[0].item() for seed in range(DRAWS)]
    counts = np.bincount(drawn, minlength=TOKENS)
    assert not counts[chances == 0].any()
    assert (np.abs(counts - DRAWS * chances) <= 4 * np.sqrt(DRAWS * chances) + 2).all()


def test_the_kernels_draw_what_the_definition_does(device):
    builder = wgtorch.Builder()
    inputs = [
        builder.input(f"x{n}", a.shape, a.dtype) for n, a in enumerate(arguments(Choice(), 0))
    ]
    with wgtorch.Runner(builder.build(builder.call(NEXT_TOKEN, *inputs)), device) as runner:
        for choice, _ in CHOICES:
            for given in (arguments(choice, seed) for seed in range(25)):
                assert runner.run(*given)[0] == evaluate(NEXT_TOKEN, given)[0], choice


def test_the_best_token_is_found_in_any_block(device):
    """The last block is ragged, every score is below its padding, and the first of equals wins."""
    builder, rest = wgtorch.Builder(), [HISTORY, np.zeros(9221, np.uint8), np.float32(Choice())]
    logits = builder.input("logits", (1, 9221))
    token = builder.call(NEXT_TOKEN, logits, *map(builder.constant, rest))
    with wgtorch.Runner(builder.build(token), device) as runner:
        for places, score, wanted in [
            ([9220], -1, 9220),
            ([1024, 1500, 2048], -1, 1024),
            ([1023, 9220], -1, 1023),
            ([9218], np.nan, NO_TOKEN),
        ]:
            scores = np.full((1, 9221), -2, np.float32)
            scores[0, places] = score
            assert runner.run(scores)[0] == wanted
