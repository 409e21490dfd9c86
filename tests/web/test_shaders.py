"""Every variant meets the compilers that users have: Tint, and naga's writers of MSL and HLSL."""

import dataclasses
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import wgtorch
from tests.marks import slow
from tests.operators import test_batches as batches
from tests.operators import test_winograd as winograd
from tests.operators.harness import all_cases, kernel_choices, plans
from tests.operators.test_packed import (
    ATTENTION,
    INT4,
    PRODUCT,
    RISING,
    SLICED,
    WHOLE,
    calibrated,
    offered,
    two_layers,
)
from tests.operators.test_varying_cases import cases_of, most_varied
from tests.operators.variable import size
from tests.web.metal import translate
from tests.web.models import TOLERANCES, relative_error
from wgtorch.ops.core.target import Target
from wgtorch.runtime.compiler.compilation import compile_program
from wgtorch.web.variants import for_browser

HERE = Path(__file__).parent
VARIANTS = {
    "fp32": (Target(subgroups=True), "float32"),
    "fp16": (Target(f16=True, subgroups=True), "float16"),
    "packed fp16": (Target(), "float16"),
    "software": (Target(software=True), "float32"),
}


def varying_plans(cases, target, precision):
    """As `plans`, for those of the cases whose lengths can vary."""
    for case in cases:
        if precision in case.precisions and (program := most_varied(case.build(precision)[0])):
            for choices in kernel_choices(program, target):
                yield case, compile_program(program, dataclasses.replace(target, choices=choices))


def some_varying_plans(target, precision):
    """Most of these have barriers, and a browser must see that sizes keep those uniform."""
    products = ("convolution", "bmm", "scaled_dot_product_attention")
    for name in (*products, "_softmax", "native_layer_norm", "mean", "cumsum", "sort", "embedding"):
        yield next(varying_plans(cases_of(name), target, precision))


def fixed_plans(target, precision):
    """The cases are too small for Winograd's method."""
    yield from plans(target, precision)
    program = winograd.residual((1, 9, 7, 8), winograd.noise(8, 8, 3, 3))
    for kernel in winograd.KERNELS:
        forced = dataclasses.replace(target, choices={"winograd": kernel})
        yield f"winograd {kernel}", compile_program(program, forced)


SWEEPS = {
    "fixed": fixed_plans,
    "some varying": some_varying_plans,
    "varying": lambda *variant: varying_plans(all_cases(), *variant),
}


@pytest.fixture(
    scope="module",
    params=[
        ("fixed", "fp16"),
        ("some varying", "fp32"),
        *(slow(("fixed", variant)) for variant in VARIANTS if variant != "fp16"),
        *(slow(("varying", variant)) for variant in VARIANTS),
    ],
    ids=" ".join,
)
def shaders(request):
    """Each distinct shader of the operator cases and their candidates, and a case that has it."""
    sweep, variant = request.param
    cases = SWEEPS[sweep](*VARIANTS[variant])
    found = {shader: repr(case) for case, plan in cases for shader in plan.shaders}
    assert len(found) > (10 if sweep == "some varying" else 100)
    assert any("var<uniform> sizes" in shader for shader in found) == (sweep != "fixed")
    return found


def complaints(shaders, messages):
    pairs = zip(shaders.values(), messages, strict=True)
    return [f"{case}: {message}" for case, message in pairs if message]


@pytest.fixture
def tint(page, site):
    (site.root / "tint.js").write_bytes((HERE / "tint.js").read_bytes())
    script = """async () => {
        const adapter = await navigator.gpu.requestAdapter();
        const device = await adapter.requestDevice({ requiredFeatures: ["subgroups"] });
        const shaders = await (await fetch("shaders.json")).json();
        return (await import("./tint.js")).compile(device, shaders);
    }"""

    def compile_all(shaders):
        # SwiftShader has no shader-f16. Shaders use the type only for storage, so f32 can stand in.
        sources = [for_browser(s).replace("enable f16;", "alias f16 = f32;") for s in shaders]
        (site.root / "shaders.json").write_text(json.dumps(sources))
        return complaints(shaders, page.evaluate(script))

    return compile_all


def test_tint_is_really_asked(tint):
    (complaint,) = tint({"const a = 1 & 2 | 4;": "mixed", "const a = 1;": "fine"})
    assert complaint.startswith("mixed: ")
    assert "parenthesis" in complaint


def test_every_kernel_variant_compiles_in_chromium(tint, shaders):
    assert tint(shaders) == []


def test_packed_f16_kernels_compile_in_chromium_and_translate(tint):
    target = Target(f16=True, workgroup_bytes=2**15)
    programs = [calibrated(case.build("float16")[0]) for case in (PRODUCT, INT4, RISING)]
    programs += [batches.layer(5, 555, bits)[0] for bits in (4, 8)]
    found = {
        shader: name
        for program in (*programs, two_layers(size("rows", 100, 200)))
        for family, name in offered(program, target)
        if name in (WHOLE, SLICED, ATTENTION) or name.startswith("packed-looped")
        for shader in compile_program(
            program, dataclasses.replace(target, choices={family: name})
        ).shaders
    }
    assert tint(found) == complaints(found, [each["error"] for each in translate(found)]) == []


def test_naga_is_really_asked():
    (translation,) = translate(["const a = nothing;"])
    assert "nothing" in translation["error"]


def test_every_kernel_variant_translates_to_msl_and_hlsl(shaders):
    translations = translate(shaders)
    assert complaints(shaders, [each["error"] for each in translations]) == []
    assert all("kernel void" in t["msl"] and "[numthreads(" in t["hlsl"] for t in translations)


@pytest.fixture
def dawn():
    """Runs a job on Chromium's WebGPU in Node, on an adapter that has shader-f16."""
    if "WGTORCH_DAWN" not in os.environ:
        pytest.skip("set WGTORCH_DAWN as docs/contributing/testing.md says")

    def run(job):
        command = ["node", HERE / "dawn.js", os.environ["WGTORCH_DAWN"]]
        done = subprocess.run(command, input=json.dumps(job), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


@pytest.mark.slow
def test_every_kernel_variant_makes_a_pipeline_in_dawn(dawn, shaders):
    assert complaints(shaders, dawn({"shaders": list(map(for_browser, shaders))})) == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cnn", "transformer"])
def test_the_player_with_shader_f16(dawn, exported, name):
    url, model = exported(name)
    result = dawn({"url": url, "inputs": [array.ravel().tolist() for array in model.inputs]})
    assert "shader-f16" in result["features"]
    assert (result["report"]["ok"], result["report"]["firstFailure"]) == (True, None)
    for actual, expected in zip(result["outputs"], model.expected, strict=True):
        assert relative_error(actual, expected) <= TOLERANCES["fp16"]


@pytest.mark.slow
def test_the_player_verifies_products_in_packed_f16(dawn, site):
    program, x = two_layers(1024), np.random.default_rng(0).normal(size=(1024, 128)).astype("f2")
    url = site.publish("packed", program, references=[wgtorch.record_references(program, [x])])
    result = dawn({"url": url, "inputs": [x.ravel().tolist()]})
    assert "packed-" in json.dumps(result["report"])
    assert (result["report"]["ok"], result["report"]["firstFailure"]) == (True, None)
