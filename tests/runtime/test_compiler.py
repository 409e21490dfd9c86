"""Each optimisation saves the dispatches that it should, and changes no value."""

import dataclasses
import itertools

import numpy as np
import pytest

from tests.runtime.programs import Net, eager, noise
from wgtorch import Runner, WgtorchError
from wgtorch.ops import gemm
from wgtorch.ops.core.target import Target
from wgtorch.ops.recurrent import RECURRENT
from wgtorch.runtime.compiler.compilation import Compilation, compile_program
from wgtorch.runtime.gpu.device import open_device

GRAPHS = {}


def graph(*families):
    def register(function):
        GRAPHS[function.__name__] = function, list(families)

    return register


def image(net, channels=8):
    return net.input("x", (2, channels, 6, 5))


@graph("matmul", "matmul")
def silu_and_residual(net):
    first = net.conv(image(net), 8)
    second = net.conv(first, 8)
    return [net.op("add.Tensor", net.op("mul.Tensor", second, net.op("sigmoid", second)), first)]


@graph("matmul")
def pointwise_through_views(net):
    rows = net.op("view_copy", net.conv(image(net), 8), [2, 8, 30])
    shifted = net.op("add.Tensor", net.op("permute_copy", rows, [2, 0, 1]), net.weight(30, 1, 8))
    return [net.op("relu", shifted)]


@graph("matmul", "pointwise")
def sibling_layers_joined(net):
    x = net.input("x", (5, 6))
    q, k, v = (net.op("linear", x, net.weight(n, 6), net.weight(n)) for n in (8, 4, 12))
    return [net.op("mul.Tensor", net.op("cat", [q, k], 1), v)]


@graph("matmul", "pointwise")
def siblings_joined_though_one_has_no_bias(net):
    x, biases = net.input("x", (5, 6)), (net.weight(8), None, net.weight(8))
    q, k, v = (net.op("linear", x, net.weight(8, 6), bias) for bias in biases)
    return [net.op("add.Tensor", net.op("mul.Tensor", q, k), v)]


def shifted(net, x):
    """Not zero where `x` is, as it would be past the end of a row."""
    return net.op("relu", net.op("add.Tensor", x, net.weight(x.shape[-1])))


def product(net, x, columns=4):
    return net.op("linear", x, net.weight(columns, x.shape[-1]))


@graph("matmul")
def pointwise_work_in_a_load(net):
    return [product(net, shifted(net, net.input("x", (5, 8))))]


@graph("matmul")
def pointwise_work_in_the_load_of_a_ragged_row(net):
    x = net.op("add.Tensor", net.input("x", (5, 7)), 3)
    return [
        net.op("mm", net.op("mul.Tensor", x, net.input("gate", (5, 1))), net.input("y", (7, 5)))
    ]


@graph("pointwise", "matmul", "rows")
def pointwise_work_that_another_reads_is_stored(net):
    x = shifted(net, net.input("x", (5, 8)))
    return [product(net, x), net.op("_softmax", x, 1, False)]


@graph("pointwise", "matmul")
def dear_pointwise_work_is_not_repeated(net):
    return [product(net, net.op("gelu", net.input("x", (5, 8))))]


@graph("pointwise", "matmul")
def nor_is_cheap_work_for_very_many_tiles(net):
    return [product(net, shifted(net, net.input("x", (150, 8))), 4100)]


@graph("pointwise")
def independent_pointwise_work_side_by_side(net):
    x, y = (net.input(name, (3, 5)) for name in "xy")
    return [net.op("relu", x), net.op("neg", y)]


@graph("pointwise", "pointwise")
def pointwise_work_that_needs_other_elements_waits(net):
    x = net.op("tanh", net.input("x", (4, 4)))
    return [x, net.op("add.Tensor", x, net.op("flip", x, [0]))]


@graph(*["matmul"] * 12)
def a_dense_block_writes_each_piece_once(net):
    pieces = [net.conv(image(net), 4)]
    for _ in range(11):
        pieces.append(net.conv(net.op("relu", net.op("cat", pieces, 1)), 4))
    return [pieces[-1]]


