"""Where the rules are registered."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}
"""By the operator's name, as it may be of a library that is not imported."""


def rule(*names: str) -> Callable[[_Function], _Function]:
    """The function takes the operator's arguments, and may decline with `NotImplemented`.

    It gives None for a result that it leaves out, so that a model which reads that is refused.
    """

    def register(function: _Function) -> _Function:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register
