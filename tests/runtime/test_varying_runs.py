"""One Runner over a range of sizes."""

import copy
import dataclasses

import numpy as np
import pytest
import wgpu

import wgtorch
from tests.operators.variable import poison, results_in_torch, size
from tests.runtime.programs import Net, noise
from wgtorch import GpuTensor, Runner, WgtorchError
from wgtorch.runtime.compiler import caching
from wgtorch.runtime.gpu import commands, native, tuning
from wgtorch.runtime.gpu.device import Device


def model(batch=(1, 4, 2), length=(1, 150, 6)):
    """Products over a fixed and a varying axis, a softmax and a mean."""
    net = Net()
    rows = size("batch", *batch), size("length", *length)
    x, bias = net.input("x", (*rows, 8)), net.input("bias", (*rows, 1))
    y = net.op("add.Tensor", net.op("linear", x, net.weight(12, 8), None), bias)
    scores = net.op("bmm", y, net.op("permute_copy", y, [0, 2, 1]))
    mixed = net.op("bmm", net.op("_softmax", scores, -1, False), x)
    return net.build({"mixed": mixed, "mean": net.op("mean.dim", mixed, [1])})


PROGRAM = model()


def inputs(batch, length):
    return noise(batch, length, 8, seed=length), noise(batch, length, 1, seed=batch)


def assert_right(results, batch, length, program=PROGRAM):
    fixed = program.specialise(batch=batch, length=length)
    expected = results_in_torch(fixed, inputs(batch, length))
    for result, wanted in zip(results, expected, strict=True):
        assert result.shape == wanted.shape
        np.testing.assert_allclose(np.asarray(result), wanted, rtol=1e-4, atol=2e-5)


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)

    def counted(*args, **kwargs):
        calls.append(args)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, counted)
    return calls


@pytest.fixture(scope="module")
def hardware(device):
    """The same adapter, given the tiers, tiles and spare commands of a real GPU."""
    pretender = copy.copy(device)
    pretender.software = False
    pretender.target = dataclasses.replace(device.target, software=False)
    return pretender


@pytest.fixture(params=["device", "hardware"])
def runner(request):
    with Runner(PROGRAM, request.getfixturevalue(request.param)) as runner:
        yield runner


@pytest.mark.parametrize("method", ["run", "submit"])
@pytest.mark.parametrize(
    ("x", "bias", "message"),
    [
        ((2, 151, 8), (2, 151, 1), r"'x' has shape \[2, 151, 8\].* axis 1 .* from 1 to 150"),
        ((0, 3, 8), (0, 3, 1), r"'x' has shape \[0, 3, 8\].* axis 0 must be batch, from 1 to 4"),
        ((2, 3, 8), (2, 4, 1), r"'bias' .* axis 1 .* is 3 because axis 1 of 'x' .*1 to 150"),
        ((2, 3, 9), (2, 3, 1), r"'x' has shape \[2, 3, 9\], but axis 2 must be 8"),
        ((3, 8), (3, 1), r"'x' must be \[batch, length, 8\], not \[3, 8\]"),
    ],
)
def test_a_shape_that_does_not_fit_is_named_and_nothing_runs(
    x, bias, message, method, device, monkeypatch
):
    with Runner(PROGRAM, device) as runner:
        earlier = runner.submit(*inputs(3, 5))
        submits = count_calls(monkeypatch, native, "submit")
        writes = count_calls(monkeypatch, type(device.gpu.queue), "write_buffer")
        with pytest.raises(WgtorchError, match=message):
            getattr(runner, method)(noise(*x), noise(*bias))
        assert not submits + writes
        assert_right(earlier, 3, 5)


def test_a_new_size_compiles_no_shader_and_allocates_no_buffer(runner, monkeypatch):
    runner.run(*inputs(2, 6))
    runner.submit(*inputs(2, 6))[0].numpy()
    made = [
        count_calls(monkeypatch, owner, name)
        for owner, names in (
            (Device, ["prepare", "pipelines"]),
            (type(runner.device.gpu), ["create_compute_pipeline", "create_bind_group"]),
            (wgpu.GPUBuffer, ["__init__"]),
        )
        for name in names
    ]
    for first, second in [((4, 150), (2, 77)), ((1, 1), (3, 37))]:
        assert_right(runner.run(*inputs(*first)), *first)
        assert_right(runner.submit(*inputs(*second)), *second)
    assert not any(made)
    Runner(PROGRAM, runner.device).close()
    assert all(made[-2:]), "the counters must see what a load makes"


def test_results_on_the_gpu_have_their_true_shape(runner):
    device = runner.device
    assert [tensor.shape for tensor in runner.inputs] == [(2, 6, 8), (2, 6, 1)]
    runner.submit(*inputs(4, 150))
    x, bias = (GpuTensor.from_numpy(array, device) for array in inputs(3, 7))
    mixed, mean = runner.submit(x, bias)
    assert (mixed.shape, mixed.nbytes, mean.shape) == ((3, 7, 8), 3 * 7 * 8 * 4, (3, 8))
    assert_right([mixed, mean], 3, 7)
    assert [tensor.shape for tensor in runner.inputs] == [(3, 7, 8), (3, 7, 1)]
    assert_right(runner.submit(*runner.inputs), 3, 7)
    with Runner(PROGRAM, device) as second:
        chained = second.submit(runner.submit(x, bias)[0], bias)
        expected = runner.run(runner.run(*inputs(3, 7))[0], inputs(3, 7)[1])
        np.testing.assert_array_equal(chained[0].numpy(), expected[0])


