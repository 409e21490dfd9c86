"""What export records of a task, and the steps that must equal transformers' own."""

from pathlib import Path

import timm
import torch
import transformers

from tests.tasks import programs
from wgtorch import export, load
from wgtorch.exporter.sources.loading import load_model
from wgtorch.tasks.embedding import Embedding
from wgtorch.tasks.task import Task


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
