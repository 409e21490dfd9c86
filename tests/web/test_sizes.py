"""The player on programs whose sizes vary."""

import json
import shutil

import numpy as np
import pytest

from tests.compatibility.test_version_1 import STORED
from tests.operators.variable import points, size
from tests.web import programs
from tests.web.firefox import in_every_browser
from tests.web.test_player import script
from wgtorch import Builder
from wgtorch.web.variants import compile_variants

pytestmark = in_every_browser

HELPERS = """
    const ramp = (...shape) => ({
        data: Float32Array.from({ length: shape.reduce((a, b) => a * b) }, (_, n) => n),
        shape,
    });
    const plain = (results) => results.map((y) => [y.shape, [...y]]);
    const watch = (prototype, name) => {
        const calls = [], original = prototype[name];
        prototype[name] = function (...values) {
            calls.push(values);
            return original.apply(this, values);
        };
        return calls;
    };
"""


def sized(page, url, body):
    return script(page, url, HELPERS + body)


def tripled(*shape):
    """What `programs.rows` gives for two ramps."""
    total = 3 * np.arange(np.prod(shape)).reshape(shape)
    return [[list(each.shape), each.ravel().tolist()] for each in (total, total.sum(1))]


@pytest.fixture(scope="module")
def rows(site):
    return site.publish("rows", [programs.rows(), programs.rows("float16")], demo=False)


@pytest.fixture(scope="module")
def growing(site):
    return site.publish("growing", programs.growing(), demo=False)


@pytest.mark.parametrize("options", ["{ software: false }", "{ precision: 'fp16' }"])
def test_runs_at_any_size_in_turn_or_all_at_once(page, rows, options):
    shapes = [[3, 40], [1, 1], [2, 37], [3, 1], [1, 7], [3, 40]]
    body = f"""
        const model = await load(url, {options});
        const run = (shape) => model.run({{ x: ramp(...shape), y: ramp(...shape) }}).then(plain);
        const inTurn = [];
        for (const shape of {shapes}) inTurn.push(await run(shape));
        return [inTurn, await Promise.all({shapes}.map(run))];
    """
    assert sized(page, rows, body) == [[tripled(*shape) for shape in shapes]] * 2


def test_a_page_that_knows_nothing_of_sizes_gets_the_examples(page, rows):
    body = """
        const model = await load();
        await model.run([ramp(3, 40), ramp(3, 40)]);
        const results = await model.run(model.inputs.map(({ length }) => ramp(length).data));
        return [plain(results), Object.keys(results[1]), model.inputs[0], model.outputs[1]];
    """
    batch = {"axis": 0, "size": "batch", "min": 1, "max": 3}
    length = {"axis": 1, "size": "length", "min": 1, "max": 40}
    x = {"name": "x", "shape": [2, 3], "length": 6, "maxLength": 120, "varying": [batch, length]}
    sums = {"name": "sums", "shape": [2], "length": 2, "maxLength": 3, "varying": [batch]}
    ports = [port | {"dtype": "float32"} for port in (x, sums)]
    assert sized(page, rows, body) == [tripled(2, 3), ["0", "1"], *ports]


def test_a_fixed_model_takes_its_shape_and_any_result_of_its_length(page, site, rows):
    fixed = site.publish("six", programs.affine(), demo=False)
    body = f"""
        const [model, fixed] = [await load(), await load({json.dumps(fixed)})];
        const [total] = await model.run([x, x]);
        const [stated] = await fixed.run([{{ data: x, shape: [6] }}]);
        const [chained] = await fixed.run([total]);
        return [plain([stated, chained]), await failure(fixed.run([ramp(5)]))];
    """
    assert sized(page, rows, body) == [
        [[[6], [2, 5, 8, 11, 14, 17]], [[6], [6, 13, 20, 27, 34, 41]]],
        'usage: Input "x" has shape [5], but axis 0 must be 6.',
    ]


def test_results_keep_their_shape_as_inputs_and_on_the_gpu(page, rows):
    """[3, 2] has as many elements as the example's [2, 3]."""
    body = """
        const model = await load();
        const [array] = await model.run([ramp(3, 2), ramp(3, 2)]);
        const [made] = await model.run([array, array], { outputs: "gpu" });
        const own = model.outputs.map(({ maxLength }) =>
            model.device.createBuffer({ size: maxLength * 4, usage: COPY_SRC | COPY_DST }));
        const filled = model.run([made, made], { outputs: own });
        const last = await model.run([own[0], own[0]]);
        const part = { data: { buffer: own[0], offset: 4 }, shape: [1, 2] };
        const [mixed] = await model.run([part, { data: made, shape: [1, 2] }]);
        const same = (await filled)[0] === own[0];
        return [made.size, made.shape, own[1].shape, same, plain(last), plain([mixed])];
    """
    last = [[[3, 2], [0, 81, 162, 243, 324, 405]], [[3], [81, 405, 729]]]
    assert sized(page, rows, body) == [24, [3, 2], [3], True, last, [[[1, 2], [54, 117]]]]


