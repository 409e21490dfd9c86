"""Exported models in browsers, against eager torch."""

import dataclasses
import json

import numpy as np
import pytest

from tests.marks import slow
from tests.web.firefox import in_every_browser
from tests.web.models import TOLERANCES, relative_error
from wgtorch import Builder
from wgtorch.verification.recorded import record_references

RUN = """async ({url, inputs, features, ...options}) => {
    const { load } = await import(`${url}wgtorch.js`);
    const { verify } = await import(`${url}verify.js`);
    const adapter = await navigator.gpu.requestAdapter();
    const device = await adapter.requestDevice({ requiredFeatures: features });
    const model = await load(url, { device, ...options });
    const report = await verify(model);
    const outputs = (await model.run(inputs)).map((output) => Array.from(output));
    device.destroy();
    return { outputs, report, precision: model.precision, features: model.features };
}"""


def run(page, url, model, features=(), **options):
    inputs = [array.ravel().tolist() for array in model.inputs]
    return page.evaluate(RUN, {"url": url, "inputs": inputs, "features": list(features), **options})


@pytest.mark.parametrize(
    ("page", "software", "features"),
    [
        ("chromium", False, ["subgroups"]),
        slow("chromium", False, []),
        ("chromium", True, []),
        pytest.param("firefox", False, ["shader-f16"], marks=pytest.mark.slow),
        pytest.param("firefox", False, [], marks=pytest.mark.slow),
        pytest.param("firefox", True, [], marks=pytest.mark.slow),
    ],
    indirect=["page"],
    ids=str,
)
@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", ["cnn", "transformer"])
def test_matches_eager_and_verifies(page, exported, name, precision, software, features):
    url, model = exported(name)
    result = run(page, url, model, features, precision=precision, software=software)
    assert result["precision"] == precision
    assert set(result["features"]) <= set(features)
    assert ("shader-f16" in result["features"]) == (
        "shader-f16" in features and precision == "fp16"
    )
    for actual, expected in zip(result["outputs"], model.expected, strict=True):
        assert relative_error(actual, expected) <= TOLERANCES[precision]
    report = result["report"]
    assert (report["ok"], report["firstFailure"]) == (True, None)
    program = model.programs[precision == "fp16"]
    assert {check["value"] for check in report["checks"]} > set(program.output_ids)


def with_wrong_weight(program, module):
    call = next(call for call in program.chain if module in call.source.module)
    values, index = list(program.values), call.args[1]
    values[index] = dataclasses.replace(values[index], data=values[index].data * np.float32(1.02))
    return dataclasses.replace(program, values=tuple(values))


def test_verification_names_the_first_wrong_layer(page, site, exported):
    _, model = exported("cnn")
    broken = with_wrong_weight(model.programs[0], "pointwise")
    url = site.publish("wrong-weight", broken, references=model.references[:1])
    report = run(page, url, model)["report"]
    failure = report["firstFailure"]
    assert not report["ok"]
    assert "pointwise" in [call["module"] for call in failure["calls"]]
    assert failure["tolerance"] < failure["error"] < 0.02

    page.goto(url)
    page.click("#verify")
    page.wait_for_selector("#verdict.failed")
    assert page.text_content("#verdict").startswith("First difference: pointwise")


@in_every_browser
def test_a_dispatch_that_does_nothing_cannot_pass_on_an_earlier_run(page, exported):
    url, _ = exported("cnn")
    script = """async (url) => {
        const model = await (await import(`${url}wgtorch.js`)).load();
        const { verify } = await import(`${url}verify.js`);
        const first = await verify(model);
        const { dispatchWorkgroups } = GPUComputePassEncoder.prototype;
        let count = 0;
        GPUComputePassEncoder.prototype.dispatchWorkgroups = function (...groups) {
            if (count++ > 0) dispatchWorkgroups.apply(this, groups);
        };
        const pending = verify(model);
        const meanwhile = await model.run([]).catch((error) => error.message);
        const { firstFailure } = await pending;
        return [first.ok, firstFailure.dispatch, firstFailure.error, meanwhile];
    }"""
    meanwhile = "The model cannot run while it is being verified."
    assert page.evaluate(script, url) == [True, 0, np.inf, meanwhile]


def test_the_page_verifies_a_model_that_takes_no_picture(page, site, exported):
    url, _ = exported("transformer")
    assert json.loads((site.root / "transformer/bundle.json").read_text())["demo"]["view"] is None
    page.goto(url)
    page.click("#verify")
    assert "results match PyTorch" in page.wait_for_selector("#verdict").text_content()
    assert page.is_hidden("#viewer")
    assert "tokens: int64 [1, 13]" in page.text_content("#facts")


def test_near_ties_are_reported_as_unjudged(page, site):
    b = Builder()
    doubled = b.call("aten.mul.Tensor", b.call("aten.exp.default", b.input("x", (8,))), 2.0)
    program = b.build([doubled, b.call("aten.argmax.default", doubled)])
    references = record_references(program, [np.ones(8, np.float32)])
    page.goto(site.publish("ties", program, references=[references]))
    page.click("#verify")
    assert not page.wait_for_selector("#verdict").text_content().startswith("All")
    assert "1 more follow a near tie" in page.text_content("#verdict-note")
