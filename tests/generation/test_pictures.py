"""Picture to text, and chats about pictures, against transformers' own generate()."""

import base64
import io
import json

import openai
import pytest
import torch
from PIL import Image

import wgtorch
from tests.generation.seeing import (
    CAT,
    CUP,
    QWENS,
    checkpoint,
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
from tests.generation.test_requests import serving
from wgtorch import WgtorchError
from wgtorch.cli import main
from wgtorch.exporter.generation.picture_chat import PictureChat
from wgtorch.tasks.generation.features import PictureToken, Tile, readable
from wgtorch.tasks.generation.rehearsal import asking

NEW = 6
CHATS = [
    idefics3,
    *(pytest.param(make, marks=pytest.mark.slow) for make in (llava, gemma3, *QWENS)),
]


def their_caption(picture):
    model, processor, _ = checkpoint(trocr)
    ids = model.generate(processor(picture, return_tensors="pt").pixel_values)[0]
    return ids[1:].tolist(), processor.decode(ids, skip_special_tokens=True).rstrip("\ufffd")


def their_reply(make, messages):
    model, processor, _ = checkpoint(make)
    given = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    with torch.no_grad():
        made = model.generate(
            **given, max_new_tokens=NEW, output_logits=True, return_dict_in_generate=True
        )
    chances, ids = torch.cat(made.logits).log_softmax(1).max(1)
    return [(int(a), pytest.approx(float(b), abs=2e-3)) for a, b in zip(ids, chances, strict=True)]


def tokens_of(reply):
    "".join(reply)
    return [(each.token, each.logprob) for each in reply.logprobs]


def ask(generator, messages):
    return generator.chat(messages, max_new_tokens=NEW, logprobs=0)


def said(text):
    return {"role": "assistant", "content": [{"type": "text", "text": text}]}


def test_a_picture_that_attends_both_ways_is_not_cut():
    tile = Tile((b"", 0), None, 3, both_ways=True)
    tokens = [7, 7, *(PictureToken(3, tile, row) for row in range(3)), 7]
    assert [readable(tokens, 0, count) for count in range(1, 7)] == [1, 2, 2, 2, 5, 6]
    assert readable(tokens, 2, 2) == 0
    assert tokens[2:3] != [3] != tokens[2:3]


@pytest.mark.parametrize("make", [idefics3, qwen2_5_vl])
def test_a_processor_that_does_not_normalise_is_followed(make):
    model, processor = make()
    processor.image_processor.do_normalize = False
    settings = PictureChat.of(model, processor, 512, None).settings
    assert ([*settings.mean], [*settings.std]) == ([0] * 3, [1] * 3)


def test_pan_and_scan_is_refused():
    model, processor = gemma3()
    processor.images_kwargs = processor.images_kwargs | {"do_pan_and_scan": True}
    with pytest.raises(WgtorchError, match="pan and scan"):
        PictureChat.of(model, processor, 512, None)


@pytest.mark.slow
def test_a_caption_is_the_librarys(device, tmp_path):
    CUP.save(path := tmp_path / "cup.png")
    assert their_caption(CAT) != their_caption(CUP)
    with wgtorch.Generator(exported(trocr), device) as generator:
        assert list(generator.generate(CAT)) == their_caption(CAT)[0]
    with wgtorch.Pipeline(exported(trocr), device) as pipeline:
        assert pipeline([CAT, str(path)]) == [their_caption(each)[1] for each in (CAT, CUP)]


@pytest.mark.parametrize("make", CHATS)
def test_a_conversation_gives_generates_tokens(make, device):
    first = [asking([CAT], "Who?")]
    later = [*first, said("A cat."), asking([CUP, CAT], "And?")]
    other = [asking([CAT.rotate(180)], "Who?")]
    with wgtorch.Generator(exported(make, chunk=24), device) as generator:
        runner = generator._pictures.runner
        assert tokens_of(ask(generator, first)) == their_reply(make, first)
        read, once = generator.outcome.prompt_tokens, runner._runs
        assert tokens_of(ask(generator, later)) == their_reply(make, later)
        assert generator.outcome.reused >= read - 2
        assert runner._runs - once == (3 if make is idefics3 else 1)  # Only the cup's tiles.
        tokens_of(ask(generator, first))
        # Its ids are the first's.
        found = tokens_of(ask(generator, other))
        assert their_reply(make, other) == found != their_reply(make, first)
        plain = [{"role": "user", "content": "Who?"}]
        assert tokens_of(ask(generator, plain)) == their_reply(make, [asking([], "Who?")])
        assert tokens_of(ask(generator, [asking([CAT], "<image><boi>")]))
        with pytest.raises(WgtorchError, match="as a part of a message"):
            generator.complete(CAT)
        with pytest.raises(WgtorchError, match="no URL is fetched"):
            ask(generator, [asking(["https://example.org/cat.png"])])
        with pytest.raises(WgtorchError, match=r"message 0: .* reads no video"):
            ask(generator, [{"role": "user", "content": [{"type": "video"}]}])


@pytest.mark.slow
@pytest.mark.parametrize("make", [llava_padded, idefics3_unscaled])
def test_a_processor_that_pads_or_does_not_scale_is_followed(make, device):
    with wgtorch.Generator(exported(make, chunk=24), device) as generator:
        for picture in (CAT, CUP.rotate(90, expand=True), CAT.resize((21, 10))):
            chat = [asking([picture], "Who?")]
            assert tokens_of(ask(generator, chat)) == their_reply(make, chat)
        if make is llava_padded:
            with pytest.raises(WgtorchError, match="pads it to a square"):
                tokens_of(ask(generator, [asking([Image.new("RGB", (9000, 1))], "Who?")]))


@pytest.mark.slow
@pytest.mark.parametrize("make", [idefics3, gemma3, qwen2_5_vl, qwen3_5])
def test_replies_about_pictures_share_steps(make, device):
    chats = [[asking([picture] * 2, "Who?")] for picture in (CAT, CUP, CAT.rotate(180))]
    with wgtorch.Generator(exported(make, chunk=24), device, batch=3) as generator:
        replies = [ask(generator, chat) for chat in chats]
        assert [*map(tokens_of, replies)] == [their_reply(make, chat) for chat in chats]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "flags"),
    [
        (trocr, ["--fp16"]),
        (llava, ["--fp16", "--quantize", "int4"]),
        (qwen2_5_vl, ["--fp16", "--quantize", "int4", "--max-pixels", 1500]),
    ],
)
def test_the_commands(make, flags, device, tmp_path, capsys):
    def run(*words):
        assert main([*map(str, words)]) == 0
        return capsys.readouterr().out

    CAT.save(path := tmp_path / "cat.png")
    source, out = f"hf:{checkpoint(make)[2]}", tmp_path / "out"
    assert "-i photo.jpg" in run("export", source, "--generate", *flags, "-o", out)
    question = [] if make is trocr else ["--prompt", "Who?"]
    printed = run("generate", out, "-i", path, *question, "--max-new-tokens", NEW, "--json")
    with wgtorch.Generator(wgtorch.load(out), device) as generator:
        if question:
            reply = ask(generator, [asking([CAT], "Who?")])
        else:
            reply = generator.complete(CAT, max_new_tokens=NEW)
        assert json.loads(printed)["text"] == "".join(reply)
    if make is trocr:
        (answer,) = json.loads(run("run", out, "-i", path, "--json"))["answers"]
        assert answer["caption"].startswith(reply.text.rstrip("\ufffd"))
    run("verify", out, "-i", path, *question, "--model", source)