def test_axes_of_length_zero(page, growing):
    body = """
        const model = await load();
        const empty = model.device.createBuffer({ size: 0, usage: COPY_SRC });
        const results = [
            await model.run([ramp(8), ramp(8), ramp(0)]),
            await model.run([ramp(0), ramp(2), []]),
            await model.run([{ data: empty, shape: [0] }, ramp(4), empty]),
        ];
        const [, twice] = await model.run([ramp(0), ramp(2), []], { outputs: "gpu" });
        results.push(await model.run([twice, ramp(2), []]));
        return [results.map(plain), model.inputs[0].varying];
    """
    results, varying = sized(page, growing, body)
    assert results[0] == [[[16], [*range(8)] * 2], [[8], [*range(0, 16, 2)]]]
    assert results[1:] == [[[[n], [*range(n)]], [[0], []]] for n in (2, 4, 2)]
    assert varying == [{"axis": 0, "size": "steps - 1", "min": 0, "max": 8}]


def test_wrong_shapes_are_explained_and_nothing_runs(page, rows, growing):
    shared = 'length, where axis 1 of "x" sets length (from 1 to 40).'
    cases = {
        "rows.run([ramp(2, 41), ramp(2, 41)])": (
            'Input "x" has shape [2, 41], but axis 1 must be length, from 1 to 40.'
        ),
        "rows.run([ramp(0, 4), ramp(0, 4)])": "but axis 0 must be batch, from 1 to 3.",
        "rows.run([ramp(2, 5), ramp(2, 6)])": (
            f'Input "y" has shape [2, 6], but axis 1 must be 5: {shared}'
        ),
        "rows.run([ramp(2, 5), ramp(2, 5).data])": (
            f"has no shape, and so the example's [2, 3], but axis 1 must be 5: {shared}"
        ),
        "rows.run([ramp(10).data, x])": "6 elements, but got 10: pass {data, shape} for another",
        "rows.run([{ data: x, shape: [2, 2] }, ramp(2, 2)])": "needs 4 elements, but got 6.",
        "rows.run([ramp(6), x])": "needs an array of 2 integers as its shape, but got [6].",
        "rows.run([{ data: x, dims: [3, 2] }, x])": "as its shape, but got null.",
        "rows.run([{ data: x, shape: [2, '3'] }, x])": "needs an array of 2 integers",
        "rows.run([{ data: x, shape: [2, NaN] }, x])": "but got [2, NaN].",
        "rows.run([buffer(32), x])": "has 32 bytes: pass {data, shape}.",
        "rows.run([{ data: buffer(32), shape: [3, 3] }, ramp(3, 3)])": "needs 36 bytes, but has 32",
        "rows.run([ramp(3, 3), ramp(3, 3)], { outputs: [buffer(24), buffer(12)] })": (
            '"total" (float32 [3, 3]) needs 36 bytes, but has 24'
        ),
        "growing.run([ramp(9), ramp(2), []])": "axis 0 must be steps - 1, from 0 to 8.",
        "growing.run([ramp(1), ramp(3), []])": "must be 2*pairs, from 2 to 8 in steps of 2.",
        "growing.run([ramp(1), ramp(2), ramp(1)])": '"none" has shape [1], but axis 0 must be 0.',
    }
    body = f"""
        const [rows, growing] = [await load(), await load({json.dumps(growing)})];
        const buffer = (size) => rows.device.createBuffer({{ size, usage: COPY_SRC | COPY_DST }});
        const queued = ["submit", "writeBuffer"].map((name) => watch(GPUQueue.prototype, name));
        return [await Promise.all([{", ".join(cases)}].map(failure)), queued];
    """
    messages, queued = sized(page, rows, body)
    for message, expected in zip(messages, cases.values(), strict=True):
        assert message.startswith("usage: ")
        assert expected in message
    assert queued == [[], []]


@pytest.fixture(scope="module")
def wide(site):
    program = programs.rows(most=5000)
    return site.publish("wide", program, demo=False), program


