import dataclasses
import itertools
import mmap
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import wgtorch
from tests.generation.models import byte_tokenizer, decoder, encoder_decoder, greedy
from wgtorch import WgtorchError
from wgtorch.program.generation import Generation
from wgtorch.runtime.gpu import native
from wgtorch.tasks.text import Tokenizer

PROMPT = list(range(40, 61))
CONTEXT = 160


@pytest.fixture(scope="module")
def model():
    return decoder()


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    program = wgtorch.export_generator(model, context=CONTEXT, chunk=8, tokenizer=byte_tokenizer())
    return program.save(tmp_path_factory.mktemp("generator"))


@pytest.fixture(scope="module")
def generator(folder, device):
    with wgtorch.Generator(wgtorch.load(folder), device) as opened:
        yield opened


@pytest.mark.parametrize(
    "settings", [{}, {"repetition_penalty": 1.8}, {"no_repeat_ngram_size": 1}], ids=str
)
@pytest.mark.parametrize("length", [1, 9, 140])
def test_greedy_tokens_are_those_of_transformers(model, generator, length, settings):
    prompt = [2 + 7 * n % 250 for n in range(length)]
    tokens = list(generator.generate(prompt, max_new_tokens=10, **settings))
    assert tokens == greedy(model, prompt, max_new_tokens=10, **settings)
    assert generator.outcome.new_tokens == len(tokens)


def test_export_leaves_the_model_as_it_was(model, folder):
    assert model.config._attn_implementation == "sdpa"
    assert model.generation_config.to_dict() == decoder().generation_config.to_dict()


def test_a_step_takes_few_dispatches_and_copies_no_cache(generator):
    single, *_ = generator._decoder.stepper.plan.tiers
    assert single.limit == 1
    assert len(single.dispatches) <= 2 * 7 + 12


def test_the_models_own_end_and_suppressed_tokens(model, generator, device):
    free = greedy(model, PROMPT, max_new_tokens=8)
    facts = dataclasses.replace(
        Generation.of(generator.program), end_tokens=(1, free[3]), suppressed_first=(5,)
    )
    own = {"eos_token_id": [1, free[3]], "max_new_tokens": 8}
    with wgtorch.Generator(
        dataclasses.replace(generator.program, metadata=facts.as_metadata()), device
    ) as ending:
        assert list(ending.generate(PROMPT)) == greedy(model, PROMPT, **own) == free[:4]
        assert ending.outcome.stop == "end"
        longer = list(ending.generate(PROMPT, min_new_tokens=4, max_new_tokens=8))
        assert longer == greedy(model, PROMPT, min_new_tokens=4, **own)


def test_a_seed_repeats_a_draw(generator):
    def draw(seed):
        return list(generator.generate(PROMPT, max_new_tokens=6, temperature=1.5, seed=seed))

    assert draw(1) == draw(1) != draw(2**40 + 1)
    assert draw(None) != draw(None)


def test_a_conversation_reuses_its_cache(model, generator):
    tokenizer, messages = byte_tokenizer(), []
    for words in ("héllo", "and 世界?"):
        messages.append({"role": "user", "content": words})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        reply = "".join(generator.chat(messages, max_new_tokens=9))
        expected = tokenizer.decode(greedy(model, prompt, max_new_tokens=9), True)
        assert reply == expected.rstrip("\ufffd")
        messages.append({"role": "assistant", "content": reply})
    assert generator.outcome.prompt_tokens == len(prompt)
    assert generator.outcome.reused >= len("user:héllo" + "assistant:")


def test_a_full_context_stops_with_a_warning(model, generator):
    prompt = [3] * (CONTEXT - 2)
    with pytest.warns(UserWarning, match="context of 160 tokens is full"):
        assert list(generator.generate(prompt)) == greedy(model, prompt, max_new_tokens=2)
    assert generator.outcome.stop == "context"


@pytest.mark.parametrize(
    ("prompt", "settings", "cause"),
    [
        ([3] * CONTEXT, {}, "160 tokens, which leaves no room"),
        ([], {}, "empty"),
        ([258], {}, "no token 258"),
        ([[1, 2], [3, 4]], {}, "one row of token ids"),
        ([1.5], {}, "one row of token ids"),
        ([3], {"top_p": 1.5}, "top_p must be from 0 to 1"),
        ([3], {"top_k": 0.5}, "top_k"),
        ([3], {"temperature": float("nan")}, "temperature"),
        ([3], {"beams": 2}, "no setting 'beams'"),
        ([3], {"num_beams": 2, "temperature": 1}, "beam search does not sample"),
        ([3], {"language": "en"}, "left out"),
    ],
)
def test_bad_requests_are_refused_at_once(generator, prompt, settings, cause):
    with pytest.raises(WgtorchError, match=cause):
        generator.generate(prompt, **settings)


def test_a_template_can_refuse(generator):
    with pytest.raises(WgtorchError, match="no robots"):
        generator.chat([{"role": "robot", "content": ""}])