@pytest.mark.slow
@pytest.mark.parametrize("make", [gemma3, qwen3_vl])
def test_verify_compares_both_programs_with_the_model(make, device):
    model = exported(make, chunk=24)
    report = wgtorch.verify(model, CAT, module=checkpoint(make)[0], device=device)
    assert report.ok, report.verdict
    assert list(report.programs) == ["vision", "text"]


@pytest.mark.slow
@pytest.mark.parametrize("make", [idefics3, qwen2_5_vl])
def test_saved_references(make, device, tmp_path):
    model, path = exported(make, chunk=24), tmp_path / "references.safetensors"
    references = wgtorch.record_references(model, CAT, module=checkpoint(make)[0])
    first = references.programs["text"]
    assert any(step.inputs[4].any() and step.inputs[3].any() for step in (first, *first.later))
    report = wgtorch.verify(model, references=references.save(path), device=device)
    assert report.ok, report.verdict
    assert list(report.programs) == ["vision", "text"]


def as_part(picture):
    picture.save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}


def test_the_server_takes_pictures_only_from_the_request(device, tmp_path):
    CAT.save(path := tmp_path / "cat.png")
    generator = wgtorch.Generator(exported(idefics3, chunk=24), device, batch=2)
    with generator, serving(generator) as client:

        def answers(*parts):
            messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "Who?"}]}]
            return client.chat.completions.create(
                model="tiny", messages=messages, max_tokens=NEW, temperature=0, n=2
            ).choices

        expected = "".join(ask(generator, [asking([CAT, CUP], "Who?")]))
        found = answers(as_part(CAT), as_part(CUP))
        assert [each.message.content for each in found] == [expected] * 2
        for parts, cause in [
            ([{"type": "image_url", "image_url": {"url": f"{client.base_url}models"}}], "no URL"),
            ([{"type": "image_url", "image_url": {"url": str(path)}}], "no URL"),
            ([{"type": "image", "path": str(path)}], "text or image_url"),
            ([{"type": "image_url", "image_url": "data:;base64,A"}], "not in base64"),
            ([{"type": "image_url", "image_url": "data:;base64,AAAA"}], "image"),
            ([as_part(Image.new("1", (4096, 4096)))] * 9, "pixels together"),
        ]:
            with pytest.raises(openai.BadRequestError, match=f"message 0: .*{cause}"):
                answers(*parts)
