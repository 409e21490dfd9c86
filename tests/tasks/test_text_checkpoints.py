"""A named model of text gives its own library's answer, or is refused."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from scripts.sweeps.answers import stand_in
from scripts.sweeps.text_heads import byte_pairs, word_pieces
from tests.tasks.checkpoints import LONG, SIZES, saved
from tests.tasks.programs import sentiment
from wgtorch import Pipeline, WgtorchError, export, load
from wgtorch.exporter.check.answers.comparison import compare, reference_for, with_checked_task
from wgtorch.exporter.sources.loading import load_model

TEXTS = ["the cat", LONG, "A dog ran."]


def verdicts(folder):
    """Of each built-in sample, without tracing."""
    model = load_model(f"hf:{folder}")
    reference = reference_for(model, stand_in(model))
    return {sample.name: compare(reference, sample).verdict for sample in reference.samples()}


def embedder(folder, *steps, tokenizer=None, first=None, **settings):
    saved(folder / "network", "BertForMaskedLM", tokenizer)
    network = modules.Transformer(str(folder / "network"), max_seq_length=12, **first or {})
    library = SentenceTransformer(modules=[network, *steps], device="cpu", **settings)
    library.save(str(folder / "embedder"), create_model_card=False)
    return library, folder / "embedder"


def test_every_step_of_an_embedder_is_in_its_program(tmp_path, device):
    pooling = modules.Pooling(8, modules.Pooling.POOLING_MODES, include_prompt=False)
    prompts = {"query": "query: ", "document": "a dog , a mat : "}
    library, folder = embedder(
        tmp_path,
        *(pooling, modules.Dense(48, 7), modules.Normalize()),
        **{"prompts": prompts, "default_prompt_name": "query", "truncate_dim": 5},
    )
    program = export(f"hf:{folder}")
    assert list(program.outputs) == ["sentence_embedding"]
    with Pipeline(program, device) as embed:
        for options in ({}, {"prompt_name": "document"}, {"prompt": ""}, {"prompt": "far "}):
            with pytest.warns(UserWarning, match="1 of 3 texts was cut to the model's 12 tokens"):
                found = embed(TEXTS, **options)
            np.testing.assert_allclose(found, library.encode(TEXTS, **options), atol=1e-5)
        assert embed.truncated == 4
        with pytest.raises(WgtorchError, match="no prompt called 'other': it has query, document"):
            embed("a", prompt_name="other")


@pytest.mark.parametrize(
    ("tokenizer", "first"),
    [
        ({"do_lower_case": False}, {"do_lower_case": True}),
        ({"truncation_side": "left"}, {}),
        ({"split_special_tokens": True}, {}),
        ({}, {"processing_kwargs": {"text": {"max_length": 9}}}),
    ],
)
def test_an_embedders_settings_are_followed(tmp_path, tokenizer, first):
    _, folder = embedder(
        tmp_path, modules.Pooling(8), tokenizer=word_pieces(**tokenizer), first=first
    )
    assert set(verdicts(folder).values()) == {"right"}


def test_an_embedder_saved_with_a_head_has_none(tmp_path):
    saved(tmp_path, "BertForMaskedLM")
    steps = [("Transformer", ""), ("Pooling", "pooling")]
    listed = [{"type": f"sentence_transformers.models.{kind}", "path": at} for kind, at in steps]
    (tmp_path / "modules.json").write_text(json.dumps(listed))
    (tmp_path / "pooling").mkdir()
    modules.Pooling(8, "cls").save(str(tmp_path / "pooling"))
    model = load_model(f"hf:{tmp_path}")
    assert model.module(**model.kwargs)["sentence_embedding"].shape == (1, 8)
    assert set(verdicts(tmp_path).values()) == {"right"}
    # With another task, or none, it is the network alone.
    assert model.for_task({}).module(**model.kwargs)[0].shape == (1, 40, 8)


@pytest.mark.parametrize(
    ("kind", "tokenizer", "settings"),
    [
        ("BertForSequenceClassification", word_pieces, {"problem_type": "regression"}),
        ("BertForTokenClassification", word_pieces, {"num_labels": 3}),
        ("RobertaForTokenClassification", byte_pairs, {"max_position_embeddings": 70}),
    ],
)
def test_a_head_gives_its_pipelines_answer(tmp_path, kind, tokenizer, settings):
    names = dict(enumerate(["O", "B-PER", "I-PER", "S-LOC"])) if "Token" in kind else None
    settings = settings | ({"id2label": names, "num_labels": 4} if names else {})
    saved(tmp_path, kind, tokenizer(), **settings)
    found = verdicts(tmp_path)
    assert {name for name, verdict in found.items() if verdict != "right"} <= {
        *("an over-long text", "an over-long pair")
    }
    assert found["an over-long text"] == "refused"


def test_a_wrong_answer_costs_the_task(tmp_path):
    saved(tmp_path, "BertForSequenceClassification")
    model = load_model(f"hf:{tmp_path}")
    assert "task" in with_checked_task(stand_in(model), model, check=True).metadata
    del model.kwargs["token_type_ids"]  # Pairs are then refused, which is no wrong answer.
    assert "task" in with_checked_task(stand_in(model), model, check=True).metadata
    model.metadata["task"]["pairs"] = True
    with pytest.warns(
        UserWarning, match="no task is recorded.*a pair of texts is not transformers"
    ):
        assert "task" not in with_checked_task(stand_in(model), model, check=True).metadata


def test_missing_weights_are_never_drawn(tmp_path):
    saved(tmp_path, "BertModel")
    path = tmp_path / "model.safetensors"
    state = safetensors.torch.load_file(path)
    safetensors.torch.save_file({k: v for k, v in state.items() if "pooler" not in k}, path)
    model = load_model(f"hf:{tmp_path}")
    assert list(model.module(**model.kwargs)) == ["last_hidden_state"]

    config = json.loads((tmp_path / "config.json").read_text())
    config["architectures"] = ["BertForTokenClassification"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(WgtorchError, match=r"lacks 2 .*classifier\.bias.*drawn at random"):
        export(f"hf:{tmp_path}")


def test_a_missing_pooler_that_a_head_reads_is_named(tmp_path):
    model, _ = saved(tmp_path, "DebertaV2Model", pooler_hidden_size=8)
    model.config.architectures = ["DebertaV2ForSequenceClassification"]
    model.config.save_pretrained(tmp_path)
    with pytest.raises(WgtorchError, match=r"lacks 4 .*pooler\.dense\.bias.*drawn at random"):
        load_model(f"hf:{tmp_path}")


def test_a_head_that_transformers_lacks_is_not_dropped(tmp_path):
    model, _ = saved(tmp_path, "BertForSequenceClassification")
    model.config.architectures = ["BertForMoods"]
    model.config.save_pretrained(tmp_path)
    with pytest.raises(WgtorchError, match=r"is a BertForMoods.*leave out classifier\.bias"):
        export(f"hf:{tmp_path}")


def test_models_of_several_networks_are_refused_by_name(tmp_path, command):
    sizes = SIZES | {"image_size": 8, "patch_size": 4}
    config = transformers.CLIPConfig(text_config=SIZES | {"vocab_size": 9}, vision_config=sizes)
    transformers.CLIPModel(config).save_pretrained(tmp_path / "clip")
    with pytest.raises(WgtorchError, match="CLIPModel reads text and pictures together"):
        export(f"hf:{tmp_path / 'clip'}")
    assert "CLIPModel reads" in command("export", f"hf:{tmp_path / 'clip'}", "-o", "p").err
    Path("fox").mkdir()
    Path("fox/model_index.json").write_text('{"_class_name": "FluxPipeline"}')
    assert "diffusers' 'FluxPipeline'" in command("export", "hf:fox", "-o", "p").err
    Path("unet").mkdir()
    Path("unet/config.json").write_text('{"_class_name": "UNet2DModel", "_diffusers_version": "1"}')
    assert "'UNet2DModel', which is one network" in command("export", "hf:unet", "-o", "p").err
    parts = {"text_config": SIZES | {"vocab_size": 9}, "vision_config": sizes}
    seer = transformers.LlavaForConditionalGeneration(transformers.LlavaConfig(**parts))
    seer.save_pretrained("llava")
    with pytest.raises(WgtorchError, match="give --generate, or call export_generator"):
        export("hf:llava")


def test_a_model_that_speaks_is_refused_by_name(tmp_path):
    sizes = SIZES | {"flow_size": 8, "upsample_initial_channel": 16}
    transformers.VitsModel(transformers.VitsConfig(**sizes)).save_pretrained(tmp_path)
    with pytest.raises(WgtorchError, match="VitsModel makes sound"):
        export(f"hf:{tmp_path}")


class Head(torch.nn.Module):
    def __init__(self, pool):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.pool = torch.nn.Embedding(19, 3), pool

    def forward(self, ids, mask):
        return self.pool(self.table(ids), mask[..., None])


@pytest.mark.parametrize(
    ("pool", "graph", "answers"),
    [
        (lambda states, mask: (states * mask).sum(1), False, True),
        (lambda states, mask: (states * mask).sum(1), True, True),
        (lambda states, mask: states[:, -2], False, True),
        (lambda states, mask: states[:, -2], True, False),
        (lambda states, mask: states.mean(1), False, False),
    ],
)
def test_a_fixed_length_gives_the_unpadded_answer_or_none(device, recwarn, pool, graph, answers):
    module, tokenizer = Head(pool).eval(), word_pieces()
    task = {"answer": "labels", "scores": "none", "tokenizer": tokenizer.backend_tokenizer.to_str()}
    examples = torch.ones(1, 16).long(), torch.ones(1, 16).long()
    given = (torch.export.export(module, examples),) if graph else (module, examples)
    program = export(*given, metadata={"task": task})
    ids = tokenizer("the cat sat", return_tensors="pt").input_ids
    with Pipeline(program, device) as classify:
        if answers:
            expected = sorted(module(ids, torch.ones_like(ids))[0].tolist(), reverse=True)
            assert [each.score for each in classify("the cat sat")] == pytest.approx(expected)
            return
        assert "padding changes this model's answer" in str(recwarn.pop(UserWarning).message)
        with pytest.raises(WgtorchError, match="padding it to 16 would change"):
            classify("the cat sat")


def test_a_cross_encoder_scores_pairs(tmp_path, command, device):
    identity = {"activation_fn": "torch.nn.modules.linear.Identity"}
    kind, folder = "BertForSequenceClassification", tmp_path / "ranker"
    _, tokenizer = saved(folder, kind, num_labels=1, sentence_transformers=identity)
    pairs = [("the cat", text) for text in ("a dog", LONG * 3, "sat on a mat")]
    expected = CrossEncoder(str(folder), device="cpu").predict(pairs)
    assert command("export", f"hf:{folder}", "-o", "p").status == 0
    with Pipeline(load("p"), device) as rank, pytest.warns(UserWarning, match="1 of 3 texts"):
        np.testing.assert_allclose([best.score for (best,) in rank(pairs)], expected, atol=1e-5)

    texts = ["the cat", *(passage for _, passage in pairs)]
    report = command("run", "p", "--text", *texts, "--json").json
    found = [each["labels"][0]["score"] for each in report["answers"]]
    assert (found, report["truncated"]) == (pytest.approx(expected, abs=1e-5), 1)
    best = command("run", "p", "--text", *texts).out.splitlines()[1]
    assert float(best.split()[0]) == pytest.approx(expected.max(), abs=1e-3)
    np.savez("pair.npz", **tokenizer(*pairs[0], return_tensors="np"))
    (output,) = command("run", "p", "-i", "pair.npz", "--json").json["outputs"]
    assert output["mean"] == pytest.approx(expected[0], abs=1e-5)

    verify = ["verify", "p", "--model", f"hf:{folder}", "--text", *texts[:2]]
    checked = command(*verify)
    assert (checked.status, "is sentence-transformers'" in checked.out) == (0, True)
    program = load("p")
    task = program.metadata["task"] | {"scores": "sigmoid"}
    dataclasses.replace(program, metadata={**program.metadata, "task": task}).save("p")
    checked = command(*verify, "--json", "-")
    assert (checked.status, json.loads(checked.out)["ok"]) == (1, False)


def test_token_types_are_never_dropped(command, device):
    sentiment().save("p")
    ids, mask, types = [[2, 4, 3, 5, 3]], [[1] * 5], [[0, 0, 0, 1, 1]]
    np.savez("pair.npz", ids=ids, attention_mask=mask, token_type_ids=types)
    refused = command("run", "p", "-i", "pair.npz")
    assert (refused.status != 0, "token_type_ids" in refused.err) == (True, True)
    assert "leave it out" not in refused.err
    with Pipeline(sentiment(), device) as classify, pytest.raises(WgtorchError, match="token_type"):
        classify(("good", "bad"))
