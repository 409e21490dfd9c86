"""What a request may ask of generate.js, against Python's Generator."""

import json

import jsonschema
import pytest

from tests.generation.replies import SCHEMA
from tests.web.test_generate import PROMPT, chat, in_page  # noqa: F401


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
