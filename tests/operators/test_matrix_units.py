"""The kernels for matrix units, on Dawn.

Without such a GPU they run on lavapipe 26, in a process of their own: scripts/check.py installs it.
"""

import contextlib
import copy
import dataclasses
import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import wgtorch
from tests.marks import slow
from tests.operators.cases.cache import CONTEXT, MIXED, SLOTS, places
from tests.operators.cases.products import chosen, conv, quantized_experts, quantized_linear
from tests.operators.harness import Case, Tensor, assert_close, bools, floats, image, weights
from tests.operators.variable import poison, results_in_torch, size
from wgtorch import Builder, Runner, WgtorchError
from wgtorch.ops.cached_attention import CACHED_ATTENTION
from wgtorch.ops.core.target import MATRIX_FEATURE, Fragment, Target
from wgtorch.ops.matrix_units import APPLE, INTEL, PREFIX
from wgtorch.runtime.compiler.compilation import compile_program
from wgtorch.runtime.gpu.device import list_adapters, open_device
from wgtorch.runtime.gpu.trial import target_of

NVIDIA = Target(True, True, cores=128, workgroup_bytes=49_152, fragment=Fragment(16, 16, 16, 32))
SMALL = {"matrix-2x2-2x2x1-k32", "matrix-4x1-k32", "matrix-4x2-k32"}
"""Quick for a software adapter to compile."""


def attention(queries, keys, features, width, mask=None, causal=False, q=floats, k=weights):
    """Constants are stored as float16, as a model's keys and values are."""
    operands = q(1, 4, queries, features), k(1, 2, keys, features), weights(1, 2, keys, width)
    return Case("scaled_dot_product_attention", *operands, mask, 0.0, causal, None, True)


def rising(*shape):
    """Ever larger keys, which move the origin of the softmax in every chunk."""
    growth = np.linspace(0.1, 12, shape[-2])[:, None]
    return Tensor(shape, "float32", lambda random, n: random.normal(size=n) * growth, True)


def cached(rows, features, width, window=0, cap=0.0, more=()):
    (table, tokens), ring = places(*rows), window and window + 41
    caches = [weights(SLOTS * (ring or CONTEXT), 2, n) for n in (features, width)]
    rest = ring, window, features**-0.5, cap, weights(4), *more
    return Case(CACHED_ATTENTION, floats(tokens, 4, features), *caches, table, *rest)


PRODUCT = Case("linear", floats(137, 301), weights(139, 301), weights(139))
INT4 = quantized_linear(floats(67, 107), 71, 4)
RISING = attention(70, 150, 20, 44, k=rising)
CASES = [
    quantized_experts(floats(67, 107), 5, 37, 4),
    attention(9, 70, 7, 5, k=rising),
    slow(PRODUCT),
    slow(conv(image(2, 12, 13, 11), weights(37, 12, 3, 3), weights(37), padding=1)),
    slow(RISING),
    slow(cached(MIXED, 13, 19, window=37, cap=1.5)),
    slow(cached(MIXED, 16, 16, window=30, more=(floats(45, 4, 19), True))),
    slow(INT4),
    slow(Case("linear", floats(256, 512), weights(256, 512), None)),
    slow(Case("bmm", floats(3, 5, 7), floats(3, 7, 11, order=(0, 2, 1)))),
    slow(conv(floats(1, 10, 9, 8), floats(6, 5, 2, 3), floats(6), padding=(0, 2), groups=2)),
    slow(conv(floats(1, 6, 9, 7), weights(6, 5, 4, 4), weights(5), 2, 1, extra=1)),
    slow(quantized_linear(floats(150, 192), 140, 8, weights(140), group=64)),
    slow(Case("wgtorch.expert_linear", floats(71, 22), weights(3, 9, 22), chosen(71))),
    slow(attention(130, 130, 64, 64, causal=True)),
    slow(attention(33, 700, 32, 72, k=rising)),
    slow(attention(40, 77, 40, 40, mask=bools(40, 77))),
    slow(attention(40, 77, 7, 5, mask=floats(1, 77, scale=30))),
    slow(cached([(1, 20, 180)], 32, 32)),
]


