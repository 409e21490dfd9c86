import re
from pathlib import Path

import numpy as np
import pytest

import wgtorch
from wgtorch.ops.core.registry import OPERATORS, Operator, operator
from wgtorch.ops.core.traits import Traits
from wgtorch.program.model import Call
from wgtorch.reference.traits import traits
from wgtorch.verification.tolerance import rule_for

PAGE = Path(__file__).parents[2] / "docs" / "guides" / "custom-operators.md"


@pytest.fixture
def documented_operators():
    before = set(OPERATORS)
    section, _ = PAGE.read_text("utf-8").split("## Export a model that calls it")
    exec("\n".join(re.findall(r"```python\n(.*?)```", section, re.DOTALL)), {})
    yield
    for name in set(OPERATORS) - before:
        del OPERATORS[name]


@pytest.mark.usefixtures("documented_operators")
def test_the_documented_operators_run_fused(device):
    builder = wgtorch.Builder()
    steps = builder.call("example.difference.default", builder.input("x", (3, 7)), 2)
    program = builder.build([builder.call("example.snake.default", steps, 3)])
    x = np.random.default_rng(0).normal(size=(3, 7)).astype(np.float32)
    with wgtorch.Runner(program, device) as runner:
        (actual,) = runner.run(x)
        assert runner.dispatch_count == 1
    expected = x[:, 2:] - x[:, :-2]
    np.testing.assert_allclose(actual, expected + np.sin(3 * expected) ** 2 / 3, atol=1e-5)
    with pytest.raises(wgtorch.WgtorchError, match="longer than the lag"):
        builder.call("example.difference.default", steps, 5)


@pytest.mark.usefixtures("documented_operators")
def test_an_operator_brings_what_verify_needs(device):
    builder = wgtorch.Builder()
    program = builder.build(builder.call("example.difference.default", builder.input("x", (3, 7))))
    assert wgtorch.verify(program, device=device).ok
    rule = rule_for(program, program.chain[0])
    assert rule.absolute < 1e-30 < rule.relative


def test_an_operator_is_not_taken_for_its_namesake_in_aten(monkeypatch):
    namesake = Operator("example.view.default", OPERATORS["aten.sin.default"].parameters, None)
    monkeypatch.setitem(OPERATORS, namesake.name, namesake)
    assert traits(Call(namesake.name, ())) == Traits()
    assert traits(Call("aten.view_copy.default", ())).exact
    with pytest.raises(wgtorch.WgtorchError, match="'exakt' is not a trait"):
        operator("example.other.default", "Tensor x", traits="exakt")
