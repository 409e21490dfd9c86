"""Positions for a model that takes none, but counts on from the length of its cache."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from wgtorch.exporter.fx.internals import DisableTorchFunctionSubclass

_ADDITIONS = (Tensor.add, Tensor.__add__, torch.add)


def _as_plain(function: Callable[[Any, Any], Any], *, reflected: bool = False) -> Any:
    if reflected:
        return lambda past, other: function(other, int(past))
    return lambda past, other: function(int(past), other)


class Past(int):
    """A cache's length, such that `torch.arange(tokens) + past` is the tokens' own `positions`.

    In any other use it is a plain number. Export checks that the number makes no difference.
    """

    positions: Tensor
    # torch's symbolic sizes do arithmetic with `int` itself, and with no subclass.
    __add__, __radd__ = _as_plain(operator.add), _as_plain(operator.add, reflected=True)
    __sub__, __rsub__ = _as_plain(operator.sub), _as_plain(operator.sub, reflected=True)
    __lt__, __le__ = _as_plain(operator.lt), _as_plain(operator.le)
    __gt__, __ge__ = _as_plain(operator.gt), _as_plain(operator.ge)

    def __new__(cls, length: int, positions: Tensor) -> Past:
        past = super().__new__(cls, length)
        past.positions = positions
        return past

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _ADDITIONS and isinstance(args[0], Tensor) and args[0].dim() == 1:
            counts, positions = args[0], args[1].positions
            return counts - torch.arange(counts.shape[0], device=counts.device) + positions
        with DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))
