"""Planted faults. Each must be blamed on its own call or dispatch, and by the right check."""

import functools
from dataclasses import replace

import numpy as np
import pytest

import wgtorch
from tests.marks import slow
from tests.verification.models import subject, with_argument, with_call
from wgtorch.exporter.sources.capture import capture
from wgtorch.ops.core.registry import OPERATORS
from wgtorch.runtime.compiler.compilation import compile_program
from wgtorch.runtime.gpu import runner
from wgtorch.verification import calling

pytestmark = pytest.mark.parametrize("precision", [slow("fp32"), "fp16"])


@functools.cache
def traced(module, inputs):
    return capture(module, inputs)


@pytest.fixture(autouse=True)
def _trace_each_module_once(monkeypatch):
    """Tracing takes far longer than the checks, and no fault here is in the module."""
    inputs = {subject(name).module: subject(name).inputs for name in ("cnn", "transformer")}
    monkeypatch.setattr(calling, "capture", lambda module, *_: traced(module, inputs[module]))


def check(model, device, program=None):
    return wgtorch.verify(
        program or model.program, model.inputs, module=model.module, device=device, repeats=1
    )


def blamed(report):
    assert not report.ok
    return report.first_failure.index, report.first_failure.failure.check


@pytest.mark.parametrize("name", ["cnn", "transformer"])
def test_nothing_is_blamed_without_a_fault(name, precision, device):
    report = check(subject(name, precision), device)
    assert report.ok, report
    assert not report.notes


def two_percent(weight):
    return weight * 1.02


def one_element(weight):
    weight.flat[np.argmax(weight)] *= 1.02  # A negative one would mostly be hidden by the ReLU.
    return weight


def one_channel(weight):
    weight[-1] *= 1.02
    return weight


def folded(variance):
    """The stem's weight, had batch norm been folded with this in place of variance + eps."""

    def fold(weight):
        norm = subject("cnn").module.norm
        right, wrong = norm.running_var + norm.eps, variance(norm.running_var)
        return weight * (right / wrong).sqrt().view(-1, 1, 1, 1).numpy()

    return fold


EXPORT_FAULTS = {
    **{
        f"{name} {module} weight off by 2%": (name, module, slot, two_percent)
        for name, modules, slot in [
            ("cnn", ["stem", "depthwise", "squeeze", "project", "down", "head"], 1),
            ("transformer", ["qkv", "out", "up", "down", "head"], 1),
            ("transformer", ["embed"], 0),
            ("transformer", ["norm"], 2),
        ]
        for module in modules
    },
    "one element of a filter off by 2%": ("cnn", "depthwise", 1, one_element),
    "one element of a matrix off by 2%": ("transformer", "up", 1, one_element),
    "one channel off by 2%": ("cnn", "down", 1, one_channel),
    "bias off by 2%": ("cnn", "project", 2, two_percent),
    "bias lost": ("transformer", "out", 2, np.zeros_like),
    "filter flipped": ("cnn", "depthwise", 1, lambda weight: weight[..., ::-1].copy()),
    "matrix transposed": ("transformer", "out", 1, lambda weight: weight.T.copy()),
    "wrong stride": ("cnn", "down", 3, [5, 5]),
    "wrong upper clamp bound": ("cnn", "depthwise", 10, 5.88),
    "wrong lower clamp bound": ("cnn", "stem", 9, -0.05),
    "fold without epsilon": ("cnn", "stem", 1, folded(lambda variance: variance)),
    "fold without the root": ("cnn", "stem", 1, folded(lambda variance: variance**2)),
    "fold with the mean's sign wrong": ("cnn", "stem", 2, np.negative),
    "wrong alpha": ("cnn", "add", 2, 1.02),
    "wrong epsilon": ("transformer", "norm", 4, 2e-2),
    "attention not causal": ("transformer", "attention", 5, False),
    "wrong attention scale": ("transformer", "attention", 6, 1.02 / 8**0.5),
    "softmax over the wrong dimension": ("transformer", "softmax", 1, 1),
    "gelu approximated": ("transformer", "gelu", 1, "tanh"),
}


