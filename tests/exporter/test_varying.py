"""`export(dynamic_shapes=)`: programs that match eager torch at every size, and clear refusals."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import wgtorch
from tests.exporter.varying_functions import FUNCTIONS, RANGES, TABLE
from tests.marks import slow, sweep
from tests.operators.variable import points, poison
from wgtorch import WgtorchError
from wgtorch.exporter.fx.pytrees import flatten_result


def exported(function, *shapes):
    dims = {name: Dim(name, min=low, max=high) for name, (low, _, high) in RANGES.items()}
    dynamic = [{at: eval(n, dims) for at, n in enumerate(s) if isinstance(n, str)} for s in shapes]
    example = drawn(shapes, {name: span[1] for name, span in RANGES.items()})
    return wgtorch.export(function, example, dynamic_shapes=dynamic)


def drawn(shapes, point):
    return [torch.randn([eval(str(n), dict(point)) for n in shape]) for shape in shapes]


def assert_matches(program, function, shapes, device):
    """Large before small, and each size alone at its smallest."""
    tried = points(program, np.random.default_rng(0), 4)
    tried += [tried[0] | {name: size.min} for name, size in program.sizes.items()]
    with wgtorch.Runner(program, device) as runner:
        for point in tried:
            inputs = drawn(shapes, point)
            with torch.no_grad():
                expected = flatten_result(function(*inputs))[0].values()
            poison(runner)
            for got, wanted in zip(runner.run(*(x.numpy() for x in inputs)), expected, strict=True):
                wanted = wanted.double().numpy()
                assert got.shape == wanted.shape, point
                assert np.linalg.norm(got - wanted) <= 1e-5 * np.linalg.norm(wanted), point


QUICK = ("max_pool_signal", "average_padded", "average_whole", "ramp", "lstm", "bucketed_bias")
QUICK += ("quarters",)


@pytest.mark.filterwarnings("error:the export was not checked")
@pytest.mark.parametrize("name", sweep(FUNCTIONS, *QUICK))
def test_functions_match_eager_at_every_size(name, device):
    function, *shapes = FUNCTIONS[name]
    assert_matches(exported(function, *shapes), function, shapes, device)


def branching(x):
    if x.shape[0] > 40:
        return x * 2
    return x


def odd_at_one(x):
    return x if x.shape[0] > 1 else -x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x / len(x), r"fixes size 'n'.*\n  at .*test_varying.py:\d+: .*x / len\(x\)"),
        (nn.LSTM(8, 4, proj_size=2), r"fixes size 'n'.*\n  at .*rnn.py"),
        (branching, r"branches on a size.*false at n=41\n  at .*: if x.shape\[0\] > 40"),
        (odd_at_one, r"false at n=1\n  at .*\nThere output 'output' differs"),
        (lambda x: x + TABLE[:50][: x.shape[0]], r"n=51(?s:.*)module itself fails there"),
        (lambda x: x.view(-1, 16), r"false at n=[57](?s:.*)make the axis a multiple"),
        (lambda x: x.tensor_split(2), r"false at n=[57](?s:.*)has the shape"),
        (lambda x: x.squeeze(), "rank of its result depends on whether `n` is 1"),
        (lambda x: x.squeeze(0).sum(0), "rank of its result depends on whether `n` is 1"),
        (lambda x: x[3], r"n=[123]"),
        (lambda x: x[:12] * 2 if x.shape[0] % 16 == 1 else x * 2, "branches on a size"),
        (lambda x: x.long() + x.shape[0] ** 6, "can leave 32 bits"),
        (lambda x: torch.arange(0, x.shape[0] * 0.1, 0.1), "a float product rounds unevenly"),
        (lambda x: x.shape[0], "Return it as a tensor"),
    ],
)
def test_what_is_right_at_only_some_sizes_is_refused(function, message):
    with pytest.raises(WgtorchError, match=message):
        exported(function, ("n", 8))


def test_a_length_that_tracing_froze_is_found_at_a_second_size():
    def remembering(x):
        return x / (6 if torch.compiler.is_compiling() else x.shape[0])

    with pytest.raises(WgtorchError, match=r"differs from the module\. On inputs of n=7"):
        exported(remembering, ("n", 8))


def test_a_size_past_32_bits_is_right_beside_floats(device):
    def function(x):
        return x / x.numel() ** 4, x * (5 - x.shape[0] ** 6)

    assert_matches(exported(function, ("n", 8)), function, [("n", 8)], device)


def test_a_cast_that_is_kept_still_raises(device):
    program = exported(lambda x: torch.where(x > 0, (1 / x).long(), 7), ("n",))
    with wgtorch.Runner(program, device) as runner:
        assert runner.run(np.float32([0, 0.25, -1e-20]))[0].tolist() == [7, 4, 7]
        with pytest.raises(WgtorchError, match="too large for 32 bits"):
            runner.run(np.float32([1e-20]))


def ranges(program):
    return {name: (size.min, size.max) for name, size in program.sizes.items()}


def test_unnamed_axes_are_joined_derived_or_left_fixed(matches):
    def function(x, mask, doubled):
        return ((x @ TABLE[:8]) * mask[:, None]).repeat(2, 1) + doubled[:, None]

    dynamic = (Dim.DYNAMIC(max=20), Dim.AUTO), (Dim.AUTO,), (Dim.AUTO,)
    program = wgtorch.export(function, drawn([(5, 8), (5,), (10,)], {}), dynamic_shapes=dynamic)
    assert ranges(program) == {"x_0": (1, 20)}
    assert str(list(program.input_shapes.values())) == "[(x_0, 8), (x_0,), (2*x_0,)]"
    matches(program, function, *drawn([(1, 8), (1,), (2,)], {}))


@pytest.mark.parametrize(
    ("function", "dim", "expected"),
    [
        (lambda x: x.sin(), Dim("n"), {"n": (1, 48)}),
        (lambda x: x + TABLE[: x.shape[0]], Dim("n"), {"n": (1, 70)}),
        (lambda x: x.unfold(0, 5, 1), Dim.DYNAMIC, {"x_0": (5, 48)}),
        (lambda x: x.view(-1, 32), Dim.AUTO, {"x_0": (1, 12)}),
    ],
)
def test_a_missing_bound_is_the_models_own_or_a_stated_default(function, dim, expected):
    with pytest.warns(UserWarning, match=r"size '\w+' has no max, so it takes \d+ to \d+"):
        program = wgtorch.export(function, torch.ones(12, 8), dynamic_shapes=[{0: dim}])
    assert ranges(program) == expected


def test_axes_that_must_agree_have_to_share_a_size():
    with pytest.raises(WgtorchError, match=r"Eq\([nm], [nm]\)(?s:.*)vary together one size"):
        wgtorch.export(
            lambda x, y: x @ y,
            (torch.ones(4), torch.ones(4)),
            dynamic_shapes=[[Dim(name, min=2, max=9)] for name in "nm"],
        )


def test_an_example_of_one_does_not_fix_the_size(matches):
    layer, batch = nn.Linear(3, 2), Dim("batch", min=1, max=9)
    program = wgtorch.export(layer, torch.ones(1, 3), dynamic_shapes={"input": {0: batch}})
    assert program.specialise().input_shapes == {"input": (1, 3)}
    matches(program, layer, torch.randn(9, 3))


@pytest.mark.parametrize("dim", [Dim("x_0", min=0, max=9), Dim.DYNAMIC(min=0, max=9)])
def test_a_min_of_zero_is_announced_as_one(dim):
    with pytest.warns(UserWarning, match="'x_0' takes 1 to 9, since no size of a program can be 0"):
        program = wgtorch.export(lambda x: x + 1, torch.ones(3), dynamic_shapes=[{0: dim}])
    assert ranges(program) == {"x_0": (1, 9)}


def test_a_length_that_is_one_only_in_the_example_does_not_fix_the_size(matches):
    def function(x):
        y = x.clone()
        y[:, 1:] = x[:, :-1]
        return y

    sizes = [{1: Dim.DYNAMIC(max=9)}]
    program = wgtorch.export(function, torch.ones(3, 2), dynamic_shapes=sizes)
    for length in (2, 9):
        matches(program, function, torch.randn(3, length))


@pytest.mark.parametrize(("least", "axis"), [(1, 1), slow(1, 0), slow(2, 0), slow(2, 1)])
def test_a_range_of_two_values_takes_slice_assignments(matches, least, axis):
    def function(x):
        y = x.clone()
        y[:, 1:], y[1:, :1] = x[:, :-1], 7
        return y

    shapes = [[n if at == axis else 3 for at in range(2)] for n in (least, least + 1)]
    sizes = [{axis: Dim("n", min=least, max=least + 1)}]
    program = wgtorch.export(function, torch.ones(shapes[1]), dynamic_shapes=sizes)
    for shape in shapes:
        matches(program, function, torch.randn(shape))


N = Dim("n", min=2, max=9)


@pytest.mark.parametrize(
    ("dynamic", "message"),
    [
        ({"z": {0: N}}, "has the key 'z', which is not one of 'x', 'y'"),
        (({0: N},), "1 entries for 2 arguments"),
        (({2: N}, None), "has no axis 2"),
        (({0: "n"}, None), "expected a torch.export.Dim"),
        (({0: N}, {0: N}), "another makes 'n' 4"),
        (({0: 3 * N}, None), r"is 4, which is not 3 \* n \+ 0"),
        (({0: Dim("n", min=5, max=9)}, None), "is 4, but 'n' goes from 5 to 9"),
        (({0: N, 1: Dim("n", max=7)}, None), "two Dims are named 'n'"),
    ],
)
def test_mistakes_in_dynamic_shapes_are_explained(dynamic, message):
    examples = torch.ones(4, 4), torch.ones(3)
    with pytest.raises(WgtorchError, match=message):
        wgtorch.export(lambda x, y: x * y.sum(), examples, dynamic_shapes=dynamic)
