"""generate.js, against Python's Generator."""

import dataclasses
import json
import re

import numpy as np
import pytest
import transformers

import wgtorch
from tests.generation.models import (
    byte_tokenizer,
    decoder,
    encoder_decoder,
    greedy,
    hybrid,
    whisper,
    with_longrope,
)
from tests.web import programs
from tests.web.firefox import in_every_browser
from tests.web.test_player import script
from wgtorch.cli import main
from wgtorch.program.generation import Generation

PROMPT = list(range(40, 61))
CONTEXT = 96
PRELUDE = """
    const { loadGenerator } = await import(`${url}generate.js`);
    const generator = await loadGenerator(url, { software: false });
    const all = (items) => Array.fromAsync(items);
    const refusal = (start) => failure((async () => all(start()))());
"""


def in_page(page, url, body, **given):
    return script(page, url, f"{PRELUDE} const given = {json.dumps(given)}; {body}")


def camel(settings):
    return {re.sub("_(.)", lambda found: found[1].upper(), k): v for k, v in settings.items()}


@pytest.fixture(scope="module")
def chat(site, device):
    """A bundle's URL, and the same program in Python."""
    model, tokenizer = decoder(layers=1), byte_tokenizer()
    program = wgtorch.export_generator(model, context=CONTEXT, chunk=4, tokenizer=tokenizer)
    with wgtorch.Generator(program, device) as generator:
        yield site.publish("chat", program), generator


@in_every_browser
def test_it_generates_what_python_does(page, chat):
    url, generator = chat
    requests = [
        {},
        {"repetition_penalty": 1.8, "no_repeat_ngram_size": 1},
        {"temperature": 1.5, "seed": 2**40 + 1},
        {"temperature": 2, "top_k": 20, "top_p": 0.9, "min_p": 0.01, "seed": -3},
        {"max_new_tokens": None, "max_length": 24},
        {"max_new_tokens": 0},
    ]
    requests = [{"max_new_tokens": 6} | each for each in requests]
    ids = [list(generator.generate(PROMPT, **each)) for each in requests]
    messages, replies, reused = [], [], []
    for words in ("héllo", "世界?"):
        messages.append({"role": "user", "content": words})
        replies.append(list(generator.chat(messages, max_new_tokens=9)))
        messages.append({"role": "assistant", "content": "".join(replies[-1])})
        reused.append(generator.outcome.reused)
    completed = list(generator.complete("a🙂", max_new_tokens=9))
    with pytest.warns(UserWarning, match="full"):
        last = list(generator.generate([3] * (CONTEXT - 2)))
    bad = {
        f"generate(Array({CONTEXT}).fill(3))": "96 tokens, which leaves no room",
        "generate([])": "empty",
        "generate([258])": "no token 258",
        "generate([[1, 2]])": "one row of token ids",
        "generate({ data: [1, 2, 3, 4], shape: [2, 2] })": "one row of token ids",
        "generate([3], { topP: 1.5 })": "topP must be a number from 0 to 1",
        "generate([3], { topK: 0.5 })": "topK must be a whole number",
        "generate([3], { temperature: NaN })": "temperature",
        "generate([3], { repetitionPenalty: 0 })": "above 0",
        "generate([3], { max_new_tokens: 2 })": 'no setting "max_new_tokens"',
        "generate([3], { seed: 0.5 })": "whole number",
        "generate([3], { language: 'en' })": "left out",
        "complete('\\ud83d')": "not valid Unicode",
        "complete('word '.repeat(2e6))": "far more than 96 tokens",
        "generate([3, 4], { maxLength: 2 })": "no room in a maxLength of 2",
        "chat('Hello')": "must be an array",
        "chat([{ role: 'user' }])": "no content",
        "chat([{ role: 'robot', content: '' }])": "no robots",
    }
    # One load serves them all, since compiling takes most of the time.
    body = """
        const seen = { ids: [], replies: [], reused: [], again: [], ended: [] };
        const { prompt, requests, messages } = given;
        for (const each of requests) seen.ids.push(await all(generator.generate(prompt, each)));
        for (const turns of [1, 3]) {
            const reply = generator.chat(messages.slice(0, turns), { maxNewTokens: 9 });
            seen.replies.push(await all(reply));
            seen.reused.push(generator.outcome.reused);
        }
        seen.completed = await all(generator.complete("a🙂", { maxNewTokens: 9 }));
        seen.last = await all(generator.generate(Array(generator.context - 2).fill(3)));
        seen.outcome = generator.outcome;

        const usual = () => all(generator.generate(prompt, requests[0]));
        const again = async () => seen.again.push(await usual());
        const left = generator.generate([...prompt.slice(0, 5), 9, 9]);
        await left.next();
        seen.refused = await Promise.all(BAD.map(refusal));
        await left.next();
        await again();
        seen.ended.push(await failure(left.next()));
        const stop = new AbortController();
        const stopped = generator.generate(prompt.toReversed(), { signal: stop.signal });
        const waiting = failure(stopped.next());
        stop.abort("enough");
        seen.ended.push(await waiting);
        await again();
        generator.model.reset();
        await again();
        const doomed = generator.generate(prompt);
        await doomed.next();
        await doomed.next();
        generator.destroy();
        seen.ended.push(await refusal(() => doomed), await refusal(() => generator.generate([3])));
        return seen;
    """.replace("BAD", f"[{', '.join(f'() => generator.{call}' for call in bad)}]")
    given = {"prompt": PROMPT, "requests": list(map(camel, requests)), "messages": messages}
    seen = in_page(page, url, body, **given)
    assert len({tuple(each) for each in ids}) >= 4
    assert (seen["ids"], seen["replies"], seen["reused"]) == (ids, replies, reused)
    assert (seen["completed"], seen["last"], seen["again"]) == (completed, last, [ids[0]] * 3)
    assert reused[1] > 10
    outcome = seen["outcome"]
    assert (outcome["stop"], outcome["promptTokens"], outcome["newTokens"]) == ("context", 94, 2)
    assert outcome["tokensPerSecond"] == 1 / (outcome["seconds"] - outcome["firstTokenSeconds"])
    for message, cause in zip(seen["refused"], bad.values(), strict=True):
        assert re.match(f"usage: .*{cause}", message)
    causes = ["ended by a later", "enough", "destroyed", "destroyed"]
    assert all(cause in message for cause, message in zip(causes, seen["ended"], strict=True))


