"""worker.js gives what the page's own modules do, and leaves the page's GPU and network alone."""

import pytest

import wgtorch
from tests.tasks import programs as tasks
from tests.web import programs
from tests.web.firefox import in_every_browser
from tests.web.test_networks import twice
from tests.web.test_player import script

PRELUDE = """
    const inWorker = await import(`${url}worker.js`);
    const usedHere = [], { requestAdapter } = GPU.prototype;
    GPU.prototype.requestAdapter = function (wish) {
        usedHere.push(wish);
        return requestAdapter.call(this, wish);
    };
"""


@in_every_browser
def test_a_model_runs_and_is_verified(page, site):
    url = site.publish("worker", twice(), references=[wgtorch.record_references(twice())])
    body = """
        const progress = [], asked = [], ones = new Float32Array(500).fill(1);
        const model = await inWorker.load(url, {
            onProgress: (each) => progress.push(each.loaded === each.total),
            fetch: (file, init) => asked.push(file) && fetch(file, init),
        });
        await model.optimised;
        const runs = [model.run([ones]), model.programs.first.run([ones.fill(2)])];
        const [[y], [middle]] = await Promise.all(runs);
        const { ok } = await inWorker.verify(model);
        const refused = [await failure(model.run([x]))];
        refused.push(await failure(model.run([ones], { outputs: "gpu" })));
        const inFlight = failure(model.run([ones]));
        model.destroy();
        refused.push(await inFlight, await failure(model.run([ones])));
        refused.push(await failure(inWorker.load(`${url}nothing`)));
        refused.push(await failure(inWorker.load(url, { signal: AbortSignal.abort("enough") })));
        const facts = [model.inputs[0].name, progress.at(-1), asked[0] === `${url}bundle.json`];
        return [y[9], y.shape, middle[9], ok, facts, usedHere, refused];
    """
    *seen, refused = script(page, url, PRELUDE + body)
    assert seen == [31, [500], 13, True, ["first.x", True, True], []]
    causes = ["usage: Input", "usage: This cannot pass", *["usage: The model has been"] * 2]
    for message, cause in zip(refused, [*causes, "download: ", "enough"], strict=True):
        assert message.startswith(cause)


def test_a_generator_streams_and_stops(page, site):
    body = """
        const generator = await inWorker.loadGenerator(), stop = new AbortController();
        const messages = [{ role: "user", content: "Hello" }], pieces = [];
        const stopped = await failure((async () => {
            for await (const piece of generator.chat(messages, { signal: stop.signal })) {
                if (pieces.push(piece) === 3) stop.abort("enough");
            }
        })());
        for await (const piece of generator.chat(messages)) break;
        const all = await Array.fromAsync(generator.chat(messages, { maxNewTokens: 6 }));
        const { newTokens, stop: why } = generator.outcome;
        const refused = await failure(Array.fromAsync(generator.chat([])));
        generator.destroy();
        return [pieces.join(""), stopped, all.join(""), newTokens, why, usedHere, refused];
    """
    *seen, refused = script(page, site.publish("worker-chat", tasks.reciter()), PRELUDE + body)
    assert seen == ["<i>é", "enough", "<i>é ", 6, "length", []]
    assert refused.startswith("usage: messages must be")


def test_a_pipeline_takes_what_only_a_page_can_read(page, site):
    sounds = site.publish("worker-speller", tasks.speller(), demo=False)
    body = f"""
        const canvas = document.createElement("canvas"), pen = canvas.getContext("2d");
        pen.fillStyle = "blue";
        pen.fillRect(0, 0, 300, 150);
        const sound = new AudioBuffer({{ length: 4800, sampleRate: 48e3 }}), texts = [];
        sound.getChannelData(0).fill(0.4, 0, 2400).fill(0.6, 2400);
        const [classify, transcribe] = await Promise.all([url, "{sounds}"].map((each) =>
            inWorker.pipeline(each)));
        const [[[best]], text] = await Promise.all([
            classify([canvas]),
            transcribe(sound, {{ onText: (each) => texts.push(each) }}),
        ]);
        for (const each of [classify, transcribe]) each.destroy();
        return [best.label, best.score, text, texts, classify.model.name, usedHere];
    """
    url = site.publish("worker-colours", programs.classifier(), demo=False)
    expected = ["blue", pytest.approx(0.9647, abs=1e-4), "AB", ["AB"], "model", []]
    assert script(page, url, PRELUDE + body) == expected
