"""Labels that are chosen at each call, against transformers' pipelines."""

import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pytest
import sentence_transformers
import torch
import transformers

import wgtorch
from tests.tasks.checkpoints import LONG
from tests.tasks.programs import sentiment
from tests.tasks.several import CAT, bart_nli, clip, exported, folder_of, nli, siglip, verdicts
from wgtorch import Pipeline, WgtorchError
from wgtorch.exporter.check.answers.comparison import with_checked_task
from wgtorch.exporter.sources.loading import load_model
from wgtorch.reference.networks import model_inputs
from wgtorch.tasks.task import kinds

LABELS = ["a cat", "Two  dogs, on the BEACH!", "ΟΔΟΣ {} 猫"]


def assert_same(found, expected, tolerance=1e-4):
    assert [vars(each) for each in found] == [pytest.approx(e, abs=tolerance) for e in expected]


def library(make):
    return transformers.pipeline("zero-shot-image-classification", str(folder_of(make)))


@pytest.mark.parametrize("make", [clip, pytest.param(siglip, marks=pytest.mark.slow)])
def test_labels_and_embeddings_are_transformers(make, device):
    theirs, pictures = library(make), [CAT, CAT.rotate(90, expand=True)]
    assert verdicts(make)[-2:] == ["right", "right"]
    with Pipeline(exported(make), device) as ours:
        assert_same(ours(CAT, labels=LABELS), theirs(CAT, LABELS))
        for found, picture in zip(
            ours(pictures, labels=LABELS, template="{}"), pictures, strict=True
        ):
            assert_same(found, theirs(picture, LABELS, hypothesis_template="{}"))
        assert_same(ours(CAT, labels=LABELS[:1]), theirs(CAT, LABELS[:1]))
        inputs = theirs.preprocess(CAT, LABELS, "{}")
        with torch.no_grad():
            outputs = theirs.model(**inputs["text_inputs"][0], pixel_values=inputs["pixel_values"])
        np.testing.assert_allclose(ours(LABELS, embed="text"), outputs.text_embeds, atol=1e-5)
        np.testing.assert_allclose(ours(CAT), outputs.image_embeds[0], atol=1e-5)
        for options, cause in [
            ({}, "embed='text' or embed='picture'"),
            ({"labels": "a cat"}, "a list of one or more texts"),
            ({"labels": []}, "a list of one or more texts"),
            ({"labels": LABELS, "template": "a photo"}, "needs one {}"),
            ({"labels": ["cat" * 30]}, "the labels, in their template: .* takes 77"),
            ({"labels": LABELS, "multi_label": True}, "takes no multi_label"),
        ]:
            with pytest.raises(WgtorchError, match=cause):
                ours("cat.png", **options)


def test_the_commands(command):
    CAT.save("cat.png")
    exported(clip).save("clip")
    report = command("run", "clip", "-i", "cat.png", "--text", *LABELS, "--json").json
    expected = library(clip)(CAT, LABELS)
    assert report["answers"][0]["zero_shot"] == [pytest.approx(e, abs=1e-4) for e in expected]
    assert command("run", "clip", "--text", *LABELS, "-o", "texts.npy").status == 0
    assert np.load("texts.npy").shape == (3, 16)


def test_verify_gives_each_program_what_the_task_does(device):
    pixels, ids, mask = model_inputs(exported(clip), CAT, {"labels": ["cat", "dog"]})
    theirs = library(clip).preprocess(CAT, ["cat", "dog"])
    np.testing.assert_allclose(pixels, theirs["pixel_values"], atol=1e-5)
    assert ids.tolist() == theirs["text_inputs"][0]["input_ids"].tolist()
    assert mask.all()
    assert model_inputs(exported(clip), CAT)[1].shape[1] <= 16  # Made-up labels fit a small model.


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--fp16"], ["--quantize", "int4", "--size", "batch=1..2"]])
def test_narrow_precisions_verify(command, flags):
    CAT.save("cat.png")
    source = f"hf:{folder_of(clip)}"
    made = command("export", source, "-i", "cat.png", *flags, "-o", "p")
    assert made.status == 0, made.err
    asked = ["-i", "cat.png", "--text", "a cat", "a dog", "--template", "I see {}"]
    checked = command("verify", "p", *asked, "--model", source)
    assert checked.status == 0, checked.out + checked.err
    assert "is transformers's" in checked.out
    assert command("run", "p", "--text", *LABELS, "-o", "texts.npy").status == 0
    with Pipeline(exported(clip)) as wide:
        cosines = (np.load("texts.npy") * wide(LABELS, embed="text")).sum(1)
    assert cosines.min() > (0.9999 if "--fp16" in flags else 0.9)


def test_a_wrong_answer_loses_the_task():
    model, loaded = exported(clip), load_model(f"hf:{folder_of(clip)}")
    metadata = model.metadata | {"task": model.metadata["task"] | {"scale": 1}}
    checkpoint = dataclasses.replace(loaded.checkpoint, metadata=metadata)
    wrong = dataclasses.replace(model, metadata=metadata)
    with pytest.warns(UserWarning, match="its answer for a picture of 333 x 250 is not"):
        checked = with_checked_task(
            wrong, dataclasses.replace(loaded, checkpoint=checkpoint), check=True
        )
    assert "task" not in checked.metadata


