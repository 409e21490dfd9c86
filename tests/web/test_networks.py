"""A Model of several programs in the player, under verification and on the demo page."""

import numpy as np
import pytest

import wgtorch
from tests.program.test_model import EXPECTED, IDS, tied
from tests.web import programs
from tests.web.test_player import script
from tests.web.visiting import choose, halves, scores, visit
from wgtorch import Builder, Model, WgtorchError
from wgtorch.cli import main


def test_run_follows_the_connections_and_reads_back_only_the_end(page, site):
    body = f"""
        const model = await load(), mapped = [], {{ mapAsync }} = GPUBuffer.prototype;
        const ids = {IDS[0].tolist()}, one = {{ data: [ids[1]], shape: [1, 1] }};
        GPUBuffer.prototype.mapAsync = function (mode, offset, size) {{
            mapped.push(size);
            return mapAsync.call(this, mode, offset, size);
        }};
        const overlapping = [model.run([ids]), model.run({{ "encoder.ids": one }})];
        const [[all], [short]] = await Promise.all(overlapping);
        GPUBuffer.prototype.mapAsync = mapAsync;
        const {{ encoder, head }} = model.programs;
        const [states] = await encoder.run([ids], {{ outputs: "gpu" }});
        const [apart] = await head.run([states]);
        const [left] = await model.run([ids], {{ outputs: "gpu" }});
        const long = {{ data: Array(9).fill(0), shape: [1, 9] }};
        return {{
            ports: [...model.inputs, ...model.outputs].map(({{ name }}) => name),
            results: [[...all], [...apart], await read(model.device, left)],
            short: [short.shape, [...short]],
            mapped,
            refused: [await failure(model.run([[50, 0, 0]])), await failure(model.run([long]))],
        }};
    """
    seen = script(page, site.publish("tied", tied(), demo=False), body)
    assert seen["ports"] == ["encoder.ids", "head.scores"]
    np.testing.assert_allclose(seen["results"], [EXPECTED.ravel()] * 3, atol=1e-4)
    assert seen["short"] == [[1, 1, 50], pytest.approx(EXPECTED[0, 1], abs=1e-4)]
    assert seen["mapped"] == [4, 600, 4, 200]
    for message, cause in zip(seen["refused"], ["aten.embedding", "axis 1 must be"], strict=True):
        assert cause in message
        assert 'program "encoder"' in message


def twice(scale=2.0):
    both = {"first": programs.affine(2.0, length=500), "second": programs.affine(scale, length=500)}
    return Model(both, {"second.x": "first.y"})


def test_shared_weights_come_once_and_a_fault_is_blamed_on_its_program(page, site):
    references = wgtorch.record_references(twice())
    body = """
        const fetched = [], { verify } = await import(`${url}verify.js`);
        const counting = (file, init) => fetched.push(file) && fetch(file, init);
        const model = await load(url, { fetch: counting, store: false });
        const weights = fetched.filter((file) => file.endsWith(".bin"));
        const [y] = await model.run([new Float32Array(500).fill(1)]);
        const { ok, firstFailure } = await verify(model);
        const repeats = weights.length - new Set(weights).size;
        return [repeats, model.bytes.weights, y[9], ok, firstFailure];
    """
    right = site.publish("twice", twice(), references=[references], demo=False)
    assert script(page, right, body) == [0, 2000, 31, True, None]
    wrong = site.publish("twice-wrong", twice(2.5), references=[references], demo=False)
    *_, ok, failure = script(page, wrong, body)
    assert (ok, failure["program"]) == (False, "second")


def test_the_command_bundles_a_model_whose_task_the_page_shows(page, site, tmp_path):
    b = Builder()
    head = b.build([b.call("aten.mean.dim", b.input("x", (1, 3, 16, 16)), [2, 3], False)])
    body = programs.mixer(4 * np.eye(3))
    connections = {"head.x": f"body.{body.output_names[0]}"}
    metadata = {"labels": ["red", "green", "blue"]}
    Model({"body": body, "head": head}, connections, metadata).save(tmp_path)
    assert main(["bundle", str(tmp_path), "-o", str(site.root / "networks"), "--verify"]) == 0
    visit(page, f"{site.url}networks/")
    assert "body, head" in page.text_content("#facts")
    page.evaluate("() => { const now = Date.now; performance.now = () => 50 * now(); }")
    page.click("#benchmark")
    page.wait_for_selector("#benchmark-result:has-text('made-up inputs')")
    choose(page, halves((0, 255, 0), (0, 255, 0)))
    assert scores(page)[0] == ("green", "96.5%")
    page.click("#verify")
    assert "results match PyTorch" in page.wait_for_selector("#verdict").text_content()


def test_precisions_must_be_of_one_model(tmp_path):
    half = programs.affine(2.0, "float16", 500)
    with pytest.raises(WgtorchError, match=r"not the same model: .* second\.x from first\.y"):
        wgtorch.bundle([twice(), Model({"first": half, "second": half})], tmp_path)
