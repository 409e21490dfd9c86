"""Attention whose heads are too wide for flash attention's tiles is two products and a softmax."""

import pytest

from tests.operators.harness import Case, bools, floats
from wgtorch.ops import attention
from wgtorch.runtime.compiler.compilation import compile_program

OPERANDS = floats(2, 19, 9), floats(2, 11, 9), floats(2, 11, 5)


@pytest.fixture(autouse=True)
def narrow_limits(monkeypatch):
    monkeypatch.setattr(attention, "WIDE", 8)
    monkeypatch.setattr(attention, "MOST_SCORES", 2 * 11 * 10)


def families(case):
    return [dispatch.family for dispatch in compile_program(case.build()[0]).dispatches]


def test_queries_go_in_runs(device):
    case = Case("scaled_dot_product_attention", *OPERANDS)
    assert families(case).count("matmul") == 4
    case.check(device)


@pytest.mark.parametrize("hiding", [(bools(19, 11),), (None, 0.0, True)], ids=["mask", "causal"])
def test_hidden_keys_keep_flash_attention(hiding):
    assert "attention" in families(Case("scaled_dot_product_attention", *OPERANDS, *hiding))
