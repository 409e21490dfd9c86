"""A long run is cut into submissions by measured time."""

import numpy as np
import pytest

import wgtorch
from wgtorch.ops.core.polynomials import Symbol
from wgtorch.ops.core.sizes import Size
from wgtorch.runtime.gpu import native, pacing

LAYERS, X = 12, np.ones((3, 8), np.float32)


def counting(rows):
    """It counts its runs, before and after a chain of products."""
    builder = wgtorch.Builder()
    x, weight = builder.input("x", (rows, 8)), builder.constant(np.eye(8, dtype=np.float32))
    runs = builder.state("runs", np.float32([1]))
    builder.update(runs, builder.call("aten.add.Tensor", runs, 1))
    x = builder.call("aten.mul.Tensor", x, runs)
    for _ in range(LAYERS):
        x = builder.call("aten.mm.default", x, weight)
    return builder.build(x)


class Clock:
    """Each timed submission takes `step` seconds, whatever is in it."""

    def __init__(self, step):
        self.step, self.now, self.readings = step, 0.0, 0

    def perf_counter(self):
        self.now, self.readings = self.now + self.step, self.readings + 1
        return self.now


@pytest.fixture(params=[3, Size.of(Symbol("rows", 1, 4, 3))], ids=["fixed", "varying"])
def runner(request, device, monkeypatch):
    for name in ("FIRST_RATE", "FIRST_SOFTWARE_RATE"):
        monkeypatch.setattr(pacing, name, 40_000)
    with wgtorch.Runner(counting(request.param), device) as opened:
        yield opened


@pytest.mark.parametrize(("seconds", "cuts"), [(1.0, LAYERS - 1), (1e-4, 0)])
def test_a_slow_device_gets_many_submissions_and_a_fast_one_one(runner, monkeypatch, seconds, cuts):
    monkeypatch.setattr(pacing, "time", clock := Clock(seconds))
    np.testing.assert_array_equal(runner.run(X)[0], X)
    assert clock.readings > 0
    clock.readings = 0
    np.testing.assert_array_equal(runner.submit(X)[0].numpy(), 2 * X)
    assert cuts <= clock.readings // 2 <= cuts * 1.5


def test_an_interrupted_run_is_whole(runner, monkeypatch):
    wait, calls = native.wait, iter(range(9))

    def interrupted(gpu):
        if next(calls) == 1:
            raise KeyboardInterrupt
        wait(gpu)

    with monkeypatch.context() as patch:
        patch.setattr(native, "wait", interrupted)
        with pytest.raises(KeyboardInterrupt):
            runner.run(X)
    np.testing.assert_array_equal(runner.run(X)[0], 2 * X)
