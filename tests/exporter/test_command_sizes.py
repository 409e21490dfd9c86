"""`wgtorch export` with sizes, and the sizes that `hf:` models get unasked."""

import sys
import textwrap

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import wgtorch
from wgtorch import WgtorchError
from wgtorch.cli.application import application
from wgtorch.cli.options.shapes import parse_input, parse_ranges
from wgtorch.exporter.shapes.declaring import Axis, Declared
from wgtorch.exporter.shapes.defaults import token_limit
from wgtorch.exporter.sources.loading import load_model
from wgtorch.ops.core.target import Target

SOURCE = """
    import torch
    from torch import nn

    class Masked(nn.Module):
        def forward(self, x, mask):
            return (x * mask[:, 1:, None]).mean(1)

    blocks = nn.PixelUnshuffle(4)
    dense = nn.Linear(4, 2)
"""
TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 20}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "sized_models.py").write_text(textwrap.dedent(SOURCE))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    sys.modules.pop("sized_models", None)


def export(line):
    application(["export", *line.split(), "-o", "out"], standalone_mode=False)
    return wgtorch.load("out")


def ranges(program):
    return {name: (size.min, size.example, size.max) for name, size in program.sizes.items()}


def saved(architecture, **settings):
    import transformers

    kind = getattr(transformers, architecture)
    module = kind(kind.config_class(**settings)).eval()
    module.save_pretrained("model")
    return module


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1xcontext", [1, 7]),
        ("contextxcontextx2", [7, 7, 2]),
        ("x=2*x+1xx,max_x-1:int64", [7, 3, 4]),
        ("h2xh", [11, 2]),
        ("0x3", [0, 3]),
        ("scalar", []),
    ],
)
def test_names_may_hold_the_separator(text, expected):
    point = {"context": 7, "x": 3, "max_x": 5, "h": 2, "h2": 11}
    assert [length.at(point) for length in parse_input(text, point).shape] == expected


def test_an_example_is_stated_or_chosen():
    given = parse_ranges(["a=1..512", "b=32..1024@224", "c=9", "d=100..110"])
    assert [each.choose(None) for each in given.values()] == [16, 224, 9, 110]
    assert [each.choose(128) for each in given.values()] == [128, 224, 9, 110]


def test_shared_and_derived_sizes(matches, capsys):
    inputs = "--input mask=batchxlength+1 batchxlengthx3"
    program = export(f"sized_models:Masked {inputs} --size length=1..64 batch=1..4")
    assert ranges(program) == {"batch": (1, 1, 4), "length": (1, 8, 64)}
    printed = capsys.readouterr().out
    assert "input mask: float32 [batch, length + 1]" in printed
    assert "size length: 1 to 64, example 8" in printed
    module = load_model("sized_models:Masked").module
    matches(program, module, torch.randn(3, 37, 3), torch.randn(3, 38))


def test_multiples_and_a_size_that_is_fixed(matches):
    program = export("sized_models:blocks --input nx3x4*hx4*w --size h=1..9@3 w=2..5 n=2")
    assert str(program.input_shapes["input"]) == "(2, 3, 4*h, 4*w)"
    assert ranges(program) == {"h": (1, 3, 9), "w": (2, 4, 5)}
    matches(program, nn.PixelUnshuffle(4), torch.randn(2, 3, 4, 20))


class Scaled(nn.Module):
    def forward(self, x, *, scale):
        return x[::2] * scale


@pytest.mark.slow
def test_a_pt2_file_keeps_its_sizes(matches):
    n, x, scale = Dim("n", min=2, max=50), torch.randn(8, 3), torch.randn(4, 1)
    dynamic = {"x": {0: 2 * n}, "scale": {0: n}}
    exported = torch.export.export(Scaled(), (x,), {"scale": scale}, dynamic_shapes=dynamic)
    torch.export.save(exported, "model.pt2")
    for options, expected in [
        ("", {"x_0": (2, 4, 50)}),
        ("--size x_0=5..9", {"x_0": (5, 5, 9)}),
        ("--input scale=rowsx1 x=2*rowsx3 --size rows=2..20", {"rows": (2, 4, 20)}),
        ("--input 14x3 7x1", {}),
    ]:
        program = export(f"model.pt2 {options}")
        assert ranges(program) == expected
        matches(program, Scaled(), torch.randn(14, 3), scale=torch.randn(7, 1))
    with pytest.raises(WgtorchError, match=r"x_0.*51"):
        export("model.pt2 --size x_0=2..99")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--input batchx4", "give 'batch' a range, as in --size batch=1..512"),
        ("--input 2xcontext", "give 'context' a range"),
        ("--input nx4 --size n=1..8 m=1..8", "no size 'm' to give a range: the sizes are n"),
        ("--input 1x4 --size n=1..8", "name it in --input"),
        ("--input nx4 --size n=8..2", r"--size n=8\.\.2: .*must rise"),
        ("--input nx4 --size n=0..2", "must rise from 1 up"),
        ("--input nx4 --size n=1..8@9", "outside its range"),
        ("--input nx4 --size n=1..", "takes a range such as"),
        ("--input nx4 --size n=1..8 n=1..9", "twice"),
        ("--input n*nx4 --size n=1..8", "takes a shape such as"),
        ("--input nx4x --size n=1..8", "takes a shape such as"),
        ("--input 1xn --size n=1..8@4", "the model fixes size 'n'"),
        ("--input nx4 --size n=1..8 --opset base", "base operator set has fixed shapes"),
    ],
)
def test_mistakes_are_explained(folder, options, message):
    with pytest.raises(WgtorchError, match=message):
        export(f"sized_models:dense {options}")
    assert not (folder / "out").exists()