@pytest.mark.slow
def test_beams_find_what_pythons_do(page, chat):
    url, generator = chat
    request = {"num_beams": 3, "no_repeat_ngram_size": 2, "repetition_penalty": 1.3}
    request["max_new_tokens"] = 6
    body = """const ask = () => all(generator.generate(given.prompt, given.request));
        return [await ask(), await ask(), generator.outcome];"""
    found, again, outcome = in_page(page, url, body, prompt=PROMPT, request=camel(request))
    assert found == again == list(generator.generate(PROMPT, **request))
    assert outcome["reused"] == outcome["promptTokens"] - 1


@pytest.mark.slow
def test_a_batch_in_a_context_that_is_chosen_at_load(page, site):
    model = hybrid()
    url = site.publish("hybrid", wgtorch.export_generator(model, context=16, chunk=8))
    prompts = [[2 + 7 * n % 250 for n in range(length)] for length in (70, 3, 21)]
    expected = [greedy(model, prompt, max_new_tokens=6) for prompt in prompts]
    later = [*prompts[2], *expected[2], 9, 8]
    body = """
        const { loadGenerator } = await import(`${url}generate.js`);
        const generator = await loadGenerator(url, { software: false, context: 90, batch: 2 });
        const ask = (prompt) => generator.generate(prompt, { maxNewTokens: 6 });
        const seen = await Promise.all(PROMPTS.map(ask).map((each) => Array.fromAsync(each)));
        seen.push(await Array.fromAsync(ask(LATER)), generator.outcome.reused);
        return [...seen, await failure(loadGenerator(url, { context: 40000 }))];
    """.replace("PROMPTS", str(prompts)).replace("LATER", str(later))
    *seen, going_on, reused, refusal = script(page, url, body)
    assert (seen, going_on) == (expected, greedy(model, later, max_new_tokens=6))
    assert reused >= len(later) - 3
    assert "positions for a context of 32768" in refusal


@pytest.mark.slow
def test_longrope_past_its_switch(page, site):
    model, text = with_longrope("phi3"), list(range(40, 70))
    prompts = [text[:length] for length in (5, 30, 12, 17, 25)]
    url = site.publish("longrope", wgtorch.export_generator(model, context=48, chunk=8))
    body = """
        const seen = [];
        for (const prompt of given.prompts) {
            seen.push(await all(generator.generate(prompt, { maxNewTokens: 14 })));
        }
        return seen;
    """
    expected = [greedy(model, prompt, max_new_tokens=14) for prompt in prompts]
    assert in_page(page, url, body, prompts=prompts) == expected


