"""Buffers that a module changes stay on the GPU from run to run."""

import copy
import dataclasses
import json

import numpy as np
import pytest
import torch
from torch import nn

import wgtorch
from wgtorch import WgtorchError
from wgtorch.ops.core.polynomials import Symbol
from wgtorch.ops.core.sizes import Size
from wgtorch.program.passes import optimise
from wgtorch.runtime.compiler.compilation import compile_program


class Stateful(nn.Module):
    def __init__(self, step, **buffers):
        super().__init__()
        self.step = step
        self.cell, self.table = nn.GRUCell(4, 4), nn.Embedding(5, 4)
        self.convolution = nn.Conv1d(1, 1, 3)
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    def forward(self, x):
        return self.step(self, x)


def recurrent(m, x):
    m.h = m.cell(x, m.h)
    return m.h


def streaming(m, x):
    joined = torch.cat([m.tail, x], 1)
    m.tail.copy_(joined[:, -2:])
    return m.convolution(joined)


def ring(m, x):
    m.slots[m.count % 3] = x
    m.count += 1
    return m.slots.sum(0), m.count


def swap(m, x):
    old = m.a.clone()
    m.a.copy_(m.b)
    m.b.copy_(old.flip(1))
    return m.a + x


def swap_by_name(m, x):
    old = m.a
    m.a, m.b = m.b + x, m.a
    return old


def old_and_new(m, x):
    old = m.rows.clone()
    m.rows[1:2] = x.exp()
    return (m.rows @ m.rows.T) @ old


def shift(m, x):
    m.rows[1:] = m.rows[:-1].clone()
    m.rows[:1] = x
    return m.rows * 2


def two_writes(m, x):
    m.rows[:1] = x.sin()
    between = m.rows.sum(0)
    m.rows[2:] = between + 1
    return m.rows.amax(0)


def discarded_write(m, x):
    trial = m.rows.clone()
    trial[:1] = x
    m.rows += 1
    return trial.sum(0)


def constant_write(m, x):
    result = x + m.flag
    m.flag.fill_(True)
    return result


def rows():
    return {"rows": torch.arange(12.0).reshape(3, 4) / 8}


CASES = {
    recurrent: lambda: {"h": torch.zeros(1, 4)},
    streaming: lambda: {"tail": torch.ones(1, 2)},
    ring: lambda: {"slots": torch.zeros(3, 4), "count": torch.zeros(1, dtype=torch.int64)},
    swap: lambda: {"a": torch.randn(1, 4), "b": torch.randn(1, 4)},
    swap_by_name: lambda: {"a": torch.randn(1, 4), "b": torch.randn(1, 4)},
    old_and_new: rows,
    shift: rows,
    two_writes: rows,
    discarded_write: rows,
    constant_write: lambda: {"flag": torch.tensor(False)},
}


def build(step, **buffers):
    torch.manual_seed(0)
    return Stateful(step, **(buffers or CASES[step]())).eval().requires_grad_(False)


def assert_follows(runner, module, inputs, tolerance=1e-5):
    module = copy.deepcopy(module)
    for x in inputs:
        torch.testing.assert_close(runner(x), module(x), rtol=tolerance, atol=tolerance)
    for name, array in runner.state().items():
        np.testing.assert_allclose(array, module.get_buffer(name), tolerance, tolerance)


@pytest.mark.parametrize("step", CASES, ids=lambda step: step.__name__)
def test_runs_follow_the_module_and_reset_starts_again(step, tmp_path):
    module, inputs = build(step), torch.randn(5, 1, 4)
    before = copy.deepcopy(module.state_dict())
    wgtorch.export(module, inputs[0]).save(tmp_path)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert json.loads((tmp_path / "program.json").read_text())["version"] == "2"
    for fuse in (True, True, False):  # The second Plan comes from the cache.
        with wgtorch.Runner(wgtorch.load(tmp_path), fuse=fuse) as runner:
            assert_follows(runner, module, inputs)
            runner.reset()
            assert_follows(runner, module, inputs[:2])


@pytest.mark.parametrize(("step", "stored"), [(recurrent, "float32"), (two_writes, "float16")])
def test_fp16_narrows_only_state_whose_errors_cannot_add_up(step, stored):
    module, inputs = build(step), torch.randn(4, 1, 4)
    program = wgtorch.export(module, inputs[0], precision="fp16", calibration=inputs)
    assert program.tensor(program.state[0].read).dtype == stored
    with wgtorch.Runner(program) as runner:
        assert_follows(runner, module, inputs, 3e-3)
        runner.reset(runner.state())
        runner.reset()
        assert_follows(runner, module, inputs, 3e-3)


def test_each_runner_has_its_own_state_which_can_be_copied_to_another():
    x = np.ones((1, 4), np.float32)
    program = wgtorch.export(build(recurrent), torch.ones(1, 4))
    with wgtorch.Runner(program) as first, wgtorch.Runner(program) as second:
        start, _ = first.run(x), first.submit(x)
        np.testing.assert_array_equal(second.run(x), start)
        second.reset(first.state())
        np.testing.assert_array_equal(second.run(x), first.run(x))
        kept = first.state()
        for bad, cause in [
            ({}, "lacks 'h'"),
            ({"h": x, "c": x}, "no state named 'c'"),
            ({"h": x[:, :2]}, r"state 'h' must have shape \[1, 4\]"),
        ]:
            with pytest.raises(WgtorchError, match=cause):
                first.reset(bad)
        np.testing.assert_equal(first.state(), kept)