@graph("convolution")
def padding_folded(net):
    padded = net.op("constant_pad_nd", image(net, 3), [0, 1, 2, -1], 0)
    return [net.conv(padded, 4, 3, padding=0)]


@graph("pad", "convolution")
def padding_with_ones_kept(net):
    return [net.conv(net.op("constant_pad_nd", image(net, 3), [0, 1, 0, 1], 1), 4, 3)]


@graph("pad", "convolution")
def padding_of_channels_kept(net):
    return [net.conv(net.op("constant_pad_nd", image(net, 3), [0, 1, 0, 1, 1, 0], 0), 4, 3)]


@graph("matmul", "convolution", "matmul")
def split_and_cat_without_copies(net):
    left, right = net.op("split_with_sizes_copy", net.conv(image(net), 16), [8, 8], 1)
    branch = net.op("add.Tensor", right, net.conv(right, 8, 3))
    return [net.conv(net.op("cat", [left, right, branch], 1), 4)]


@graph("matmul")
def duplicate_and_unread_work(net):
    x, weight = net.input("x", (3, 5)), net.weight(5, 4)
    net.op("_softmax", x, 1, False)
    return [net.op("mul.Tensor", net.op("mm", x, weight), net.op("mm", x, weight))]


@graph("pointwise")
def pointwise_tree(net):
    a, b, c = (net.input(name, (3, 5)) for name in "abc")
    return [net.op("add.Tensor", net.op("mul.Tensor", a, b), net.op("mul.Tensor", c, c))]


@graph("pointwise", "pointwise")
def more_inputs_than_bindings(net):
    total, *others = (net.input(f"x{n}", (7,)) for n in range(12))
    for other in others:
        total = net.op("add.Tensor", total, other)
    return [total]


def attention(net, axis=-1, transposed=False):
    q, k, v = (net.input(name, (2, 7, 4)) for name in "qkv")
    scores = net.op("mul.Tensor", net.op("bmm", q, net.op("permute_copy", k, [0, 2, 1])), 0.5)
    weights = net.op("_softmax", net.op("add.Tensor", scores, net.weight(7, 7)), axis, False)
    if transposed:
        return [net.op("bmm", *(net.op("permute_copy", t, [0, 2, 1]) for t in (v, weights)))]
    return [net.op("bmm", weights, v)]


GRAPHS["attention"] = attention, ["attention"]
GRAPHS["attention_transposed"] = lambda net: attention(net, transposed=True), ["attention"]
GRAPHS["softmax_over_queries"] = lambda net: attention(net, axis=1), ["matmul", "rows", "matmul"]


@graph("attention")
def attention_over_heads_with_its_product_transposed(net):
    q, k, v = (net.input(name, (6, 7, 4)) for name in "qkv")
    product = net.op(
        "view_copy", net.op("bmm", k, net.op("permute_copy", q, [0, 2, 1])), [2, 3, 7, 7]
    )
    scores = net.op("div.Tensor", product, net.constant(np.float32([2])))
    weights = net.op("_softmax", net.op("add.Tensor", net.weight(2, 1, 7, 7), scores), 2, False)
    weights = net.op("permute_copy", net.op("view_copy", weights, [6, 7, 7]), [0, 2, 1])
    return [net.op("bmm", weights, v)]


@graph("attention")
def attention_with_scaled_queries_and_two_masks(net):
    q, k, v = (net.input(name, (2, 7, 7)) for name in "qkv")
    scores = net.op("add.Tensor", net.op("bmm", net.op("mul.Tensor", q, 0.5), k), net.weight(7, 7))
    scores = net.op("add.Tensor", net.input("padding", (2, 1, 7)), scores)
    return [net.op("bmm", net.op("_softmax", scores, -1, False), v)]