@pytest.mark.slow
def test_t5_gives_its_librarys_text_by_default(page, site, tmp_path, capsys):
    name = "google-t5/t5-small"
    prompt = (
        "summarize: The ferry left at dawn , and by noon the harbour was a grey line behind us ."
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    expected = tokenizer.decode(greedy(model, tokenizer.encode(prompt), max_new_tokens=99), True)
    assert main(["export", f"hf:{name}", "--generate", "-o", str(tmp_path)]) == 0
    capsys.readouterr()
    assert main(["generate", str(tmp_path), "--prompt", prompt]) == 0
    assert capsys.readouterr().out == f"{expected}\n"
    body = """
        const long = await refusal(() => generator.complete("a ".repeat(600)));
        return [(await all(generator.complete(given.prompt))).join(""), long];
    """
    text, long = in_page(
        page, site.publish("t5-small", wgtorch.load(tmp_path)), body, prompt=prompt
    )
    assert text == expected
    assert "this model's encoder takes 512" in long


def test_a_bundle_that_does_not_generate_is_refused(page, site, chat):
    other = site.publish("no-generator", programs.affine())
    body = f"""
        const {{ loadGenerator }} = await import(`${{url}}generate.js`);
        return failure(loadGenerator("{other}"));
    """
    assert "does not generate" in script(page, chat[0], body)
    assert not (site.root / "no-generator/generate.js").exists()


@pytest.mark.slow
def test_verification_covers_a_generator_and_leaves_it_usable(page, site, chat):
    _, generator = chat
    references = [wgtorch.record_references(generator.program)]
    url = site.publish("chat-verified", generator.program, references=references)
    body = """
        const { verify } = await import(`${url}verify.js`);
        const run = () => all(generator.generate(given.prompt, { maxNewTokens: 6 }));
        const before = await run();
        const { ok, checks } = await verify(generator.model);
        return [ok, checks.length, before, await run()];
    """
    ok, checks, before, after = in_page(page, url, body, prompt=PROMPT)
    assert ok
    assert checks > 10
    assert before == after == list(generator.generate(PROMPT, max_new_tokens=6))


@pytest.mark.slow
def test_an_encoder_takes_ids(page, site, device):
    program = wgtorch.export_generator(encoder_decoder(), context=32)
    facts = dataclasses.replace(Generation.of(program), forced_first=7, forced_last=1)
    program = dataclasses.replace(program, metadata=facts.as_metadata())
    sources = [PROMPT, [7], PROMPT[::3]]
    with wgtorch.Generator(program, device) as generator:
        expected = [list(generator.generate(source, max_new_tokens=6)) for source in sources]
    body = """
        const seen = [await refusal(() => generator.generate([999]))];
        seen.push(await refusal(() => generator.complete("hello")));
        for (const source of given.sources) {
            seen.push(await all(generator.generate(source, { maxNewTokens: 6 })));
        }
        return seen;
    """
    stray, textless, *seen = in_page(page, site.publish("t5", program), body, sources=sources)
    assert seen == expected
    assert "out of range" in stray
    assert "no tokenizer" in textless


@pytest.mark.slow
def test_an_encoder_takes_features_and_the_language_is_detected(page, site, device):
    model = whisper(vocabulary=64, positions=10)
    model.generation_config.lang_to_id = {"<|en|>": 60, "<|de|>": 61, "<|fr|>": 62}
    program = wgtorch.export_generator(model, context=32)
    features = np.random.default_rng(0).normal(size=(8, 20)).astype(np.float32)
    languages = [None, "en", "de", "fr"]
    with wgtorch.Generator(program, device) as generator:
        expected = [
            list(generator.generate(features, language=each, max_new_tokens=6))
            for each in languages
        ]
    body = """
        const seen = [await refusal(() => generator.generate(new Float32Array(3)))];
        for (const language of given.languages) {
            const data = Float32Array.from(given.features);
            const prompt = language ? { data, shape: [8, 20] } : data;
            seen.push(await all(generator.generate(prompt, { language, maxNewTokens: 6 })));
        }
        return seen;
    """
    given = {"features": features.ravel().tolist(), "languages": languages}
    short, *seen = in_page(page, site.publish("whisper", program), body, **given)
    assert seen == expected
    assert "needs 160 elements" in short
