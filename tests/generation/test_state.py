"""Rings and recurrent state, batches and beams: whatever came before, the tokens are generate's."""

import itertools
import random
import threading
from types import SimpleNamespace

import pytest
import torch
import transformers

import wgtorch
from tests.generation.models import decoder, greedy, hybrid
from wgtorch import WgtorchError
from wgtorch.ops.cache import WRITE_CACHE
from wgtorch.runtime.gpu import native, pacing
from wgtorch.runtime.gpu.profiling import profile_step
from wgtorch.runtime.gpu.stepper import IN_FLIGHT
from wgtorch.tasks.generation import beams, decoding, reply

TEXT = [2 + 7 * n % 250 for n in range(90)]


@pytest.fixture(scope="module", params=[decoder, pytest.param(hybrid, marks=pytest.mark.slow)])
def pair(request, device):
    """A model, and its generator for more than the exported context. Steps run ahead."""
    model = request.param()
    program = wgtorch.export_generator(model, context=16, chunk=8, check=False)
    with wgtorch.Generator(program, device, context=128, batch=3) as generator:
        generator._decoder.stepper.in_flight = IN_FLIGHT
        yield model, generator


def test_replies_advance_together_and_end_apart(pair, monkeypatch):
    model, generator = pair
    stepper, rows = generator._decoder.stepper, []
    start = stepper.start
    monkeypatch.setattr(stepper, "start", lambda at, *a: (rows.append(at["rows"]), start(at, *a)))
    requests = [(TEXT[n : n + size], 4 + n) for n, size in enumerate((70, 1, 13, 5, 30))]
    replies = [generator.generate(prompt, max_new_tokens=n) for prompt, n in requests]
    tokens = [list(reply) for reply in reversed(replies)][::-1]
    assert tokens == [greedy(model, prompt, max_new_tokens=n) for prompt, n in requests]
    assert max(rows) == 3


def test_a_draw_does_not_depend_on_the_batch(pair):
    def draw(seed):
        settings = {"temperature": 1.5, "repetition_penalty": 1.5, "max_new_tokens": 6}
        return pair[1].generate(TEXT[seed:9], seed=seed, **settings)

    alone, together = [list(draw(seed)) for seed in range(3)], {}
    threads = [
        threading.Thread(target=lambda n=n: together.update({n: list(draw(n))})) for n in range(3)
    ]
    for act in (threading.Thread.start, threading.Thread.join):
        list(map(act, threads))
    assert [together[seed] for seed in range(3)] == alone


def test_going_on_reads_only_the_new_turn(pair):
    model, generator = pair
    text = TEXT[40:70]
    for left_after in (5, 2, 7):
        reply = generator.generate(text, max_new_tokens=7)
        said = list(itertools.islice(reply, left_after))
        assert said == greedy(model, text, max_new_tokens=left_after)
        assert generator.outcome.reused >= len(text) - 4 or len(text) == 30
        del reply
        text = [*text, *said, 11, 12, 13]


def test_any_history_gives_a_fresh_generators_tokens(pair):
    (model, generator), seeded, text = pair, random.Random(0), TEXT[:30]
    for _ in range(12):
        count = seeded.randint(1, 5)
        said = list(itertools.islice(generator.generate(text, max_new_tokens=9), count))
        assert said == greedy(model, text, max_new_tokens=count)
        kept = len(text) + count - seeded.choice([0, 0, 1, count, count + 1, 9, 14])
        text = (text + said)[: max(kept, 20)] + TEXT[: seeded.choice([0, 1, 10])]


def test_a_fault_ends_only_the_reply_that_caused_it(pair, monkeypatch):
    model, generator = pair
    monkeypatch.setattr(generator, "_ids", lambda prompt, vocabulary: prompt)
    good, bad = (generator.generate(p, max_new_tokens=6) for p in (TEXT[3:8], [*TEXT[:9], 999]))
    assert list(good) == greedy(model, TEXT[3:8], max_new_tokens=6)
    with pytest.raises(WgtorchError, match="out of range"):
        list(bad)


@pytest.mark.parametrize(
    "settings",
    [{"num_beams": 2, "repetition_penalty": 1.4}, {"num_beams": 4, "no_repeat_ngram_size": 2}],
)
def test_beams(pair, settings):
    model, generator = pair
    tokens = list(generator.generate(TEXT[:12], max_new_tokens=8, **settings))
    assert tokens == greedy(model, TEXT[:12], max_new_tokens=8, **settings)