@graph("matmul", "rows", "matmul")
def attention_with_a_mask_that_is_scaled(net):
    q, k, v = (net.input(name, (2, 7, 7)) for name in "qkv")
    scores = net.op("mul.Tensor", net.op("add.Tensor", net.op("bmm", q, k), net.weight(7, 7)), 0.5)
    return [net.op("bmm", net.op("_softmax", scores, -1, False), v)]


@graph("pad", "convolution")
def padding_that_is_then_transposed_kept(net):
    padded = net.op("constant_pad_nd", image(net, 3), [0, 1, 0, 0], 0)
    return [net.conv(net.op("permute_copy", padded, [0, 1, 3, 2]), 4, 3)]


def rms_norm(net, x, axis=-1, of=None):
    squares = net.op("mean.dim", net.op("pow.Tensor_Scalar", of or x, 2), [axis], True)
    scale = net.op("rsqrt", net.op("add.Tensor", squares, 1e-2))
    return [net.op("mul.Tensor", net.weight(8), net.op("mul.Tensor", x, scale))]


SPELLED_OUT = ["pointwise", "reduce", "pointwise"]
GRAPHS["rms_norm"] = lambda net: rms_norm(net, net.input("x", (3, 8))), ["rows"]
GRAPHS["rms_of_columns"] = lambda net: rms_norm(net, net.input("x", (8, 8)), 0), SPELLED_OUT
GRAPHS["rms_of_another"] = (
    lambda net: rms_norm(net, net.input("x", (3, 8)), of=net.input("y", (3, 8))),
    SPELLED_OUT,
)


def rotary(net, interleaved):
    x = net.op("permute_copy", net.input("x", (3, 2, 8)), [1, 0, 2])
    spans = [(0, 8, 2), (1, 8, 2)] if interleaved else [(0, 4, 1), (4, 8, 1)]
    first, second = (net.op("slice_copy.Tensor", x, 2, *span) for span in spans)
    halves = [net.op("neg", second), first]
    halves = [net.op("unsqueeze_copy", half, 3) if interleaved else half for half in halves]
    turned = net.op("view_copy", net.op("cat", halves, -1), [2, 3, 8])
    return [net.op("mul.Tensor", turned, net.weight(3, 8))]


GRAPHS["rotated_halves"] = lambda net: rotary(net, False), ["pointwise"]
GRAPHS["rotated_pairs"] = lambda net: rotary(net, True), ["pointwise"]


def built(name):
    net = Net()
    program = net.build(GRAPHS[name][0](net))
    return program, [noise(*program.tensor(i).shape, seed=i) for i in program.input_ids]