def test_a_new_size_makes_nothing_and_does_just_the_plans_work(page, wide):
    url, program = wide
    sizes = points(program, np.random.default_rng(0), 4)
    plan = next(each.plan for each in compile_variants(program) if not each.plan.features)
    sizes += [{"batch": 1, "length": tier.limit + n} for tier in plan.smaller for n in (0, 1)]
    body = f"""
        const device = await (await navigator.gpu.requestAdapter()).requestDevice();
        const model = await load(url, {{ device, software: false }});
        const kinds = ["Buffer", "ShaderModule", "ComputePipelineAsync", "BindGroup"];
        const made = kinds.map((kind) => watch(GPUDevice.prototype, `create${{kind}}`));
        const dispatched = watch(GPUComputePassEncoder.prototype, "dispatchWorkgroups");
        const mapped = watch(GPUBuffer.prototype, "mapAsync");
        const fitted = [], engine = (await import(`${{url}}player/load.js`)).engineOf(model);
        for (const {{ batch, length }} of {json.dumps(sizes)}) {{
            await model.run([ramp(batch, length), ramp(batch, length)]);
            const {{ tier }} = engine.fit([[batch, length], [batch, length]]);
            const groups = dispatched.splice(0).map(([x, y = 1, z = 1]) => [x, y, z]);
            fitted.push([tier, groups, mapped.splice(0).map((call) => call[2])]);
        }}
        return [made.flat(), fitted];
    """
    made, fitted = sized(page, url, body)
    assert made == []
    assert len({tier for tier, _, _ in fitted}) == len(plan.tiers) > 2
    for point, found in zip(sizes, fitted, strict=True):
        groups = [list(dispatch.groups) for dispatch in plan.at(point).dispatches]
        read = [4 * point["batch"] * point["length"], 4 * point["batch"]]
        assert found == [plan.tier_at(point), groups, read], point


def test_runs_that_overlap_take_room_for_their_own_size_only(page, wide):
    body = """
        const model = await load();
        const made = watch(GPUDevice.prototype, "createBuffer");
        await Promise.all([5, 6, 7, 8].map((n) => model.run([ramp(1, n), ramp(1, n)])));
        return Math.max(...made.map(([{ size }]) => size));
    """
    assert sized(page, wide[0], body) == 32


@pytest.fixture(scope="module")
def negated(site):
    b = Builder()
    x = b.input("x", (size("length", 1, 2**21),))
    return site.publish("negated", b.build([b.call("aten.neg.default", x)]), demo=False)


def test_a_large_input_may_grow_and_shrink(page, negated):
    body = """
        const model = await load(), right = [];
        for (const length of [2 ** 20 + 9, 2 ** 20 + 1, 5, 2 ** 20 + 1, 2 ** 20 + 9]) {
            const data = ramp(length).data.reverse();
            const [y] = await model.run([{ data, shape: [length] }]);
            right.push(y.length === length && y.every((each, i) => each === -data[i]));
        }
        return right;
    """
    assert sized(page, negated, body) == [True] * 5


def test_the_model_outlives_a_large_input_that_found_no_memory(page, negated):
    body = """
        const model = await load();
        await model.run([ramp(2 ** 20 + 1)]);
        model.device.createBuffer = () => { throw new RangeError("no memory"); };
        const message = await failure(model.run([ramp(2 ** 20 + 2)]));
        delete model.device.createBuffer;
        return [message, (await model.run([ramp(2 ** 20 + 2)]))[0][3]];
    """
    assert sized(page, negated, body) == ["gpu: Running the model failed: no memory", -3]


def test_quotients_round_down_and_slices_stop_at_the_end(page, site):
    b = Builder()
    x = b.input("x", (size("n", 1, 30, 12),))
    thirds, last = (
        b.call("aten.slice_copy.Tensor", x, 0, *bounds) for bounds in ((0, 20, 3), (-4, None, 1))
    )
    url = site.publish("slices", b.build([thirds, last]), demo=False)
    body = """
        const model = await load();
        const runs = Array.from({ length: 30 }, (_, n) => model.run([ramp(n + 1)]));
        return (await Promise.all(runs)).map(plain);
    """
    for n, results in enumerate(sized(page, url, body), 1):
        ramp = list(range(n))
        assert results == [[[len(part)], part] for part in (ramp[0:20:3], ramp[-4:])]


def test_the_first_player_refuses_sizes_and_still_runs_a_fixed_bundle(page, site, rows):
    shutil.copy(STORED / "bundle/wgtorch.js", site.root / "wgtorch.js")
    fixed = site.publish("six", programs.affine(), demo=False)
    body = f"""
        const [y] = await (await load({json.dumps(fixed)})).run([x]);
        return [[...y], await failure(load({json.dumps(rows)}))];
    """
    y, message = script(page, site.url, body)
    assert y == [2, 5, 8, 11, 14, 17]
    assert message.startswith("format: ")
    assert "has version 2, and this player reads 1" in message
