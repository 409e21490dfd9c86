"""Special functions that follow from those in the pointwise table."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from wgtorch.exporter.rewrite.rules.table import rule


@rule("aten.i0.default", "aten.special_modified_bessel_i0.default")
def _bessel_of_order_0(x: Tensor) -> Any:
    return torch.special.i0e(x) * x.abs().exp()


@rule("aten.special_i1.default", "aten.special_modified_bessel_i1.default")
def _bessel_of_order_1(x: Tensor) -> Any:
    return torch.special.i1e(x) * x.abs().exp()


@rule("aten.polygamma.default")
def _polygamma(n: int, x: Tensor) -> Any:
    if n == 0:
        return x.digamma()
    return (-1.0) ** (n + 1) * math.factorial(n) * torch.special.zeta(n + 1.0, x)