@pytest.mark.parametrize("name", GRAPHS)
def test_dispatches(name):
    plan = compile_program(built(name)[0])
    assert [dispatch.family for dispatch in plan.dispatches] == GRAPHS[name][1]


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("name", GRAPHS)
def test_every_visible_value_is_right(name, fuse, device):
    program, inputs = built(name)
    expected, seen = eager(program, *inputs), {}
    with Runner(program, device, fuse=fuse) as runner:
        for _, values in runner.trace(*inputs):
            seen |= values
        seen |= dict(zip(program.output_ids, runner.run(*inputs), strict=True))
    for index, value in seen.items():
        np.testing.assert_allclose(value, expected[index], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", GRAPHS)
def test_bindings_are_legal_in_a_browser(name):
    """wgpu accepts overlapping writable ranges; browsers do not."""
    for dispatch in compile_program(built(name)[0]).dispatches:
        assert len(dispatch.bindings) <= 8
        assert all(binding.offset % 256 == 0 for binding in dispatch.bindings)
        for a, b in itertools.combinations(dispatch.bindings, 2):
            if a.buffer == b.buffer:
                assert a.writable == b.writable
                assert a.offset + a.size <= b.offset or b.offset + b.size <= a.offset


def test_a_concatenation_does_not_start_from_one_that_is_rounded(device):
    net = Net()
    a, b, c = (net.input(name, (3,)) for name in "abc")
    rounded = net.call("aten.cat.default", [a, b], dtype="float16")
    program = net.build([net.op("_softmax", rounded, 0, False), net.op("cat", [a, b, c])])
    with Runner(program, device) as runner:
        _, joined = runner.run(*noise(3, 3))
    np.testing.assert_array_equal(joined, noise(3, 3).ravel())


def test_memory_does_not_grow_with_depth():
    def activations(depth):
        net = Net()
        x = image(net)
        for _ in range(depth):
            x = net.conv(x, 8)
        return compile_program(net.build([x])).activation_bytes

    assert activations(30) == activations(4) == 3 * 4 * (2 * 8 * 6 * 5)


def test_a_tensor_past_the_binding_limit_is_named():
    net = Net()
    wide = net.op("mm", net.input("x", (600, 2)), net.weight(2, 500))
    program = net.build([net.op("mean.dim", wide, [1], False)])
    named = r"the result of call 0 \(aten.mm.default\), of shape \[600, 500\].* at most 1,048,576"
    with pytest.raises(WgtorchError, match=named):
        compile_program(program, Target(binding_bytes=2**20))


def test_a_weight_past_the_binding_limit_is_split(device, monkeypatch):
    monkeypatch.setattr(device, "target", dataclasses.replace(device.target, binding_bytes=4096))
    net = Net()
    program = net.build([net.op("linear", net.input("x", (2, 30)), net.weight(70, 30))])
    with Runner(program, device) as runner:
        assert runner.dispatch_count == 3
        (result,) = runner.run(noise(2, 30))
    expected = eager(program, noise(2, 30))[program.output_ids[0]]
    np.testing.assert_allclose(result, expected, atol=1e-5)


def test_half_weights_run_without_shader_f16():
    net = Net()
    x, weight = noise(3, 5).astype(np.float16), noise(7, 5, seed=1).astype(np.float16)
    product = net.op("linear", net.input("x", x.shape, "float16"), net.constant(weight))
    program = net.build([net.op("mm", product, net.constant(weight))])
    with Runner(program, open_device(strict=True, features=())) as runner:
        assert runner.plan.features == frozenset()
        (result,) = runner.run(x)
    np.testing.assert_allclose(result, x.astype(float) @ weight.T @ weight, rtol=1e-5)


def test_statistics_are_not_rounded_before_their_own_call_uses_them(device):
    net = Net()
    x = noise(1, 2, 64) + 1000.3
    settings = (None, None, 1, 2, 64, 2, 1e-5)
    program = net.build(net.op("native_group_norm", net.input("x", x.shape), *settings)[:1])
    values = list(program.values)
    for index in program.writes(program.chain[0])[1:]:
        values[index] = dataclasses.replace(values[index], dtype="float16")
    with Runner(dataclasses.replace(program, values=tuple(values)), device) as runner:
        (result,) = runner.run(x)
    np.testing.assert_allclose(result, eager(program, x)[program.output_ids[0]], atol=2e-4)


@pytest.mark.parametrize("cores", [16, 128])
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 3, 200_000), (197, 768, 3072), (50_176, 24, 432)])
def test_every_tile_offered_fits_the_default_limits(shape, cores):
    """wgpu does not enforce the limit on workgroup memory."""
    ranked = gemm.ranked(gemm.Problem(1, *shape), False, cores, 16_384)
    assert ranked
    assert all(tile.threads <= 256 and 16 * tile.scratch <= 16_384 for _, tile in ranked)


def test_tiles_that_need_more_workgroup_memory(pytestconfig):
    """The operator cases run under the default limits, which shorten or rule out some tiles."""
    net = Net()
    a, b = noise(137, 301), noise(301, 140, seed=1)
    program = net.build([net.op("mm", net.input("a", a.shape), net.constant(b))])
    roomy = open_device()
    tiles = gemm.ranked(gemm.Problem(1, 137, 140, 301), False, 16, roomy.target.workgroup_bytes)
    larger = [name for name, tile in tiles if 16 * tile.scratch > 16_384]
    assert larger
    for name in larger if pytestconfig.getoption("--slow") else larger[:3]:
        with Runner(program, roomy, choices={"matmul": name}) as runner:
            assert runner.plan.dispatches[0].kernel == name
            np.testing.assert_allclose(runner.run(a)[0], a.astype(float) @ b, atol=2e-4)


