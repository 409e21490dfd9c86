"""Two of CPython's costs that tracing, compiling and importing torch meet all the time."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def with_deep_stack(function: _Function) -> _Function:
    """Its frame is so large that the memory which Python maps for it holds all deeper ones too.

    Otherwise frames come in pieces of 16 KB, each unmapped as soon as it is empty. A trace is
    hundreds of calls deep and crosses their edges all the time, for a sixth of its time or more.
    """
    function.__code__ = function.__code__.replace(co_stacksize=2**16)
    return function


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """For work that keeps most of what it makes, which each collection would walk in vain.

    Only the caller that changes the threshold puts it back, so threads may overlap.
    """
    usual = gc.get_threshold()[0]
    changes = 0 < usual < _OBJECTS_BETWEEN_COLLECTIONS
    try:
        if changes:
            gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        yield
    finally:
        if changes:
            gc.set_threshold(usual)
