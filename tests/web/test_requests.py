"""What a request may ask of generate.js, against Python's Generator."""

import itertools
import json
import random
from dataclasses import replace

import jsonschema
import numpy as np
import pytest

import wgtorch
from tests.generation.models import byte_tokenizer, greedy, hybrid
from tests.generation.replies import SCHEMA
from tests.generation.translators import m2m100, marian, nllb, translator
from tests.web.test_generate import PROMPT, camel, chat, in_page  # noqa: F401
from tests.web.test_generator_text import in_node
from tests.web.test_player import script
from wgtorch.cli import main
from wgtorch.program.generation import Generation
from wgtorch.program.steps import Row, step_inputs
from wgtorch.tasks.generation.cache import Memory, Slot


@pytest.mark.slow
def test_steering_and_grammars(page, chat):  # noqa: F811
    url, generator = chat
    body = """
        const fetched = () => performance.getEntriesByType("resource").map(({ name }) => name);
        const grammars = () => fetched().filter((name) => /(constraints|schema)\\.js/.test(name));
        const { prompt, schema } = given, hello = [{ role: "user", content: "" }];
        const scored = await generator.generate(prompt, {
            maxNewTokens: 9, logitBias: { 70: 9, 1: -Infinity }, frequencyPenalty: 0.8, logprobs: 2,
        }).finish();
        const early = grammars().length;
        const fitted = await generator.chat(hello, { schema, temperature: 1, seed: 1 }).finish();
        const stopped = generator.complete("a", { regex: "It never ends", stop: "ver" });
        const pieces = await all(stopped);
        const refused = await refusal(() => generator.complete("a", { regex: "(?=a)" }));
        const worker = await (await import(`${url}worker.js`)).loadGenerator(url);
        const remote = await worker.complete("a", { regex: "It" }).finish();
        const [piece] = await all(worker.complete("a", { regex: "It" }).pieces());
        worker.destroy();
        if (remote.text !== "It" || piece.value !== "I") throw new Error("the worker differs");
        return [
            scored.tokens, scored.logprobs, early, grammars().length, fitted.text,
            pieces.join(""), stopped.outcome.stop, refused,
        ];
    """
    tokens, logprobs, early, late, fitted, *stopped, refused = in_page(
        page, url, body, prompt=PROMPT, schema=SCHEMA
    )
    steering = {"logit_bias": {70: 9, 1: -1e30}, "frequency_penalty": 0.8, "logprobs": 2}
    expected = generator.generate(PROMPT, max_new_tokens=9, **steering)
    assert tokens == expected.tokens
    for theirs, ours in zip(logprobs, expected.logprobs, strict=True):
        assert theirs["logprob"] == pytest.approx(ours.logprob, abs=1e-4)
        assert [each["token"] for each in theirs["top"]] == [each.token for each in ours.top]
    assert (early, late, stopped) == (0, 2, ["It ne", "stop"])
    jsonschema.validate(json.loads(fitted), SCHEMA)
    assert "cannot be enforced" in str(refused)


@pytest.mark.slow
def test_a_max_length_that_is_the_context_forces_the_end(page, site, chat):  # noqa: F811
    program = chat[1].program
    facts = replace(Generation.of(program), forced_last=1)
    url = site.publish("forced", replace(program, metadata=facts.as_metadata()))
    body = "return all(generator.generate(Array(93).fill(5), { maxLength: generator.context }));"
    assert in_page(page, url, body) == [*chat[1].generate([5] * 93, max_new_tokens=2), 1]