def has_matrix_units():
    return any(adapter.matrix_units for adapter in list_adapters())


@pytest.fixture(scope="module")
def units():
    if not has_matrix_units():
        pytest.skip("no adapter has matrix units: see test_on_lavapipe_26")
    return open_device(next(adapter.name for adapter in list_adapters() if adapter.matrix_units))


def with_fragment(device, fragment):
    other = copy.copy(device)
    other.target = dataclasses.replace(device.target, fragment=fragment)
    return other


def runners(program, device, every=False):
    """One for each candidate on matrix units."""
    dispatches = compile_program(program, device.target).dispatches
    offered = {(d.family, n) for d in dispatches for n in d.candidates if n.startswith(PREFIX)}
    assert offered
    if device.software and not every:
        offered = sorted(offered, key=lambda pair: (pair[1] not in SMALL, pair))[:1]
    for family, name in sorted(offered):
        with Runner(program, device, choices={family: name}) as runner:
            assert name in {dispatch.kernel for dispatch in runner.plan.dispatches}
            poison(runner)
            yield name, runner


def check(case, device, every=False):
    program, inputs, arrays = case.build("float16")
    (expected,) = case.expected(arrays)
    for name, runner in runners(program, device, every):
        assert_close(runner.run(*inputs)[0], expected, "float16", label=name)


def test_on_lavapipe_26(pytestconfig):
    if has_matrix_units():
        pytest.skip("this process has matrix units of its own")
    pytest.importorskip("wgpudawn", reason="needs the extra wgtorch[dawn]")
    prefix = Path(os.environ.get("WGTORCH_LAVAPIPE", Path(sys.prefix, "lavapipe-26")))
    drivers = sorted(prefix.glob("share/vulkan/icd.d/lvp_icd*.json"))
    if not drivers:
        pytest.skip(f"needs conda-forge's mesa-lavapipe 26 in {prefix}, or in WGTORCH_LAVAPIPE")
    options = ["-q", "-k", "not test_on_lavapipe_26", *["--slow"] * pytestconfig.getoption("slow")]
    settings = {"VK_DRIVER_FILES": str(drivers[0]), "WGTORCH_BACKEND": "", "WGTORCH_DEVICE": ""}
    command = [sys.executable, "-m", "pytest", __file__, "-rs", *options]
    ended = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert "no adapter has matrix units" not in ended.stdout


@pytest.mark.parametrize("case", CASES, ids=str)
def test_matches_torch(case, units):
    check(case, units)


@pytest.mark.slow
@pytest.mark.parametrize("case", [PRODUCT, INT4, RISING], ids=str)
def test_every_tile(case, units):
    check(case, units, every=True)


@pytest.mark.slow
@pytest.mark.parametrize("case", [INT4, RISING], ids=str)
def test_subgroups_narrower_than_expected(case, units):
    fragment = units.target.fragment
    check(case, with_fragment(units, dataclasses.replace(fragment, lanes=2 * fragment.lanes)))


@pytest.mark.parametrize(
    "case", [attention(33, 700, 128, 128, k=rising), cached([(1, 20, 180)], 128, 128)], ids=str
)
def test_wide_heads(case, units):
    if units.software:
        pytest.skip("a software adapter takes minutes to compile these")
    check(case, units)


