"""Each pass keeps the program's function, as eager torch computes it, and knows when to abstain."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.program.samples import constants, convolution, random
from wgtorch import Builder
from wgtorch.program.memory import byte_size
from wgtorch.program.model import Source, Tensor
from wgtorch.program.passes import optimise
from wgtorch.reference.evaluation import evaluate

NORM = "aten._native_batch_norm_legit_no_training.default"
CONVOLUTION, CLAMPED = "aten.convolution.default", "et_vk.conv_with_clamp.default"


def interpret(program):
    tensors = {i: e.data for i, e in enumerate(program.values) if isinstance(e, Tensor)}
    tensors |= {i: random(*program.tensor(i).shape, seed=9) * 3 for i in program.input_ids}
    for call in program.chain:
        results = evaluate(call.name, program.arguments(call, tensors))
        tensors |= zip(program.writes(call), results, strict=True)
    return [tensors[index] for index in program.output_ids]


def optimised(builder, *outputs):
    before = builder.build(outputs)
    after = optimise(before)
    for got, expected in zip(interpret(after), interpret(before), strict=True):
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-6 * scale)
    return after


def names(program):
    return [call.name for call in program.chain]


def norm(builder, x, *, affine=True, seed=1, variance=None, epsilon=1e-3, **named):
    gain, shift, mean, spread = random(4, x.shape[1], seed=seed)
    statistics = map(builder.constant, (mean, spread**2 if variance is None else variance))
    learnt = map(builder.constant, (gain, shift)) if affine else (None, None)
    return builder.call(NORM, x, *learnt, *statistics, 0.1, epsilon, **named)[0]


def stem(builder, **named):
    return convolution(builder, builder.input("x", (2, 4, 5, 5)), random(6, 4, 3, 3), **named)


@pytest.mark.parametrize("sides", [1, 2, 3])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("groups", "biased", "affine"), [(1, 1, 1), (2, 0, 1), (4, 1, 0)])
def test_batch_norm_folds_into_a_convolution(sides, transposed, groups, biased, affine):
    builder = Builder()
    x = builder.input("x", (2, 4, *[5] * sides))
    weight = random(*((4, 12 // groups) if transposed else (12, 4 // groups)), *[3] * sides)
    bias = random(12) if biased else None
    y = convolution(builder, x, weight, bias, transposed=transposed, groups=groups)
    program = optimised(builder, norm(builder, y, affine=affine))
    assert names(program) == [CONVOLUTION]
    assert len(constants(program)) == 2


@pytest.mark.parametrize(("shape", "calls"), [((3, 5), 1), ((3, 5, 5), 2)])
def test_batch_norm_folds_into_linear_only_over_its_features(shape, calls):
    builder = Builder()
    x = builder.input("x", shape)
    y = builder.call("aten.linear.default", x, builder.constant(random(5, 5)))
    assert len(optimised(builder, norm(builder, y)).chain) == calls


@pytest.mark.parametrize(("beta", "calls"), [(1, 1), (0, 2)])
def test_batch_norm_folds_into_addmm(beta, calls):
    builder = Builder()
    bias, weight = builder.constant(random(3, 1)), builder.constant(random(5, 5))
    y = builder.call("aten.addmm.default", bias, builder.input("x", (3, 5)), weight, beta)
    assert len(optimised(builder, norm(builder, y)).chain) == calls


def test_a_shared_weight_is_folded_separately_for_each_norm():
    builder = Builder()
    inputs = [builder.input(name, (1, 4, 5, 5)) for name in "abc"]
    a, b, c = (convolution(builder, x, random(6, 4, 3, 3)) for x in inputs)
    program = optimised(builder, norm(builder, a), norm(builder, b, seed=2), norm(builder, c))
    assert names(program) == [CONVOLUTION] * 3
    assert len(constants(program)) == 4


def test_a_fold_that_leaves_float16s_range_is_stored_wider():
    builder = Builder()
    x = builder.input("x", (1, 1, 3, 3), "float16")
    y = convolution(builder, x, np.full((1, 1, 3, 3), 900, np.float16))
    y = norm(builder, y, affine=False, variance=np.zeros(1, np.float32), epsilon=1e-6)
    assert constants(optimised(builder, y))[0].max() == pytest.approx(9e5)


def test_a_norm_that_divides_by_zero_is_left_alone():
    builder = Builder()
    y = norm(builder, stem(builder), variance=np.zeros(6, np.float32), epsilon=0.0)
    assert names(optimise(builder.build(y))) == [CONVOLUTION, NORM]


def test_weights_given_at_run_time_are_not_folded():
    builder = Builder()
    y = builder.call("aten.linear.default", builder.input("x", (3, 5)), builder.input("w", (4, 5)))
    assert NORM in names(optimised(builder, norm(builder, y)))


@pytest.mark.parametrize(
    ("activation", "fused"),
    [
        (("aten.relu.default",), True),
        (("aten.hardtanh.default",), True),
        (("aten.hardtanh.default", 0, 6), True),
        (("aten.clamp.default", None, 0.5), True),
        (("aten.clamp.default", -0.5), True),
        (("aten.clamp.default", 1, -1), False),
        (("aten.clamp.default", float("nan"), 1), False),
    ],
)
def test_clamps_join_a_convolution(activation, fused):
    builder = Builder()
    program = optimised(builder, builder.call(activation[0], stem(builder), *activation[1:]))
    assert names(program) == ([CLAMPED] if fused else [CONVOLUTION, activation[0]])


@pytest.mark.parametrize(("shape", "transposed"), [((1, 4, 5), False), ((1, 4, 5, 5), True)])
def test_clamps_join_only_plain_2d_convolutions(shape, transposed):
    builder = Builder()
    weight = random(4, 4, *[3] * (len(shape) - 2))
    y = convolution(builder, builder.input("x", shape), weight, transposed=transposed)
    assert CLAMPED not in names(optimised(builder, builder.call("aten.relu.default", y)))


def test_a_fused_call_keeps_every_node_it_came_from():
    builder = Builder()
    y = stem(builder, source=Source("block.conv", ("conv",), "net.py:3"))
    y = norm(builder, y, source=Source("block.bn", ("bn", "getitem")))
    y = builder.call("aten.relu.default", y, source=Source("block.act", ("relu",)))
    (call,) = optimised(builder, y).chain
    assert call.source == Source("block.conv", ("conv", "bn", "getitem", "relu"), "net.py:3")


def test_dead_and_repeated_calls_go_but_inputs_stay():
    builder = Builder()
    x, _ = builder.input("x", (4,)), builder.input("unused", (2,))
    builder.call("aten.add.Tensor", x, builder.constant(random(4)))
    pieces = [builder.call("aten.split_with_sizes_copy.default", x, [2, 2]) for _ in range(2)]
    sums = [builder.call("aten.add.Tensor", *halves) for halves in pieces]
    program = optimised(builder, *sums, builder.call("aten.add.Tensor", *pieces[1], 2))
    assert len(program.chain) == 3
    assert constants(program) == []
    assert program.input_names == ("x", "unused")


STEPS = [
    lambda builder, x, y, seed: convolution(builder, x, random(3, 3, 3, 3, seed=seed) / 4),
    lambda builder, x, y, seed: norm(builder, x, seed=seed),
    lambda builder, x, y, seed: builder.call("aten.relu.default", x),
    lambda builder, x, y, seed: builder.call("aten.clamp.default", x, -seed, 2),
    lambda builder, x, y, seed: builder.call("aten.add.Tensor", x, y),
]
RECENT = st.sampled_from([1, 1, 1, 2, 3])


@settings(derandomize=True, database=None, deadline=None, max_examples=120)
@given(
    st.lists(st.tuples(st.sampled_from(STEPS), RECENT, RECENT, st.integers(0, 1)), max_size=12),
    st.lists(st.integers(0, 12), max_size=2),
)
def test_random_graphs_with_several_readers_keep_their_function(steps, taps):
    builder = Builder()
    tensors = [builder.input("x", (1, 3, 4, 4))] * 3
    for step, first, second, seed in steps:
        tensors.append(step(builder, tensors[-first], tensors[-second], seed))
    program = optimised(builder, tensors[-1], *(tensors[tap % len(tensors)] for tap in taps))
    assert len(program.chain) <= len(steps)


def test_a_chain_takes_turns_in_two_pools():
    builder = Builder()
    x = builder.input("x", (7,), "float16")
    for _ in range(10):
        x = builder.call("aten.sigmoid.default", x)
    program = builder.build(x)
    assert byte_size(program.tensor(x.index)) == 14
    assert program.pools == {0: 16, 1: 16}