@pytest.mark.parametrize("causal", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_attention_that_needs_more_workgroup_memory(causal):
    net, shapes = Net(), {"q": (2, 45, 36), "k": (2, 139, 36), "v": (2, 139, 28)}
    mask = None if causal else net.constant(np.tri(45, 139, 60, bool) & ~np.tri(45, 139, -9, bool))
    inputs = map(net.input, shapes, shapes.values())
    program = net.build([net.op("scaled_dot_product_attention", *inputs, mask, 0.0, causal)])
    arrays, roomy = (
        [noise(*shape, seed=n) for n, shape in enumerate(shapes.values())],
        open_device(),
    )
    (dispatch,) = compile_program(program, roomy.target).dispatches
    expected = eager(program, *arrays)[program.output_ids[0]]
    staged = [name for name in dispatch.candidates if name.endswith("whole")]
    assert len(staged) == 2
    for name in staged:
        with Runner(program, roomy, choices={"attention": name}) as runner:
            np.testing.assert_allclose(runner.run(*arrays)[0], expected, atol=1e-5)


def test_short_attention_keeps_a_nan_that_its_mask_hides(device):
    net, shapes = Net(), {"q": (32, 8), "k": (128, 8), "v": (128, 8)}
    inputs, mask = map(net.input, shapes, shapes.values()), net.constant(np.arange(128) < 64)
    program = net.build([net.op("scaled_dot_product_attention", *inputs, mask)])
    q, k, v = (noise(*shape) for shape in shapes.values())
    v[100, 3] = np.nan
    (dispatch,) = compile_program(program).dispatches
    with Runner(program, device, choices={"attention": dispatch.kernel}) as runner:
        assert np.isnan(runner.run(q, k, v)[0]).nonzero()[1].tolist() == [3] * 32


def test_a_long_recurrent_layer_fits_a_software_adapters_loops():
    net, units = Net(), 512
    inputs = net.input("x", (1500, 1, 1, 4 * units)), net.input("weight", (1, 4 * units, units))
    call = net.call(RECURRENT, *inputs, None, net.input("initial", (2, 1, 1, units)), "lstm")
    plan = compile_program(net.build([call]), Target(software=True))
    assert plan.dispatches[-1].family == "recurrent"


def test_a_transposing_copy(device, monkeypatch):
    """Software adapters are not offered the tiled kernel, so this one claims not to be."""
    monkeypatch.setattr(device, "target", dataclasses.replace(device.target, software=False))
    net = Net()
    x = noise(2, 131, 3, 97)
    program = net.build([net.op("permute_copy", net.input("x", x.shape), [0, 3, 2, 1])])
    with Runner(program, device) as runner:
        assert [dispatch.family for dispatch in runner.plan.dispatches] == ["transpose"]
        np.testing.assert_array_equal(runner.run(x)[0], x.transpose(0, 3, 2, 1))


def test_like_layers_are_written_once_and_no_others_are_taken_for_them(monkeypatch):
    net = Net()
    x = first = net.input("x", (4, 8))
    for number in (2, 2, 2, 2.0, 0.0, -0.0):
        x = net.op("mul.Tensor", net.op("linear", x, net.weight(8, 8)), number)
    for residual in (first, None, first):  # An operand may be the product's own input, or not.
        x = net.op("add.Tensor", net.op("linear", x, net.weight(8, 8)), residual or x)
    program, written = net.build([x]), []
    plan = compile_program(program, on_shader=written.append)
    assert len(written) <= len(plan.dispatches) - 2
    monkeypatch.setattr(Compilation, "_write", Compilation._shader)
    assert compile_program(program) == plan