def imitated(source, unit):
    """The shader in plain WGSL, where every invocation holds the whole of each fragment."""
    if "alias Sums" not in source:
        return source
    source = re.sub(r"alias (Left|Right|Sums) = .*", r"alias \1 = array<f32, 256>;", source)
    source = re.sub(r"subgroupMatrixLoad<(\w+), (\w+)>\(&scratch, ", r"load_\1_\2(", source)
    source = source.replace("subgroupMatrixStore<row_major>(&scratch, ", "store_fragment(")
    source = source.replace("subgroupMatrixMultiplyAccumulate", "multiply_fragments")
    source = source.replace("= own_subgroup;", f"= lane / {unit.lanes}u;")

    def each(rows, columns, body):
        return f"for (var e = 0u; e < {rows * columns}u; e++) {{ let i = e / {columns}u; let j = e % {columns}u; {body} }}"  # noqa: E501

    def loader(name, rows, columns, element):
        body = each(rows, columns, f"f[e] = f32({element});")
        return f"fn load_{name}(at: u32, pitch: u32) -> Sums {{ var f: Sums; {body} return f; }}"

    operand = "bitcast<Operands>(scratch[at + {0} * pitch + {1} / 4u])[{1} % 4u]"
    word = "scratch[at + i * pitch + j * WIDE / 4u][j % (4u / WIDE)]"
    terms = f"for (var k = 0u; k < {unit.k}u; k++) {{ f[e] += a[i * {unit.k}u + k] * b[k * {unit.n}u + j]; }}"  # noqa: E501
    return "\n".join(
        [
            source,
            loader("Left_row_major", unit.m, unit.k, operand.format("i", "j")),
            loader("Right_row_major", unit.k, unit.n, operand.format("i", "j")),
            loader("Right_col_major", unit.k, unit.n, operand.format("j", "i")),
            loader("Sums_row_major", unit.m, unit.n, f"bitcast<f32>({word})"),
            "fn store_fragment(at: u32, f: Sums, pitch: u32) {",
            each(unit.m, unit.n, f"{word} = bitcast<u32>(f[e]);"),
            "} fn multiply_fragments(a: Sums, b: Sums, c: Sums) -> Sums { var f = c;",
            each(unit.m, unit.n, terms),
            "return f; }",
        ]
    )


@pytest.mark.slow
@pytest.mark.parametrize("case", [PRODUCT, INT4, attention(9, 70, 7, 5, k=rising)], ids=str)
@pytest.mark.parametrize("unit", [Fragment(8, 8, 8, 32, "f32"), Fragment(8, 16, 16, 16)], ids=str)
def test_apples_and_intels_fragments(case, unit, units):
    device = with_fragment(units, unit)
    device.software = True
    device._compiling = lambda source: units._compiling(imitated(source, unit))
    check(case, device)


@pytest.mark.parametrize("large", ["input", slow("weight"), slow("query")])
def test_an_operand_too_large_for_float16_gives_the_right_answer(large, units):
    random, builder = np.random.default_rng(0), Builder()
    x = random.normal(size=(1, 2, 40, 32)).astype("float16").astype("float32")
    given = builder.input("x", x.shape, "float16")

    def constant(*shape, scale):
        return builder.constant(random.normal(0, scale, shape).astype("float16"))

    if large == "weight":
        x /= 1024
        words = builder.constant(random.integers(-(2**31), 2**31, (24, 8), dtype="int32"))
        arguments = given, words, constant(24, 1, scale=3000), None, 8
        result = builder.call("wgtorch.quantized_linear.default", *arguments)
    elif large == "input":
        x[0, 1, 17, 5] = -(2.0**20)
        result = builder.call("aten.linear.default", given, constant(24, 32, scale=0.003), None)
    else:
        x[0, 1, 17] *= 2.0**17
        pair = constant(1, 2, 50, 32, scale=1e-5), constant(1, 2, 50, 32, scale=1)
        result = builder.call("aten.scaled_dot_product_attention.default", given, *pair)
    program = builder.build([result])
    (expected,) = results_in_torch(program, [x])
    for name, runner in runners(program, units):
        for row, wanted in zip(runner.run(x)[0][0, 1], expected[0, 1], strict=True):
            assert_close(row, wanted, "float16", label=name)


def two_layers(rows, dtype="float16"):
    random, builder = np.random.default_rng(0), Builder()
    x = builder.input("x", (rows, 96), dtype)
    for width in (96, 40):
        weight = builder.constant(random.normal(0, 1, (width, 96)).astype(dtype))
        x = builder.call("aten.linear.default", x, weight, None)
    return builder.build([x])


@pytest.mark.slow
def test_sizes_vary_and_an_overflowing_store_is_a_fault(units):
    program = two_layers(size("rows", 100, 300))
    for name, runner in runners(program, units):
        for rows in (300, 101):
            x = np.random.default_rng(rows).normal(size=(rows, 96)).astype("float16")
            (expected,) = results_in_torch(program.specialise(rows=rows), [x])
            assert_close(runner.run(x)[0], expected, "float16", label=name)
        with pytest.raises(WgtorchError, match="float16 overflows"):
            runner.run(x.astype("float32") * 1e4)