def test_a_huge_prompt_is_refused_before_it_is_all_tokenised(generator, monkeypatch):
    lengths, encoding = [], Tokenizer.encoding

    def counted(self, text, **options):
        lengths.append(len(text))
        return encoding(self, text, **options)

    monkeypatch.setattr(Tokenizer, "encoding", counted)
    text = "word </s> " * 10**6
    with pytest.raises(WgtorchError, match="leaves no room"):
        generator.complete(text)
    with pytest.raises(WgtorchError, match="leaves no room"):
        generator.chat([{"role": "user", "content": text}])
    assert 0 < sum(lengths) < 10**5


def test_lengths_are_limited_as_in_transformers(model, generator):
    assert list(generator.generate(PROMPT, max_length=25)) == greedy(model, PROMPT, max_length=25)
    assert generator.outcome.stop == "length"
    assert len(list(generator.generate(PROMPT, max_length=5, max_new_tokens=2))) == 2
    with pytest.raises(WgtorchError, match="no room in a max_length of 21"):
        generator.generate(PROMPT, max_length=21)


def test_leaving_early_or_being_interrupted_leaves_it_usable(model, generator, monkeypatch):
    expected, submit = greedy(model, PROMPT, max_new_tokens=6), native.submit
    left = generator.generate(PROMPT)
    assert list(itertools.islice(left, 3)) == expected[:3]
    for survived in (0, 2, 4):
        calls = itertools.count()

        def interrupted(*arguments):
            submit(*arguments)
            if next(calls) == survived:  # noqa: B023
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(native, "submit", interrupted)
            with pytest.raises(KeyboardInterrupt):
                list(generator.generate([*PROMPT[:4], *[9] * 17]))
        assert list(generator.generate(PROMPT, max_new_tokens=6)) == expected
    with pytest.raises(WgtorchError, match="ended by a later one"):
        next(left)


def test_it_runs_without_torch_or_transformers(model, folder):
    code = (
        "import sys; sys.modules.update(torch=None, transformers=None); import wgtorch; "
        f"generator = wgtorch.Generator(wgtorch.load({str(folder)!r})); "
        "print(list(generator.generate('hi', max_new_tokens=3)))"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    prompt = byte_tokenizer().encode("hi")
    assert printed.stdout.strip() == str(greedy(model, prompt, max_new_tokens=3)), printed.stderr


@pytest.mark.slow
def test_an_encoder_runs_once(device):
    model = encoder_decoder()
    with wgtorch.Generator(wgtorch.export_generator(model, context=32), device) as generator:
        for source in (PROMPT, [7], PROMPT[::3]):
            tokens = list(generator.generate(source, max_new_tokens=6))
            assert tokens == greedy(model, source, max_new_tokens=6)
        plan, chain = generator._decoder.stepper.plan, generator._decoder.stepper.program.chain
        repeated = (chain[n].source for d in plan.dispatches[plan.held :] for n in d.calls)
        modules = {source.module for source in repeated if source}
        assert not [m for m in modules if ".encoder" in m or m.endswith("EncDecAttention.k")]
        with pytest.raises(WgtorchError, match="out of range"):
            list(generator.generate([999]))
        with pytest.raises(WgtorchError, match="no tokenizer"):
            generator.complete("hello")


def test_a_model_that_branches_on_its_position_gets_no_advice_about_ranges():
    def branch(module, args, kwargs):
        if kwargs["hidden_states"].shape[1] > 5:
            kwargs["hidden_states"] = 2 * kwargs["hidden_states"]

    model = decoder()
    model.model.layers[0].self_attn.register_forward_pre_hook(branch, with_kwargs=True)
    with pytest.raises(WgtorchError, match=r"(?s)branches on a size.*One step must serve every"):
        wgtorch.export_generator(model, context=16, check=False)


def test_what_cannot_generate_is_refused_by_name():
    config = transformers.OpenAIGPTConfig(vocab_size=32, n_embd=8, n_layer=1, n_head=1)
    for model, cause in [
        (transformers.OpenAIGPTLMHeadModel(config).eval(), "OpenAIGPTLMHeadModel"),
        (torch.nn.Linear(1, 1), "has generate"),
        (decoder().train(), "training mode"),
    ]:
        with pytest.raises(WgtorchError, match=cause):
            wgtorch.export_generator(model, context=16)
    with pytest.raises(WgtorchError, match="does not generate"):
        wgtorch.Generator(wgtorch.export(torch.nn.ReLU(), torch.ones(1)))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_memory_stays_flat_over_many_conversations(generator):
    def megabytes_after(conversations):
        for n in range(conversations):
            said = [{"role": "user", "content": f"Question {n}"}]
            list(generator.chat(said, min_new_tokens=100, max_new_tokens=100, temperature=1))
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6

    settled = megabytes_after(10)
    assert megabytes_after(100) - settled < 4


@pytest.mark.parametrize("window", [12, 2047])
def test_a_window_that_only_the_cache_applies_is_refused(window):
    """Both are longer than the text on which logits are compared. One hides a single row."""
    torch.manual_seed(0)
    config = transformers.MoshiConfig(
        vocab_size=64,
        hidden_size=32,
        ffn_dim=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        sliding_window=window,
    )
    with pytest.raises(wgtorch.WgtorchError, match=f"with a context of at most {window:,}"):
        wgtorch.export_generator(transformers.MoshiForCausalLM(config).eval(), context=2048)
