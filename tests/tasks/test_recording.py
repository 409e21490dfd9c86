"""What export records of a task, and the steps that must equal transformers' own."""

import json
from pathlib import Path

import pytest
import timm
import tokenizers
import torch
import transformers

from tests.tasks import programs
from wgtorch import export, load
from wgtorch.exporter.sources.loading import load_model
from wgtorch.tasks.embedding import Embedding
from wgtorch.tasks.task import Task

SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


def bert(folder, head, **settings):
    config = transformers.BertConfig(**SMALL, vocab_size=len(programs.WORDS), **settings)
    getattr(transformers, f"Bert{head}")(config).save_pretrained(folder)
    backend = tokenizers.Tokenizer.from_str(programs.word_pieces())
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)


def recorded(folder):
    task = load_model(f"hf:{folder}").metadata.get("task")
    return task and {name: value for name, value in task.items() if name != "tokenizer"}


@pytest.mark.parametrize(
    ("head", "settings", "task"),
    [
        ("ForSequenceClassification", {}, {"answer": "labels", "scores": "softmax"}),
        ("ForSequenceClassification", {"num_labels": 1}, {"answer": "labels", "scores": "sigmoid"}),
        ("ForTokenClassification", {}, {"answer": "spans"}),
        ("Model", {}, None),
    ],
)
def test_a_head_says_what_the_model_is_for(tmp_path, head, settings, task):
    bert(tmp_path, head, **settings)
    assert recorded(tmp_path) == task
    assert "task" not in load_model(f"hf:{tmp_path}").facts("other")


def test_an_embedding_has_the_models_own_pooling(tmp_path):
    bert(tmp_path, "Model")
    steps = [{"type": f"models.{name}", "path": name} for name in ("Pooling", "Normalize", "Dense")]
    (tmp_path / "Pooling").mkdir()
    (tmp_path / "Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 9}')
    (tmp_path / "modules.json").write_text(json.dumps(steps[:2]))
    expected = {"answer": "embedding", "pooling": "first", "normalise": True, "max_tokens": 9}
    assert recorded(tmp_path) == expected
    (tmp_path / "modules.json").write_text(json.dumps(steps))
    with pytest.warns(UserWarning, match="no task is recorded.*a Dense step"):
        assert recorded(tmp_path) is None


def test_a_picture_has_the_processors_sides(tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    transformers.ResNetModel(config).save_pretrained(tmp_path)
    assert load_model(f"hf:{tmp_path}").kwargs["pixel_values"].shape == (1, 3, 224, 224)
    transformers.ViTImageProcessor(size={"height": 40, "width": 56}).save_pretrained(tmp_path)
    assert load_model(f"hf:{tmp_path}").kwargs["pixel_values"].shape == (1, 3, 40, 56)


def test_timms_names_work_in_python(monkeypatch):
    module = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    settings = {"input_size": (3, 4, 4), "label_names": list("rgb"), "crop_mode": "squash"}
    module.num_classes, module.pretrained_cfg = 3, settings | {"crop_pct": 1.0}
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: module)
    program = export("timm:tiny", check=False)
    assert (Task.of(program).answer, program.metadata["image"]["crop"]) == ("labels", None)


def test_flags_record_the_task_of_a_model_of_ones_own(command):
    Path("net.py").write_text("import torch\nnet = torch.nn.Embedding(11, 5)")
    Path("tokenizer.json").write_text(programs.word_pieces())
    Path("labels.txt").write_text("a\nb")
    export = ["export", "net.py:net", "--input", "1x6:int64", "--no-check", "-o", "p"]
    export += ["--tokenizer", "tokenizer.json"]
    assert command(*export, "--task", "embedding", "pooling=max", "normalise=true").status == 0
    assert Task.of(load("p")) == Embedding(
        tokenizer=programs.word_pieces(), pooling="max", normalise=True
    )
    assert "embedding, tokenizer, pooling max" in command("inspect", "p").out
    for flags, message in (
        ("", "say what the model is for"),
        ("--task spans --labels labels.txt", "2 labels for 5 classes"),
        ("--task spans rate=3", "no setting 'rate'"),
    ):
        assert message in command(*export, *flags.split()).err