@pytest.mark.slow
def test_verify_allows_for_rounded_operands_and_no_more(units, monkeypatch):
    program, inputs, _ = INT4.build("float16")
    choice = {"quantized": "matrix-2x2-2x2x1-k32"}
    monkeypatch.setattr("wgtorch.runtime.gpu.tuning_file.load", lambda adapter: choice)
    assert wgtorch.verify(program, inputs, device=units).ok
    faulty = copy.copy(units)
    faulty._compiling = lambda text: units._compiling(
        text.replace("= sums_at(", "= 1.02 * sums_at(")
    )
    assert not wgtorch.verify(program, inputs, device=faulty).ok


def test_only_float16_calls_are_offered_matrix_units():
    half, single = (compile_program(two_layers(4096, t), NVIDIA) for t in ("float16", "float32"))
    assert MATRIX_FEATURE in half.features
    assert not any(name.startswith(PREFIX) for d in single.dispatches for name in d.candidates)


@pytest.mark.parametrize("unit", [APPLE, INTEL], ids=str)
def test_other_vendors_fragments_are_taken_by_default(unit):
    target = dataclasses.replace(NVIDIA, cores=16, workgroup_bytes=32_768, fragment=unit)
    for program in (two_layers(4096), attention(300, 300, 64, 64).build("float16")[0]):
        assert compile_program(program, target).dispatches[0].kernel.startswith(PREFIX)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "fault"),
    [("= sums_at(", None), ("= 2.0 * sums_at(", "came out wrong"), ("= no(", "'no'")],
)
def test_an_untried_kind_of_unit_is_used_only_if_it_passes_a_trial(edit, fault, units):
    if units.target.fragment == NVIDIA.fragment:
        pytest.skip("these need no trial")
    device = copy.copy(units)
    device.software = False
    device._compiling = functools.cache(lambda s: units._compiling(s.replace("= sums_at(", edit)))
    with pytest.warns(match=fault) if fault else contextlib.nullcontext():
        assert target_of(device).fragment == (None if fault else units.target.fragment)


def test_fragments_lie_at_a_multiple_of_16_bytes():
    """lavapipe takes any address. On NVIDIA, a small variable before the array shifted them all."""
    for case in (PRODUCT, INT4, RISING):
        target = dataclasses.replace(
            NVIDIA,
            choices={
                "matmul": "matrix-2x2-2x2x1-k32",
                "quantized": "matrix-2x2-2x2x1-k32",
                "attention": "matrix-4x2-k32",
            },
        )
        (shader,) = (
            s
            for s in compile_program(case.build("float16")[0], target).shaders
            if "alias Sums" in s
        )
        for declared in re.findall(r"var<workgroup> (?!scratch)\w+: (.*);", shader):
            assert re.fullmatch(r"array<.*, (THREADS|ROWS)>", declared)


def test_the_backend_can_be_forced(units, monkeypatch):
    assert units.info.library == "dawn"
    monkeypatch.setenv("WGTORCH_BACKEND", "wgpu")
    plain = open_device(units.name)
    assert (plain.info.library, plain.target.fragment) == ("wgpu", None)
    assert open_device(units.name, backend="dawn") is units
    with pytest.raises(WgtorchError, match="must be wgpu or dawn"):
        open_device(backend="metal")
    x = np.ones((4, 96), "float32")
    with Runner(program := two_layers(4, "float32"), plain) as one, Runner(program, units) as other:
        assert_close(other.submit(x)[0].numpy(), one.run(x)[0])


def test_a_lost_dawn_device_is_an_error_and_is_replaced(units):
    def own():
        return open_device(units.name, features=())

    runner, x = Runner(program := two_layers(4, "float32"), own()), np.ones((4, 96), "float32")
    (expected,) = runner.run(x)
    runner.device.gpu.destroy()
    for action in (lambda: runner.run(x), lambda: runner.submit(x)[0].numpy(), runner.wait):
        with pytest.raises(WgtorchError, match="lost"):
            action()
    runner.close()
    with Runner(program, own()) as another:
        assert (another.run(x)[0] == expected).all()