def test_other_weights_bring_their_own_scale():
    loaded = load_model(f"hf:{folder_of(siglip)}", folder_of(siglip) / "model.safetensors")
    assert loaded.metadata["task"]["scale"] == pytest.approx(np.exp(2))


def test_a_checkpoint_with_no_processor_is_refused(tmp_path):
    shutil.copytree(folder_of(clip), tmp_path / "c", ignore=shutil.ignore_patterns("prepro*"))
    with pytest.raises(WgtorchError, match=r"CLIPModel .* has no image processor"):
        wgtorch.export(f"hf:{tmp_path / 'c'}")


def test_an_nli_model_labels_a_text(device, command):
    theirs = transformers.pipeline("zero-shot-classification", str(folder_of(nli)))
    labels = ["cat", "a dog", "mat", "far", "sat", "dogs ran"]

    def expected(text, labels, **options):
        said = theirs(text, labels, **options)
        return [
            {"label": n, "score": s} for n, s in zip(said["labels"], said["scores"], strict=True)
        ]

    assert verdicts(nli)[-2:] == ["right", "right"]
    with Pipeline(exported(nli), device) as ours:
        assert_same(ours("the cat sat", labels=labels), expected("the cat sat", labels))
        assert_same(ours("a dog", labels=["cat"]), expected("a dog", ["cat"]))
        with pytest.warns(UserWarning, match="1 text was cut to the model's 24 tokens"):
            found = ours([LONG * 2, "a mat"], labels=labels, multi_label=True, template="on {}")
        for each, text in zip(found, [LONG * 2, "a mat"], strict=True):
            assert_same(each, expected(text, labels, multi_label=True, hypothesis_template="on {}"))
        with pytest.raises(WgtorchError, match="more than this model's 24 tokens"):
            ours("a cat", labels=[LONG * 2])
    with Pipeline(sentiment(), device) as ours, pytest.raises(WgtorchError, match="entailment"):
        ours("good", labels=labels)
    exported(nli).save("nli")
    report = command("run", "nli", "--text", "a dog", "--labels", "cat", "mat", "--json").json
    wanted = [pytest.approx(each, abs=1e-4) for each in expected("a dog", ["cat", "mat"])]
    assert report["answers"][0]["labels"] == wanted


@pytest.mark.slow
def test_labels_as_a_shell_gives_them(command):
    program = exported(nli)  # As one of sentence-transformers is, it is called a reranker.
    task = program.metadata["task"] | {"reranker": True}
    dataclasses.replace(program, metadata={**program.metadata, "task": task}).save("nli")
    given, labels = ["run", "nli", "--json", "--text", "\ufeffa dog", "a cat"], [*"abcdef"]
    answers = command(*given, "--labels", "\ufeffa\r", *labels[1:]).json["answers"]
    assert [each["input"] for each in answers] == ["a dog", "a cat"]
    assert sorted(each["label"] for each in answers[0]["labels"]) == labels
    Path("labels.txt").write_text("a\nb")
    assert "is a file" in command(*given, "--labels", "labels.txt").err


def test_an_nli_cross_encoder_cuts_its_premise_too(tmp_path):
    sentence_transformers.CrossEncoder(str(folder_of(nli)), device="cpu").save(str(tmp_path))
    assert load_model(f"hf:{tmp_path}").metadata["task"]["cut_premise"] == 24


def test_a_bad_item_is_named_before_any_runs(monkeypatch):
    cases = {"voice": ["a", "猫"], "diffusion": ["a", 3], "click_mask": [CAT, "absent.png"]}
    for answer, items in (cases | {"caption": [CAT, b"junk"]}).items():
        monkeypatch.setattr(kinds()[answer], "run", lambda *_: pytest.fail("it ran"))
        task = kinds()[answer](**{"vocabulary": {"a": 1}} if answer == "voice" else {})
        with pytest.raises(WgtorchError, match="item 2 of 2"):
            task.run_all(None, items)


def test_a_classifier_that_reads_its_end_token(device):
    theirs = transformers.pipeline("zero-shot-classification", str(folder_of(bart_nli)))
    assert exported(bart_nli).sizes.keys() == {"batch", "length"}
    with Pipeline(exported(bart_nli), device) as ours:
        for apart in (False, True):
            found = ours("a cat", labels=["cat", "a dog", "x"], multi_label=apart)
            said = theirs("a cat", ["cat", "a dog", "x"], multi_label=apart)
            assert [each.label for each in found] == said["labels"]
            assert [each.score for each in found] == pytest.approx(said["scores"], abs=1e-4)


@pytest.mark.slow
def test_bart_mnli(command):
    name, text = "facebook/bart-large-mnli", "One day I will see the world."
    made = command(
        "export", f"hf:{name}", "--size", "length=1..64", "--size", "batch=1..4", "-o", "p"
    )
    assert made.status == 0, made.err
    labels = ["travel", "cooking", "ballroom dancing"]
    (answer,) = command("run", "p", "--text", text, "--labels", *labels, "--json").json["answers"]
    said = transformers.pipeline("zero-shot-classification", name)(text, labels)
    assert [each["label"] for each in answer["labels"]] == said["labels"]
    assert [each["score"] for each in answer["labels"]] == pytest.approx(said["scores"], abs=1e-4)