@pytest.mark.parametrize(
    ("name", "where", "slot", "change"), EXPORT_FAULTS.values(), ids=EXPORT_FAULTS
)
def test_an_export_fault(name, where, slot, change, precision, device):
    model = subject(name, precision)
    position = model.find(where)
    report = check(model, device, with_argument(model.program, position, slot, change))
    assert blamed(report) == (position, "module")
    assert len(report.failures) == 1
    assert report.first_failure.source == model.program.chain[position].source


KERNEL_FAULTS = {
    "convolution off by 0.1%": ("cnn", "conv_with_clamp", "a * 1.001"),
    "pooling with a ceiling": ("cnn", "max_pool", "min(a, 2.0)"),
    "mean with the wrong count": ("cnn", "mean", "a * 64.0 / 63.0"),
    "sigmoid with an offset": ("cnn", "sigmoid", "a + 0.0005"),
    "linear rounded to 10 bits": ("transformer", "linear", "quantizeToF16(a)"),
    "norm without its sign": ("transformer", "layer_norm", "abs(a)"),
    "attention flushing small values": ("transformer", "attention", "a * f32(abs(a) > 0.05)"),
}


@pytest.mark.parametrize(("name", "where", "wrong"), KERNEL_FAULTS.values(), ids=KERNEL_FAULTS)
def test_a_broken_kernel(name, where, wrong, precision, device, monkeypatch):
    model = subject(name, precision)
    position = model.find(where)
    operator = OPERATORS[model.program.chain[position].name]

    def broken(graph, *arguments):
        result = operator.lowering(graph, *arguments)
        first, *others = result if isinstance(result, list | tuple) else [result]
        first = graph.pointwise("broken", wrong, [first])
        return [first, *others] if others else first

    monkeypatch.setitem(OPERATORS, operator.name, replace(operator, lowering=broken))
    assert blamed(check(model, device)) == (position, "alone")


def spoil_plan(monkeypatch, program, spoil):
    """Change how the whole program compiles, and leave its calls right when they run alone."""

    def compile_wrongly(given, target, **options):
        plan = compile_program(given, target, **options)
        return spoil(plan, target) if given is program else plan

    monkeypatch.setattr(runner, "plan_for", compile_wrongly)


def assert_blames_the_dispatch(report, position):
    index, failed = blamed(report)
    assert failed == "plan"
    assert position in report.first_failure.failure.calls
    assert report.rows[index].dispatch == report.rows[position].dispatch
    assert {row.dispatch for row in report.failures} == {report.rows[index].dispatch}


EPILOGUE_FAULTS = {
    "silu for hardswish": (
        "cnn",
        "hardswish",
        lambda p, at: with_call(p, at, name="aten.silu.default"),
    ),
    "residual off by 2%": ("cnn", "add", lambda p, at: with_argument(p, at, 2, 1.02)),
    "clamp off by 2%": ("cnn", "depthwise", lambda p, at: with_argument(p, at, 10, 5.88)),
    "residual subtracted": (
        "transformer",
        "add",
        lambda p, at: with_call(p, at, name="aten.sub.Tensor"),
    ),
    "bias dropped": ("transformer", "up", lambda p, at: with_argument(p, at, 2, np.zeros_like)),
    "weight packed wrongly": (
        "transformer",
        "down",
        lambda p, at: with_argument(p, at, 1, two_percent),
    ),
}


@pytest.mark.parametrize(("name", "where", "spoil"), EPILOGUE_FAULTS.values(), ids=EPILOGUE_FAULTS)
def test_a_broken_epilogue(name, where, spoil, precision, device, monkeypatch):
    model = subject(name, precision)
    position = model.find(where)
    spoiled = spoil(model.program, position)
    spoil_plan(monkeypatch, model.program, lambda _, target: compile_program(spoiled, target))
    load = runner.LoadedPlan

    def load_wrongly(plan, given, device):  # A Plan names its weights, and loading reads them.
        return load(plan, spoiled if given is model.program else given, device)

    monkeypatch.setattr(runner, "LoadedPlan", load_wrongly)
    assert_blames_the_dispatch(check(model, device), position)


