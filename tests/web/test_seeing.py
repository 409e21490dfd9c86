"""Generators that read pictures, in the player and the page, against Python's."""

import dataclasses
import json

import numpy as np
import pytest

import wgtorch
from tests.generation.seeing import (
    CAT,
    CUP,
    exported,
    gemma3,
    idefics3,
    idefics3_unscaled,
    llava,
    llava_padded,
    qwen2_5_vl,
    qwen3_5,
    qwen3_vl,
    trocr,
)
from tests.web.test_player import script
from tests.web.visiting import choose, png, settle, visit
from wgtorch.cli import main
from wgtorch.tasks.generation.rehearsal import asking

pytestmark = pytest.mark.slow
CLEAR = CUP.copy()
CLEAR.putalpha(CUP.convert("L").rotate(180))
PICTURES = [CAT, CLEAR, CAT.rotate(180)]
CHATS = [[0], [0, 1], [2], []]
"""The pictures of each. The third has the first's ids."""
ASK = """
    const { loadGenerator } = await import(`${url}generate.js`);
    const generator = await loadGenerator(url, { batch: 2, quickStart: false });
    const files = given.files.map((bytes) => new Blob([Uint8Array.from(bytes)]));
    const chatOf = (shown) => [{ role: "user", content: [
        ...shown.map((at) => ({ type: "image", image: files[at] })), { type: "text", text: "Who?" },
    ] }];
    const options = { maxNewTokens: 6, logprobs: 0 };
    const ask = (shown) => generator.chat(chatOf(shown), options).finish();
    const { vision } = generator.model.programs, { run } = vision;
    let tiles = 0;
    vision.run = (...inputs) => (tiles++, run(...inputs));
    const replies = [];
    for (const shown of given.chats) {
        const { tokens, logprobs, outcome } = await ask(shown);
        replies.push([tokens, logprobs[0].logprob, outcome.promptTokens, outcome.reused]);
    }
    const together = await Promise.all(given.chats.map((shown) => ask(shown)));
    return [replies, together.map(({ tokens }) => tokens), tiles];
"""


@pytest.mark.parametrize(
    "make",
    [idefics3, idefics3_unscaled, llava, llava_padded, gemma3, qwen2_5_vl, qwen3_vl, qwen3_5],
)
def test_chats_about_pictures(page, site, device, make):
    model = exported(make, chunk=24)
    url = site.publish(make.__name__, model, demo=False)
    files = [list(png(np.asarray(each))) for each in PICTURES]
    given = json.dumps({"files": files, "chats": CHATS})
    replies, together, tiles = script(page, url, f"const given = {given}; {ASK}")
    with wgtorch.Generator(model, device, batch=2) as generator:
        for shown, found in zip(CHATS, replies, strict=True):
            chat = [asking([PICTURES[at] for at in shown], "Who?")]
            "".join(reply := generator.chat(chat, max_new_tokens=6, logprobs=0))
            first = pytest.approx(reply.logprobs[0].logprob, abs=1e-3)
            assert found == [reply.tokens, first, reply.outcome.prompt_tokens, reply.outcome.reused]
        assert tiles == generator._pictures.runner._runs
    assert together == [tokens for tokens, *_ in replies]


def test_a_worker_takes_the_pictures_that_only_a_page_can_read(page, site):
    url = site.publish("seeing-worker", exported(idefics3, chunk=24), demo=False)
    body = f"""
        const generator = await (await import(`${{url}}worker.js`)).loadGenerator(url);
        const file = new Blob([Uint8Array.from({list(png(np.asarray(CAT)))})]);
        const ask = async (image) => {{
            const messages = [{{ role: "user", content: [{{ type: "image", image }}] }}];
            const reply = generator.chat(messages, {{ maxNewTokens: 1, logprobs: 0 }});
            return (await reply.finish()).logprobs[0].logprob;
        }};
        const imageOf = (src) => Object.assign(new Image(), {{ src }});
        const image = imageOf(URL.createObjectURL(file));
        const found = [await ask(image), await ask(file)];
        for (const canvas of [document.createElement("canvas"), new OffscreenCanvas(1, 1)]) {{
            Object.assign(canvas, {{ width: image.width, height: image.height }});
            canvas.getContext("2d").drawImage(image, 0, 0);
            const asked = ask(canvas);
            canvas.getContext("2d").reset();
            found.push(await asked);
        }}
        const refused = await failure(ask(imageOf("data:,")));
        generator.destroy();
        return [found, refused];
    """
    found, refused = script(page, url, body)
    assert found == pytest.approx([found[1]] * 4, abs=1e-5)
    assert refused.startswith("usage: This browser cannot read the picture")