def test_runs_in_flight_each_keep_their_own_size(runner):
    def outputs(batch, length):
        shapes = (batch, length, 8), (batch, 8)
        return [GpuTensor.from_numpy(np.zeros(shape, "float32"), runner.device) for shape in shapes]

    points = [(4, 90), (4, 83), (1, 2), (2, 31), (1, 1)]
    results = [runner.submit(*inputs(*point), out=outputs(*point)) for point in points]
    for point, result in zip(points, results, strict=True):
        assert_right(result, *point)
    with pytest.raises(WgtorchError, match=r"'mixed' must have shape \[1, 2, 8\], not \[1, 3, 8\]"):
        runner.submit(*inputs(1, 2), out=outputs(1, 3))


def test_a_cached_plan_serves_every_size_of_its_own_range(hardware, tmp_path, monkeypatch):
    monkeypatch.setenv("WGTORCH_CACHE", str(tmp_path / "cache"))
    compiles = count_calls(monkeypatch, caching, "compile_program")
    PROGRAM.save(tmp_path / "program")
    with Runner(wgtorch.load(tmp_path / "program"), hardware) as first:
        pass
    with Runner(wgtorch.load(tmp_path / "program"), hardware) as second:
        assert (len(compiles), second.plan) == (1, first.plan)
        for point in [(4, 150), (1, 1), (3, 11)]:
            assert_right(second.run(*inputs(*point)), *point)
    (wider := model(batch=(1, 5, 2))).save(tmp_path / "program")
    with Runner(wgtorch.load(tmp_path / "program"), hardware) as third:
        assert len(compiles) == 2
        assert_right(third.run(*inputs(5, 3)), 5, 3, wider)


@pytest.mark.parametrize("threaded", [False, True])
def test_every_tier_and_rung_is_right(threaded, hardware, monkeypatch):
    monkeypatch.setattr(commands, "FEWEST_DISPATCHES", 0 if threaded else 1000)
    taken = count_calls(monkeypatch, commands.Commands, "take")
    with Runner(PROGRAM, hardware) as runner:
        limits = [tier.limit for tier in runner.plan.tiers]
        assert limits == [2, 9, 37, 150, 600]
        assert len({tuple(d.kernel for d in tier.dispatches) for tier in runner.plan.tiers}) > 1
        edges = {(b, limit // b + n) for limit in limits for b in (1, 4) for n in (0, 1)}
        points = {*edges, (2, 13), (3, 29), (1, 97), (2, 131), (3, 113)}
        points = sorted((p for p in points if 1 <= p[1] <= 150), key=np.prod, reverse=True)
        for number, point in enumerate([*points, *points[::-3]]):
            poison(runner)
            start = runner.run if number % 2 else runner.submit
            assert_right(start(*inputs(*point)), *point)
        assert len({supply for (supply,) in taken}) > 2 * len(limits)


def test_the_ladder_covers_every_size_with_few_workgroups_to_spare(hardware, monkeypatch):
    """A size that no rung covers is still right, but waits for its commands to be encoded."""
    with Runner(PROGRAM, hardware) as runner:
        fitter, ladders = runner._loaded.fitter, runner._resident._ladders
        for batch, length in np.ndindex(4, 150):
            fit = fitter.fit({"batch": batch + 1, "length": length + 1})
            rungs = [rung for rung, _ in ladders[fit.tier] if (fit.demands <= rung.demands).all()]
            assert rungs, fit.point
            assert rungs[0].groups.sum() <= 8 * (fit.groups + 2).sum(), fit.point
        runner._resident.close()
        runner._resident._ladders += [[] for _ in runner.plan.tiers]
        assert_right(runner.submit(*inputs(3, 50)), 3, 50)


def test_tuning_covers_every_tier_or_the_one_asked_for(hardware, monkeypatch):
    """The last candidate is made to seem the fastest."""
    monkeypatch.setattr(tuning, "measure", lambda _, steps: [0.5**n for n in range(len(steps))])
    net = Net()
    program = net.build([net.op("mean.dim", net.input("x", (3, size("n", 1, 150, 6))), [1])])
    results = tuning.tune(program, hardware)
    assert not any(result.rejected for result in results)
    with Runner(program, hardware, choices={r.key: r.choice for r in results}) as runner:
        firsts = [tier.dispatches[0] for tier in runner.plan.tiers]
        assert [each.kernel for each in firsts] == [each.candidates[-1] for each in firsts]
        for x in (noise(3, 150), noise(3, 7)):
            np.testing.assert_allclose(runner.run(x)[0], x.mean(1), atol=1e-6)
    (only,) = tuning.tune(program, hardware, sizes={"n": 100})
    assert only.key == firsts[-1].key != firsts[0].key