def doing(plan, position):
    return max(at for at, dispatch in enumerate(plan.dispatches) if position in dispatch.calls)


@pytest.mark.parametrize(("name", "where"), [("cnn", "depthwise"), ("transformer", "norm")])
def test_a_dispatch_that_writes_nothing(name, where, precision, device, monkeypatch):
    model = subject(name, precision)
    position = model.find(where)

    def spoil(plan, _):
        dispatches = list(plan.dispatches)
        at = doing(plan, position)
        dispatches[at] = replace(dispatches[at], groups=(0, 1, 1))
        return replace(plan, dispatches=tuple(dispatches))

    spoil_plan(monkeypatch, model.program, spoil)
    report = check(model, device)
    assert blamed(report) == (position, "plan")
    assert report.first_failure.non_finite > 0


def moved(plan, written_at, buffer):
    """The plan with what a dispatch writes, and every read of that, in another buffer."""
    writer = plan.dispatches[written_at]
    (old,) = (
        b for b in writer.bindings if b.writable and b.buffer == writer.observations[0].buffer
    )
    place, dispatches = (old.buffer, old.offset), list(plan.dispatches)
    for at, dispatch in enumerate(plan.dispatches[written_at:], written_at):
        same = [(binding.buffer, binding.offset) == place for binding in dispatch.bindings]
        if at > written_at and any(
            b.writable and s for b, s in zip(dispatch.bindings, same, strict=True)
        ):
            break
        bindings = [
            binding._replace(buffer=buffer, offset=0) if is_same else binding
            for binding, is_same in zip(dispatch.bindings, same, strict=True)
        ]
        observations = dispatch.observations
        if at == written_at:
            observations = [rebased(seen, buffer, old.offset) for seen in observations]
        dispatches[at] = replace(
            dispatch, bindings=tuple(bindings), observations=tuple(observations)
        )
    return replace(plan, dispatches=tuple(dispatches))


def rebased(seen, buffer, offset):
    *outer, last = seen.layout
    last = replace(last, offset=last.offset - offset // np.dtype(seen.storage).itemsize)
    return replace(seen, buffer=buffer, layout=(*outer, last))


@pytest.mark.parametrize(
    ("name", "victim", "intruder"), [("cnn", "stem", "sigmoid"), ("transformer", "embed", "qkv")]
)
def test_two_live_tensors_in_one_buffer(name, victim, intruder, precision, device, monkeypatch):
    model = subject(name, precision)
    victim, intruder, reader = model.find(victim), model.find(intruder), model.find("add")

    def spoil(plan, _):
        shared = len(plan.buffers)
        extra = replace(plan.buffers[0], role="scratch", size=2**14)
        status = plan.buffers[-1:] if plan.faults else ()  # It has to come last.
        plan = replace(plan, buffers=(*plan.buffers, extra, *status))
        return moved(moved(plan, doing(plan, victim), shared), doing(plan, intruder), shared)

    spoil_plan(monkeypatch, model.program, spoil)
    report = check(model, device)
    assert_blames_the_dispatch(report, reader)
    reason = report.first_failure.failure.reason
    assert f"from call {victim} (" in reason
    assert f"overwritten by call {intruder} (" in reason


def test_a_race(precision, device, monkeypatch):
    model = subject("cnn", precision)
    position = model.find("depthwise")
    index, traces, trace = model.program.chain[position].args[-1], [], runner.Runner.trace

    def racing(self, *inputs):
        traces.append(self)
        for dispatch, values in trace(self, *inputs):
            if index in values and len(traces) == 3:
                values[index][0, 0, 0, 0] += 1
            yield dispatch, values

    monkeypatch.setattr(runner.Runner, "trace", racing)
    report = wgtorch.verify(model.program, model.inputs, device=device, repeats=3)
    assert blamed(report) == (position, "plan")
    assert "race" in report.verdict