def test_the_outcome_of_beams_counts_the_search(pair, monkeypatch):
    """By a clock that ticks once for each step of the search."""
    (_, generator), steps, best = pair, [None], beams._best
    monkeypatch.setattr(beams, "_best", lambda *given: steps.append(None) or best(*given))
    request = {"max_new_tokens": 5, "min_new_tokens": 5, "num_beams": 2}
    generator.generate(TEXT[:12], **request).finish()
    clock = SimpleNamespace(perf_counter=lambda: len(steps) + 1e-6 * next(readings))
    readings = itertools.count()
    for module in (decoding, reply):
        monkeypatch.setattr(module, "time", clock)
    outcome = generator.generate(TEXT[:12], **request).finish().outcome
    assert outcome.tokens_per_second == pytest.approx(4 / 5, abs=1e-3)
    assert outcome.reused == 11


def test_a_slow_device_reads_a_prompt_in_many_submissions(pair, monkeypatch):
    model, generator = pair
    monkeypatch.setattr(pacing, "SECONDS", 1e-9)
    submits, submit = [], native.submit
    monkeypatch.setattr(native, "submit", lambda *given: (submits.append(1), submit(*given)))
    prompt = TEXT[77:85]
    tokens = list(generator.generate(prompt, max_new_tokens=3))
    assert tokens == greedy(model, prompt, max_new_tokens=3)
    assert len(submits) > 3 * 15


def test_a_window_layer_holds_its_window_and_a_chunk(pair):
    model, generator = pair
    lengths = {port.name: port.shape[0] for port in generator._decoder.stepper.plan.state}
    assert lengths["cache.0.keys"] == 3 * 128
    assert lengths.get("cache.1.keys") in (None, 3 * (9 + 8))
    limit = model.config.max_position_embeddings
    with pytest.raises(WgtorchError, match=f"positions for a context of {limit:,}"):
        wgtorch.Generator(generator.program, context=limit + 1)


@pytest.mark.slow
def test_bart_searches_as_its_settings_ask(device):
    torch.manual_seed(0)
    sides = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = transformers.BartConfig(
        **{f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in sides.items()},
        vocab_size=12,
        d_model=16,
        max_position_embeddings=64,
        init_std=0.4,
    )
    model = transformers.BartForConditionalGeneration(config).eval()
    own = {"num_beams": 4, "forced_bos_token_id": 0, "no_repeat_ngram_size": 3, "max_length": 16}
    model.generation_config.update(**own, min_length=4, early_stopping=True)
    changes = [{}, {"length_penalty": 2.0, "early_stopping": "never"}, {"num_beams": 1}]
    changes += [{"length_penalty": -1.0, "early_stopping": False, "num_beams": 2}]
    with wgtorch.Generator(wgtorch.export_generator(model), device) as generator:
        for n, settings in itertools.product(range(4), changes):
            source = [0, *(3 + (n + 1) * at % 9 for at in range(5 + n)), 2]
            assert list(generator.generate(source, **settings)) == greedy(model, source, **settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "own", "caches"),
    [
        ("gemma2", {"attn_logit_softcapping": 0.5}, 4),
        ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 1}, 4),
        ("gemma4_text", {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": 258}, 2),
    ],
    ids=["soft cap", "sinks", "shared keys"],
)
def test_attention_is_the_operator(family, own, caches, device):
    torch.manual_seed(0)
    sizes = {"vocab_size": 258, "hidden_size": 32, "intermediate_size": 32, "head_dim": 16}
    sizes |= {"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"] * 2}
    config = transformers.AutoConfig.for_model(family, **sizes, **own, initializer_range=0.2)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    program = wgtorch.export_generator(model.eval(), context=48, chunk=40)
    assert sum(call.name == WRITE_CACHE for call in program.chain) == caches
    with wgtorch.Generator(program, device, context=8192) as generator:
        tokens = list(generator.generate(TEXT, max_new_tokens=6))
    assert tokens == greedy(model, TEXT, max_new_tokens=6)


def test_a_step_is_profiled_by_kernel_with_its_sampler(pair, device):
    times = profile_step(pair[1].program, device, rows=2, tokens=3, past=40, runs=1)
    families = [each.kernel.split()[0] for each in times]
    assert {"cached_attention", "choose"} <= {*families}
    assert all(each.microseconds > 0 for each in times)
