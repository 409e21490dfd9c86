"""Whose fault a failure is, which sizes it concerns, and what export patches meanwhile."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import wgtorch
from tests.exporter.support import Holder
from wgtorch import WgtorchError
from wgtorch.exporter import pipeline
from wgtorch.exporter.fx import patches
from wgtorch.exporter.fx.refusals import ExportError
from wgtorch.exporter.shapes.declaring import Axis, Declared
from wgtorch.exporter.shapes.defaults import varying_what_can
from wgtorch.program import inference


class PlantedError(Exception):
    pass


def planted(*args, **kwargs):
    raise PlantedError


def model(x):
    """It is traced, folds a constant, and needs a rule of ours to be lowered."""
    return torch.histc(x * torch.arange(4.0).sin(), 4, -1, 1)


@pytest.mark.parametrize(
    "target",
    [
        "trace.tracing.with_assignments_recorded",
        "trace.eager._only_reads",
        "rewrite.aten_graph.read_weights_in_place",
        "rewrite.decomposition._primitives",
        "fx.constant_folding.evaluate",
        "check.agreement.differences",
        "check.agreement._non_finite",
    ],
)
def test_a_bug_of_ours_is_no_refusal_and_no_warning(monkeypatch, target):
    monkeypatch.setattr(f"wgtorch.exporter.{target}", planted)
    with pytest.raises(PlantedError):
        wgtorch.export(model, torch.randn(4))


def test_a_bug_in_an_operator_of_ours_is_no_refusal(monkeypatch):
    monkeypatch.setattr("wgtorch.ops.core.registry.Operator.infer", planted)
    inference._solve.cache_clear()
    with pytest.raises(PlantedError):
        wgtorch.export(lambda x: x.sin(), torch.randn(4))


@pytest.mark.parametrize(
    "function", [planted, torch.det, lambda x: x @ x[:3], lambda x: F.linear(x, torch.ones(2, 3))]
)
def test_a_failure_of_the_model_is_a_refusal(function):
    with pytest.raises(WgtorchError, match="Check that the module runs on these example inputs"):
        wgtorch.export(function, torch.randn(4))


def _holding(weight, use):
    return Holder(lambda self, x: use(self.weight, x), weight=weight)


UNUSUAL = {
    "a sparse result": lambda: lambda x: x.to_sparse(),
    "a quantised result": lambda: lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
    "a nested result": lambda: lambda x: torch.nested.as_nested_tensor([x, x[:1]]),
    "a sparse weight": lambda: _holding(torch.eye(4).to_sparse(), torch.mm),
    "a meta weight": lambda: _holding(torch.eye(4, device="meta"), lambda w, x: w * 2),
    "uint16": lambda: lambda x: x.to(torch.uint16),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", UNUSUAL)
def test_an_unusual_tensor_is_refused_and_is_no_bug(name):
    with pytest.raises(WgtorchError):
        wgtorch.export(UNUSUAL[name](), torch.ones(4, 4))


def defaults(*names):
    axes = {n: Axis(name, 1, 9, fitted=True, optional=True) for n, name in enumerate(names)}
    return Declared({("x", n): axis for n, axis in axes.items()})


@pytest.mark.parametrize(("named", "most"), [(True, 4), (False, 12)])
def test_sizes_that_cannot_vary_are_found_in_linear_time(named, most):
    tried = []

    def export(axes):
        tried.append(varying := "".join(axis.name for axis in axes.values()))
        for name in sorted({*varying} & {*"cfh"})[:1]:
            raise ExportError(f"{name} fails", sizes=[name] if named else None)
        return varying

    with pytest.warns(UserWarning, match="is fixed at the example's") as caught:
        assert varying_what_can(defaults(*"abcdefghij"), export) == "abdegij"
    assert [str(each.message)[-7:] for each in caught] == ["c fails", "f fails", "h fails"]
    assert len(tried) <= most + 2 * named


@pytest.mark.parametrize(
    "function",
    [lambda x: x.nonzero(), lambda x: torch.special.airy_ai(x), lambda x: F.dropout(x, 0.5)],
)
def test_a_failure_that_no_size_causes_is_not_tried_again(monkeypatch, function):
    attempts, lowered = [], pipeline.lowered
    monkeypatch.setattr(pipeline, "lowered", lambda *args: attempts.append(1) or lowered(*args))
    with pytest.raises(WgtorchError):
        wgtorch.export(function, torch.ones(2, 5), dynamic_shapes=defaults("batch", "length"))
    assert len(attempts) == 1


def test_an_operator_that_only_a_fixed_size_folds_away_fixes_that_size():
    def function(x):
        return x + torch.special.airy_ai(torch.ones_like(x[0]))

    with pytest.warns(UserWarning, match="(?s)'length' is fixed at the example's.*airy_ai"):
        program = wgtorch.export(
            function, torch.ones(2, 5), dynamic_shapes=defaults("batch", "length")
        )
    assert list(program.sizes) == ["batch"]


def test_a_range_is_settled_by_running_the_module_even_without_the_check(matches):
    def function(x):
        return x[:4] * 2

    sizes = [{0: Dim("n", min=1, max=9)}]
    program = wgtorch.export(function, torch.ones(6), dynamic_shapes=sizes, check=False)
    matches(program, function, torch.randn(2))


def test_a_patch_whose_target_has_moved_fails_loudly(monkeypatch):
    import transformers

    module = nn.ReLU()
    module.config = transformers.PreTrainedConfig()
    with patches.transformers_implementation(module, "experts", "batched_mm"):
        assert module.config._experts_implementation == "batched_mm"
    assert module.config._experts_implementation is None
    del module.config._experts_implementation_internal
    with pytest.raises(AttributeError, match="_experts_implementation_internal"):
        wgtorch.export(module, torch.ones(2))
    monkeypatch.delattr(torch.distributions.Distribution, "_validate_args")
    with pytest.raises(AttributeError, match="_validate_args"):
        wgtorch.export(nn.ReLU(), torch.ones(2))
