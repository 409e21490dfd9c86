"""`wgtorch export`, and the MODEL forms."""

import sys
import textwrap

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch import nn

import wgtorch
from tests.exporter.support import constants
from wgtorch import WgtorchError
from wgtorch.cli import main
from wgtorch.cli.application import application
from wgtorch.exporter.sources.loading import load_model

pytestmark = pytest.mark.filterwarnings("ignore:fp16 ranges are measured on made-up")

SOURCE = """
    import torch
    from torch import nn
    from neighbour import WIDTH

    class Net(nn.Module):
        def __init__(self, width=WIDTH):
            super().__init__()
            self.table = nn.Embedding(7, width)
            self.head = nn.Linear(width, 7, bias=False)
            self.head.weight = self.table.weight
            self.drop = nn.Dropout()

        def forward(self, x, ids):
            return self.head(self.drop(x + self.table(ids)))

    instance = Net()
    image = nn.Conv2d(3, 8, 3)
    number = 3

    def with_inputs():
        return Net(), (torch.ones(2, 4), torch.tensor([1, 2]))

    def needs_arguments(width):
        return Net(width)

    class TwoFaced(nn.Module):
        def forward(self, x):
            return x + torch.compiler.is_compiling()

    def broken():
        return 1 / 0
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "my_models.py").write_text(textwrap.dedent(SOURCE))
    (tmp_path / "neighbour.py").write_text("WIDTH = 4")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    sys.modules.pop("my_models", None)


def export(line):
    application(["export", *line.split(), "-o", "out"], standalone_mode=False)
    return wgtorch.load("out")


def shapes(program):
    return [program.tensor(index).shape for index in program.input_ids]


@pytest.mark.parametrize(
    "line",
    [
        "my_models.py:Net --input 2x4 --input 2:int64",
        "my_models.py:instance --input ids=2:int64 --input x=2x4",
        "my_models:Net -i x.npy ids.npy",
        "my_models:Net -i ids=ids.npy x=x.npy",
        "my_models:Net -i both.npz",
        "my_models.py:with_inputs",
        "my_models.py:with_inputs --input 2x4 2",
    ],
)
def test_python_forms_with_weights(matches, line):
    module = load_model("my_models.py:Net").module
    safetensors.torch.save_model(module, "trained.safetensors")
    inputs = {"x": torch.randn(2, 4), "ids": torch.tensor([6, 0])}
    np.save("x.npy", inputs["x"].double())
    np.save("ids.npy", inputs["ids"])
    np.savez("both.npz", **inputs)
    program = export(f"{line} --weights trained.safetensors")
    matches(program, module, **{name: inputs[name] for name in program.input_names})


def test_the_check_refuses_unless_it_is_turned_off(folder):
    with pytest.raises(WgtorchError, match=r"differs from the module(?s:.*)--no-check"):
        export("my_models.py:TwoFaced --input 3")
    assert not (folder / "out").exists()
    assert shapes(export("my_models.py:TwoFaced --input 3 --no-check")) == [(3,)]


def test_a_bug_of_ours_in_loading_has_its_own_status(monkeypatch):
    line = ["export", "my_models.py:broken", "-o", "out"]
    assert main(line) == 2
    monkeypatch.setattr("wgtorch.exporter.sources.python_code._require_no_arguments", None)
    assert main(line) == 70


def test_inputs_that_were_made_up_are_not_called_the_users():
    np.save("x.npy", np.ones((1, 5, 8, 8), "f"))
    with pytest.raises(WgtorchError, match=r"wgtorch made the example inputs.*--input.*-i FILE"):
        export("my_models.py:image --input 1x5x8x8")
    with pytest.raises(WgtorchError, match="Check that the module runs on these example inputs"):
        export("my_models.py:image -i x.npy")


def test_fp16_on_a_folder_of_images(folder, capsys):
    (folder / "photos").mkdir()
    for shade in (40, 200):
        Image.new("RGB", (30, 20), (shade, 9, 99)).save(f"photos/{shade}.png")
    program = export("my_models:image --input 1x3x8x8 --fp16 --calibration photos --mean 0.5")
    assert program.metadata["image"] == {"mean": [0.5]}
    assert constants(program)[0].dtype == np.float16
    assert "2 samples" in capsys.readouterr().out
    assert shapes(export("my_models:image --input 1x3x6x9 -i photos/40.png --fp16")) == [
        (1, 3, 6, 9)
    ]


def test_a_pt2_file(matches):
    module, x = nn.Linear(3, 2), torch.randn(4, 3)
    torch.export.save(torch.export.export(module, (x,)), "model.pt2")
    matches(export("model.pt2 --fp16 --opset base"), module, x, tolerance=3e-3)


def test_a_timm_model_brings_its_image_settings_and_labels(matches):
    import timm

    module = timm.create_model("test_resnet.r160_in1k").eval()
    safetensors.torch.save_model(module, "timm.safetensors")
    program = export("timm:test_resnet.r160_in1k --weights timm.safetensors --input 1x3x32x32")
    assert program.metadata["image"]["mean"] == list(module.pretrained_cfg["mean"])
    assert program.metadata["labels"][281].startswith("tabby")
    matches(program, module, torch.randn(1, 3, 32, 32))


def test_a_transformers_model_brings_its_inputs_and_labels(matches):
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 20}
    config = transformers.BertConfig(**sizes, intermediate_size=8, id2label={0: "no", 1: "yes"})
    module = transformers.BertForSequenceClassification(config).eval()
    module.save_pretrained("bert")
    assert [t.shape for t in load_model("hf:bert").kwargs.values()] == [(1, 128), (1, 128)]
    program = export("hf:bert --input 1x5 --input attention_mask=1x5")
    assert program.metadata["labels"] == ["no", "yes"]
    matches(program, module, torch.tensor([[3, 19, 7, 0, 0]]), torch.tensor([[1, 1, 1, 0, 0]]))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("resnet18", "A MODEL is file.py:name"),
        ("absent.py:Net", "absent.py: no such file"),
        ("absent.pte", "absent.pte: no such file"),
        ("absent_package:Net", "No module named 'absent_package'"),
        ("my_models.py:Other", "nothing called 'Other'"),
        ("my_models.py:number", "gives a int"),
        ("my_models.py:needs_arguments", "without arguments"),
        ("my_models.py:broken", r"ZeroDivisionError.*\n.*my_models.py:\d+: return 1 / 0"),
        ("timm:no_such_net", "no_such_net"),
        ("my_models.py:Net", "Give --input"),
        ("my_models.py:image -i photo.png", "give --input"),
        ("my_models.py:image --input 3by4", "takes a shape such as"),
        ("my_models.py:image --input 3x4:float8", "float8"),
        ("my_models.py:image --input 1x5x8x8", "could not trace"),
        ("my_models.py:image --budget 0.1", "needs --fp16"),
        ("my_models.py:image --weights neighbour.py", r"takes a \.safetensors file.*\n.*save_file"),
        ("my_models.py:image --weights bias.safetensors", r"1 missing \(weight\) and 1 unexpected"),
        ("my_models.py:Net --weights table.safetensors", "size mismatch for table.weight"),
    ],
)
def test_mistakes_are_explained(folder, line, message):
    safetensors.torch.save_file({"bias": torch.ones(8), "b": torch.ones(1)}, "bias.safetensors")
    safetensors.torch.save_file({"table.weight": torch.ones(8)}, "table.safetensors")
    with pytest.raises(WgtorchError, match=message):
        export(line)
    assert not (folder / "out").exists()