def fault_first(m, ids):
    m.rows[1:2] = m.table(ids).cumsum(1) + 1
    m.count += 1
    return m.rows.sum(0)


def fault_last(m, ids):
    m.rows[1:2] = ids.float() * torch.arange(4)
    m.count += 1
    return m.table(m.rows.amax(1).long() // 3)


@pytest.mark.parametrize("step", [fault_first, fault_last])
def test_a_refused_run_leaves_the_state(step):
    module = build(step, rows=torch.zeros(3, 4), count=torch.zeros(()))
    good = [torch.tensor([n]) for n in (1, 3)]
    with wgtorch.Runner(wgtorch.export(module, good[0])) as runner:
        for refused in ([9], [1, 2]):
            with pytest.raises(WgtorchError, match=r"range|shape"):
                runner.run(np.array(refused))
        runner.submit(np.array([7]))
        with pytest.raises(WgtorchError, match="range"):
            runner.wait()
        assert_follows(runner, module, good)


def cache_program():
    builder = wgtorch.Builder()
    length, start = Size.of(Symbol("length", 1, 8, 3)), Size.of(Symbol("start", 1, 4000, 2))
    x, bias = builder.input("x", (length, 4)), builder.input("bias", (4,))
    builder.input("start", (start, 0))
    cache = builder.state("cache", np.float32(0), (4096, 4))
    row = builder.call("aten.add.Tensor", x, builder.call("aten.cumsum.default", bias, 0))
    newer = builder.call("aten.slice_scatter.default", cache, row, 0, start - 1, start - 1 + length)
    builder.update(cache, newer)
    filled = builder.call("aten.slice_copy.Tensor", newer, 0, 0, start - 1 + length)
    program = optimise(builder.build(builder.call("aten.sum.dim_IntList", filled, [0])))
    return dataclasses.replace(program, held_ids=program.input_ids[1:2])


def test_a_cache_is_written_in_place_and_only_its_filled_part_is_read():
    plan = compile_program(cache_program())
    assert plan.held == 1
    assert plan.tiers[0].limit == 1
    for length in (1, 5):
        moved = sum(d.bytes for d in plan.at({"length": length, "start": 7}).dispatches)
        assert moved < 1000

    random, total, start = np.random.default_rng(0), 0, 1
    with wgtorch.Runner(cache_program()) as runner:
        for length in (8, 1, 1, 3, 1):
            x, bias = (random.standard_normal(s, np.float32) for s in ((length, 4), (4,)))
            total += (x + bias.cumsum()).sum(0)
            np.testing.assert_allclose(runner.run(x, bias, np.empty((start, 0)))[0], total, 1e-5)
            start += length


def python_counter(m, x):
    m.rows[m.position] = x[0]
    m.position += 1
    return m.rows.sum(0)


def rebound_data(m, x):
    result = m.rows + x
    m.rows.data = m.rows + 1
    return result


def growing(m, x):
    m.rows = torch.cat([m.rows, x])
    return m.rows.sum(0)


@pytest.mark.parametrize(
    ("step", "cause"),
    [(python_counter, "'position'.*register_buffer"), (rebound_data, r"\.data"), (growing, "rows")],
)
def test_state_that_a_program_cannot_keep_is_refused(step, cause):
    module = build(step, **rows())
    module.position = 0
    with pytest.raises(WgtorchError, match=cause):
        wgtorch.export(module, torch.randn(1, 4))


def remembers_nothing(m, x):
    m.rows = m.rows.to(x.device, copy=True)
    m.last = x * 2
    if len(m.ramp) < 4:
        m.ramp = torch.arange(4.0)
    return m.rows * x + m.ramp


def test_assignments_that_change_no_later_run_leave_a_program_without_state():
    module = build(remembers_nothing, **rows(), last=torch.zeros(1, 4), ramp=torch.zeros(0))
    program = wgtorch.export(module, torch.ones(1, 4))
    assert not program.state
    with wgtorch.Runner(program) as runner:
        assert_follows(runner, module, torch.randn(2, 1, 4))


def test_the_base_opset_refuses_state():
    with pytest.raises(WgtorchError, match="keeps no state"):
        wgtorch.export(build(streaming), torch.ones(1, 4), opset="base")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"read": 999}, "outside"),
        ({"write": 0}, "cannot become"),
        ({"initial": 0}, "must be a float32 constant"),
        ({"name": ""}, "must be text"),
    ],
)
def test_an_unsound_state_is_refused(change, cause):
    program = cache_program()
    state = (dataclasses.replace(program.state[0], **change),)
    with pytest.raises(WgtorchError, match=cause):
        compile_program(dataclasses.replace(program, state=state))