@pytest.mark.slow
def test_every_kind_of_request_of_a_hybrid_in_int4(page, site, device):
    tokenizer, hello = byte_tokenizer(), [{"role": "user", "content": "Hi"}]
    tokenizer.chat_template += "{{ tools[0].function.name if tools }}"
    narrow = {"precision": "fp16", "quantize": "int4", "context": 320, "chunk": 32}
    program = wgtorch.export_generator(model := hybrid(), tokenizer=tokenizer, **narrow)
    assert wgtorch.verify(program, PROMPT, module=model, device=device).ok
    tool = {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}
    penalties = {"presence_penalty": 0.5, "frequency_penalty": 0.8, "logit_bias": {70: 6.0}}
    requests = [
        {"max_new_tokens": 8, "logprobs": 2, **penalties},
        {"max_new_tokens": 5, "num_beams": 3},
        {"schema": SCHEMA},
        {"tools": [tool], "tool_choice": "required"},
    ]
    with wgtorch.Generator(program, device, batch=3) as generator:
        replies = [generator.chat(hello, **each) for each in requests]
        scored, _, fitted, called = (reply.finish() for reply in replies)
    jsonschema.validate(json.loads(fitted.text), SCHEMA)
    jsonschema.validate(called.tool_calls[0]["function"]["arguments"], SCHEMA)
    prompt = tokenizer.apply_chat_template(hello, add_generation_prompt=True)["input_ids"]
    with wgtorch.Runner(program, device) as runner:
        for at, each in enumerate(scored.logprobs):  # Each from the whole text, in one step.
            text = prompt + scored.tokens[:at]
            given = step_inputs(program.input_names, text, [Row.alone(0, len(text))], 320)
            (logits,), counts = (
                runner.run(*given)[0],
                np.bincount([0, *text[len(prompt) :]], None, 258),
            )
            counts[0] -= 1
            expected = logits[each.token] - np.logaddexp.reduce(logits)
            assert each.logprob == pytest.approx(expected, abs=0.03)
            logits[70] += 6
            assert each.token == (logits - 0.5 * (counts > 0) - 0.8 * counts).argmax()

    url = site.publish("hybrid-int4", program, references=[wgtorch.record_references(program)])
    body = """
        const { loadGenerator } = await import(`${url}generate.js`);
        const { verify } = await import(`${url}verify.js`);
        const [hello, requests] = GIVEN;
        const generator = await loadGenerator(url, { software: false, batch: 3 });
        const ask = (request) => generator.chat(hello, request).finish();
        const replies = await Promise.all(requests.map(ask));
        const said = replies.map(({ tokens, text, toolCalls }) => ({ tokens, text, toolCalls }));
        return [...said, (await verify(generator.model)).ok];
    """.replace("GIVEN", json.dumps([hello, [camel(each) for each in requests]]))
    *free, fitted, called, verified = script(page, url, body)
    assert [each["tokens"] for each in free] == [reply.tokens for reply in replies[:2]]
    jsonschema.validate(json.loads(fitted["text"]), SCHEMA)
    jsonschema.validate(called["toolCalls"][0]["function"]["arguments"], SCHEMA)
    assert verified


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Recommended")
@pytest.mark.parametrize(
    ("make", "pairs"),
    [
        (marian, [(None, None)]),
        (m2m100, [("en", "fr"), ("de", "ja")]),
        (nllb, [("eng_Latn", "fra_Latn"), ("deu_Latn", "jpn_Jpan")]),
    ],
)
def test_a_translator_from_its_checkpoint_to_the_page(make, pairs, page, site, device, tmp_path):
    model = translator(tokenizer := make(tmp_path))
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "checkpoint")
    assert main(["export", f"hf:{tmp_path}/checkpoint", "--generate", "-o", f"{tmp_path}/out"]) == 0
    program, requests, expected = wgtorch.load(tmp_path / "out"), [], []
    for (source, target), text in itertools.product(pairs, ["the cat", "a cat eats that"]):
        tokenizer.src_lang = source
        names = getattr(tokenizer, "lang_code_to_id", None) or tokenizer.get_vocab()
        own = {"max_new_tokens": 7, "num_beams": 1 if text == "the cat" else 3}
        ids = greedy(model, tokenizer.encode(text), forced_bos_token_id=names.get(target), **own)
        expected.append([ids, tokenizer.decode(ids, skip_special_tokens=True).strip()])
        requests.append([text, own | {"language": target, "source_language": source}])
    with wgtorch.Generator(program, device, batch=2) as generator:
        replies = [generator.complete(text, **options) for text, options in requests]
        assert [[each.tokens, each.text.strip()] for each in replies] == expected
        with pytest.raises(wgtorch.WgtorchError, match="language must be"):
            generator.complete("the cat", language="french")
    body = """
        const { loadGenerator } = await import(`${url}generate.js`);
        const generator = await loadGenerator(url, { software: false, batch: 2 });
        const ask = (request) => generator.complete(...request).finish();
        const replies = await Promise.all(GIVEN.map(ask));
        return replies.map(({ tokens, text }) => [tokens, text.trim()]);
    """.replace("GIVEN", json.dumps([[text, camel(options)] for text, options in requests]))
    assert script(page, site.publish(make.__name__, program), body) == expected


def test_a_slot_goes_on_only_from_state_that_is_intact():
    """Steps run ahead, and are abandoned at random. The GPU's state is followed as token lists."""
    seeded, slot = random.Random(0), Slot(0, Memory(chunk=4, ring=7, recurrent=True))
    snapshots, ring, text, calls, results = {-1: []}, {}, [], [], []

    def call(name, *arguments):
        calls.append([name, *(a._asdict() if isinstance(a, Row) else a for a in arguments)])
        result = getattr(slot, name)(*arguments)
        results.append(result._asdict() if isinstance(result, Row) else result)
        return result

    for _ in range(400):
        kept = max(len(text) - seeded.choice([0, 0, 1, 2, 5, 30]), 0)
        text = text[:kept] + seeded.choices(range(3), k=seeded.randint(1, 6))
        call("begin", text)
        ahead, pending = text + seeded.choices(range(3), k=3), []
        while slot.past < len(ahead) and seeded.random() > 0.1:
            count = max(min(seeded.randint(1, 4), len(text) - slot.past), 1)
            pending.append(row := call("take", count, len(text) - 2))
            assert snapshots[row.source] == ahead[: row.past]
            assert all(ring[at % 7] == ahead[: at + 1] for at in range(row.past)[-2:])
            snapshots[row.target] = ahead[: slot.past]
            ring |= {at % 7: ahead[: at + 1] for at in range(row.past, slot.past)}
            while len(pending) >= seeded.randint(1, 3):
                call("confirm", pending.pop(0), text)
    assert (
        sum(bool(n) for (name, *_), n in zip(calls, results, strict=True) if name == "begin") > 40
    )
    body = """
        const { Slot } = await import("./src/generation/cache.js");
        const ropeSwitch = { length: Infinity, rereads: false };
        const slot = new Slot(0, { chunk: 4, ring: 7, snapshots: 5, ropeSwitch });
        return given.map(([name, ...rest]) => slot[name](...rest) ?? null);
    """
    assert in_node(body, calls) == results
