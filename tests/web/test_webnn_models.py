"""Whole models on WebNN, against eager torch."""

import io

import numpy as np
import pytest
import skimage.data
import timm
import torch
from PIL import Image
from sentence_transformers import SentenceTransformer

import wgtorch
from tests.runtime.test_foreign import folder  # noqa: F401
from tests.web import models, webnn
from tests.web.test_webnn import code, visit, webnn_tab  # noqa: F401
from wgtorch.cli import main

pytestmark = pytest.mark.slow

VERIFY = """const { verify } = await import(url + "verify.js"), reports = [];
    for (const [precision, float16] of [["fp32"], ["fp16"], ["fp16", true]])
        reports.push(await verify(await open({ precision, float16 })));
    return reports.map(({ ok, firstFailure }) => [ok, firstFailure]);"""
ASK = """const { pipeline } = await import(url + "pipeline.js");
    const answer = await pipeline(url, { backend: "webnn" });
    if (typeof argument[0] === "string") return lists(await answer(argument));
    return answer(new Blob([Uint8Array.from(argument)]));"""


@pytest.mark.parametrize("name", models.NETWORKS)
def test_a_right_device_verifies(visit, name):  # noqa: F811
    model = models.export(name)
    assert visit(model.programs, VERIFY, references=model.references) == [[True, None]] * 3


@pytest.mark.parametrize(
    "name", ["resnet18", "mobilenetv2_100", "convnext_atto", "vit_tiny_patch16_224"]
)
def test_a_classifier_matches_torch(webnn_tab, code, name):  # noqa: F811
    torch.manual_seed(0)
    module, x = timm.create_model(name), torch.randn(1, 3, 224, 224)
    with torch.no_grad():
        # Untrained layers would otherwise fade out, or be scaled to nothing.
        for key, weight in module.named_parameters():
            if key.endswith(("gamma", "bn2.weight")):
                weight.fill_(0.5)
        for layer in module.modules():
            layer.momentum = None
        module(x)
        expected = module.eval()(x).numpy()
    single = wgtorch.export(module, (x,))
    half = wgtorch.to_float16(single, [(x.numpy(),)])
    for program, float16, limit in ((single, False, 1e-4), (half, False, 2e-2), (half, True, 2e-2)):
        [found] = webnn.replay(webnn_tab, code, program, [x.numpy()], float16)
        print(name, error := models.relative_error(found.ravel(), expected))
        assert error < limit


def test_another_exporters_program_matches_torch(webnn_tab, code, folder):  # noqa: F811
    single, half = (wgtorch.load(folder / f"program{end}.json") for end in ("", "-fp16"))
    x, expected = (np.load(folder / f"{name}.npy") for name in ("input", "expected"))
    for program, float16, limit in ((single, False, 1e-4), (half, False, 2e-2), (half, True, 2e-2)):
        [found] = webnn.replay(webnn_tab, code, program, [x], float16)
        print(folder.name, error := models.relative_error(found.ravel(), expected))
        assert error < limit


@pytest.mark.parametrize("bits", ["int8", "int4"])
def test_quantised_weights_in_float16(webnn_tab, code, bits, device):  # noqa: F811
    torch.manual_seed(0)
    layers = torch.nn.Linear(256, 256), torch.nn.GELU(), torch.nn.Linear(256, 128)
    x = torch.randn(3, 256)
    half = wgtorch.export(torch.nn.Sequential(*layers).eval(), (x,), precision="fp16")
    program = wgtorch.quantize(half, bits)
    assert "quantized_linear" in str(program.chain)
    with wgtorch.Runner(program, device) as runner:
        [expected] = runner.run(x.numpy())
    wide, narrow = (webnn.replay(webnn_tab, code, program, [x.numpy()], n)[0] for n in (0, 1))
    assert not np.array_equal(wide, narrow)
    assert max(models.relative_error(each.ravel(), expected) for each in (wide, narrow)) < 2e-3


def test_resnet_labels_the_cat(visit):  # noqa: F811
    Image.fromarray(skimage.data.chelsea()).save(file := io.BytesIO(), "png")
    program = wgtorch.export("timm:resnet18.a1_in1k")
    best = visit(program, ASK, list(file.getvalue()), demo=False)[0]
    print(best)
    assert "cat" in best["label"]


@pytest.mark.parametrize(("flags", "limit"), [([], 1e-4), (["--fp16"], 2e-2)], ids=["fp32", "fp16"])
def test_minilm_embeds_texts_of_any_length(visit, tmp_path, flags, limit):  # noqa: F811
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["A witty film.", "It rained. " * 9]
    expected = SentenceTransformer(name).encode(texts)
    assert main(["export", f"hf:{name}", *flags, "-o", str(tmp_path)]) == 0
    found = visit(wgtorch.load(tmp_path), ASK, texts, demo=False)
    print(error := models.relative_error(np.ravel(found), expected))
    assert error < limit