def test_a_text_model_varies_unasked(matches):
    settings = {"intermediate_size": 8, "max_position_embeddings": 42, "id2label": {0: "score"}}
    module = saved("RobertaForSequenceClassification", **TINY, **settings)
    assert token_limit(module) == 40
    program = wgtorch.export("hf:model", metadata={"note": 1})
    assert ranges(program) == {"batch": (1, 1, 32), "length": (1, 40, 40)}
    assert (program.metadata["labels"], program.metadata["note"]) == (["score"], 1)
    ids = torch.randint(2, 20, (3, 40))
    matches(program, module, ids, (ids > 5).long())


@pytest.mark.slow
def test_the_options_change_the_default_sizes(matches):
    module = saved("BertModel", **TINY, intermediate_size=8)
    ids = torch.randint(20, (2, 7))
    np.savez("batch.npz", input_ids=ids, attention_mask=ids > 3, token_type_ids=ids % 2)
    for options, expected in [
        ("", {"batch": (1, 1, 32), "length": (1, 128, 512)}),
        ("--size length=2..64 batch=1", {"length": (2, 64, 64)}),
        ("--input input_ids=1xlength", {"length": (1, 128, 512)}),
        ("--input 1x128 attention_mask=1x128", {}),
        ("-i batch.npz", {"batch": (1, 2, 32), "length": (1, 7, 512)}),
    ]:
        program = export(f"hf:model {options}")
        assert ranges(program) == expected
    ids = torch.randint(20, (5, 3))
    matches(program, module, input_ids=ids, attention_mask=ids >= 0, token_type_ids=ids % 2)
    assert not wgtorch.export("hf:model", dynamic_shapes={}).sizes


@pytest.mark.slow
def test_an_audio_model_starts_at_its_shortest_clip(matches, capsys):
    convolutions = {"conv_dim": (4, 4), "conv_kernel": (10, 3), "conv_stride": (5, 2)}
    settings = {"intermediate_size": 8, "num_conv_pos_embedding_groups": 2, **convolutions}
    module = saved("Wav2Vec2ForCTC", **TINY, **settings)
    program = export("hf:model --size batch=1..3")
    said = " ".join(capsys.readouterr().err.split())
    assert "'length' takes 20 to 30000, so that each tensor fits" in said
    assert ranges(program) == {"batch": (1, 1, 3), "length": (20, 16_000, 30_000)}
    matches(program, module, torch.randn(2, 20))


def defaults(most=64):
    names = {0: "batch", 1: "length"}
    axes = {axis: Axis(name, 1, most, fitted=True, optional=True) for axis, name in names.items()}
    return Declared({("x", axis): each for axis, each in axes.items()})


def test_a_default_size_that_the_model_fixes_is_announced():
    def looped(x):
        return sum(x[row] for row in range(len(x)))

    with pytest.warns(UserWarning, match=r"'batch' is fixed at 2: .*\n  at .*: return sum\("):
        program = wgtorch.export(looped, torch.ones(2, 5), dynamic_shapes=defaults())
    assert ranges(program) == {"length": (1, 5, 64)}


def test_a_default_size_that_cannot_be_exported_is_announced():
    def squeezed(x):
        return x.squeeze(0)

    with pytest.warns(UserWarning, match=r"(?s)'batch' is fixed at the example's.*squeeze"):
        program = wgtorch.export(squeezed, torch.ones(2, 5), dynamic_shapes=defaults())
    assert ranges(program) == {"length": (1, 5, 64)}
    with pytest.raises(WgtorchError, match="data-dependent"):
        wgtorch.export(lambda x: x.nonzero(), torch.ones(2, 5), dynamic_shapes=defaults())


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        (512, {"batch": (1, 1, 8), "length": (1, 4, 64)}),
        (64, {"batch": (1, 1, 2), "length": (1, 4, 32)}),
        (4, {"length": (1, 4, 4)}),
    ],
)
def test_default_ranges_give_way_to_memory(tokens, expected):
    def wide(x):
        return x[..., None].expand(-1, -1, Target.binding_bytes // 4 // tokens).amax()

    with pytest.warns(UserWarning, match="so that each tensor fits the 128 MiB"):
        program = wgtorch.export(wide, torch.ones(1, 4), dynamic_shapes=defaults(), check=False)
    assert ranges(program) == expected