@pytest.mark.parametrize("make", [idefics3, qwen2_5_vl])
def test_a_page_verifies_both_programs(page, site, make):
    model = exported(make, chunk=24)
    url = site.publish(
        f"checked-{make.__name__}", model, references=[wgtorch.record_references(model)], demo=False
    )
    body = """
        const { loadGenerator } = await import(`${url}generate.js`);
        const { verify } = await import(`${url}verify.js`);
        const { ok, checks } = await verify((await loadGenerator(url)).model);
        return [ok, [...new Set(checks.map(({ program }) => program))]];
    """
    assert script(page, url, body) == [True, ["vision", "text"]]


@pytest.mark.parametrize("make", [idefics3, qwen2_5_vl])
def test_the_page_chats_about_a_picture(page, site, device, make):
    model = exported(make, chunk=24)
    step = model.programs["text"]
    facts = step.metadata["generation"]
    facts = facts | {"settings": facts["settings"] | {"max_new_tokens": 6}}
    step = dataclasses.replace(step, metadata=step.metadata | {"generation": facts})
    model = wgtorch.Model(model.programs | {"text": step})
    visit(page, site.publish(f"seeing-{make.__name__}", model))
    choose(page, png(np.asarray(CAT)), "#attach-file")
    page.wait_for_selector("#attach-choose:has-text('(1)')")
    page.fill("#message", "Who?")
    page.press("#message", "Enter")
    page.wait_for_selector("#messages[aria-busy=false]")
    settle(page)
    assert page.locator("#messages .user img").count() == 1
    with wgtorch.Generator(model, device) as generator:
        expected = "".join(generator.chat([asking([CAT], "Who?")]))
    assert page.text_content("#messages .assistant") == expected
    page.reload()
    settle(page)
    assert page.text_content("#messages .assistant") == expected
    assert page.evaluate("messages.querySelector('img').naturalWidth") == CAT.width
    choose(page, png(np.asarray(CUP)), "#attach-file")
    page.get_by_label("Remove this picture").click()
    page.fill("#message", "And?")
    page.press("#message", "Enter")
    page.wait_for_selector("#messages[aria-busy=false]")
    settle(page)
    assert page.locator("#messages img").count() == 1


@pytest.mark.parametrize("make", [idefics3, trocr])
def test_the_command_bundles_with_a_picture_to_start_with_and_to_check(page, site, make, tmp_path):
    exported(make, **({} if make is trocr else {"chunk": 24})).save(tmp_path / "model")
    CAT.save(tmp_path / "cat.png")
    name = f"sampled-{make.__name__}"
    words = [tmp_path / "model", "--verify", "-i", tmp_path / "cat.png", "-o", site.root / name]
    assert main(["bundle", *map(str, words)]) == 0
    visit(page, url := f"{site.url}{name}/")
    page.wait_for_selector("#result-note:not(:empty)" if make is trocr else "#attached img")
    body = """
        const { loadGenerator } = await import(`${url}generate.js`);
        const { verify } = await import(`${url}verify.js`);
        return (await verify((await loadGenerator(url)).model)).ok;
    """
    assert script(page, url, body) is True


def test_the_page_reads_a_picture(page, site, device):
    visit(page, site.publish("trocr", program := exported(trocr)))
    choose(page, png(np.asarray(CUP)))
    settle(page)
    with wgtorch.Pipeline(program, device) as pipeline:
        assert page.text_content("#result-note") == pipeline(CUP).strip()
