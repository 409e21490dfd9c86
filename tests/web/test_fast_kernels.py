"""Winograd's method and packed f16 in the player. No software adapter would choose either."""

import dataclasses

import pytest

import wgtorch
from tests.marks import slow
from tests.operators import test_packed as packed
from tests.operators import test_winograd as winograd
from tests.operators.variable import results_in_torch
from tests.web.models import relative_error
from tests.web.test_models import RUN
from wgtorch.ops.winograd import POSITIONS
from wgtorch.web import variants


@pytest.fixture
def play(page, site, tmp_path, monkeypatch):
    """Runs and verifies a bundle of one plan, whose shaders may have a `fault` put in."""

    def run(program, inputs, choices, features=(), fault=("", "")):
        target = dataclasses.replace(variants._DEFAULT, f16=bool(features), choices=choices)
        plan = variants._variant(program, target).plan
        assert set(choices.values()) <= {dispatch.kernel for dispatch in plan.dispatches}
        shaders = tuple(shader.replace(*fault) for shader in plan.shaders)
        only = [variants.Variant(dataclasses.replace(plan, shaders=shaders), target)]
        monkeypatch.setattr(variants, "compile_variants", lambda program: only)
        references = [wgtorch.record_references(program, inputs)]
        url = site.publish(f"{tmp_path.name}-{len(fault[0])}", program, references=references)
        given = {"url": url, "inputs": [each.ravel().tolist() for each in inputs]}
        result = page.evaluate(RUN, given | {"features": list(features), "software": False})
        (expected,) = results_in_torch(program, inputs)
        return relative_error(result["outputs"][0], expected), result["report"]["ok"]

    return run


@pytest.mark.parametrize(
    ("page", "features", "kernel", "room"),
    [
        ("chromium", [], "row", 2**20),
        slow("chromium", [], "tile", 168),
        slow("firefox", ["shader-f16"], "row", 168),
    ],
    indirect=["page"],
    ids=str,
)
def test_winograd_runs_and_verifies(play, monkeypatch, features, kernel, room):
    monkeypatch.setattr("wgtorch.ops.winograd.MOST_BYTES", 4 * POSITIONS * room)
    x = winograd.noise(2, 5, 7, 10)
    spiked = x.copy()
    spiked[1, 2, 3, 4] = 4000  # Its tiles are computed directly.
    program = winograd.residual(x.shape, winograd.noise(10, 10, 3, 3) / 8)
    error, verified = play(program, [spiked], {"winograd": kernel}, features)
    assert error < 1e-3
    assert verified
    if kernel == "tile":
        fault = "var sum1_1 = ", "var sum1_1 = 1.05 * "
        assert not play(program, [x], {"winograd": kernel}, features, fault)[1]


@pytest.mark.slow
@pytest.mark.parametrize("page", ["firefox"], indirect=True)
@pytest.mark.parametrize("family", ["matmul", "attention"])
def test_packed_f16_runs_and_verifies(play, family):
    if family == "matmul":
        program, inputs = packed.layer(), [winograd.noise(40, 1024)]
        choices = {family: packed.SLICED}
    else:
        program, inputs, _ = packed.attention(70, 150, 8, 8).build("float16")
        program, choices = packed.calibrated(program), {family: packed.ATTENTION}
    error, verified = play(program, inputs, choices, ["shader-f16"])
    assert error < 2e-3
    assert verified
    fault = "+ vec4(low.yw, high.yw)", "+ 1.05 * vec4(low.yw, high.yw)"
    assert not play(program, inputs, choices, ["shader-f16"], fault)[1]
