"""Putting back the Python objects that a forward pass changes: containers, arrays, generators."""

from __future__ import annotations

import contextlib
import operator
import pickle
import random
import sys
from argparse import Namespace
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

_PLAIN = frozenset({type(None), bool, int, float, str, bytes})
_NOT_DATA = frozenset({*sys.stdlib_module_names, "torch", "numpy"}) - {"__main__", "test"}
"""Their objects (loggers, queues, operators) belong to the whole process, not to a model."""
_RECORDS = (torch.nn.Module, SimpleNamespace, Namespace, UserDict, UserList)


@dataclass(frozen=True)
class Saved:
    """`restore` puts one object back, and says whether it had changed."""

    restore: Callable[[], bool]
    is_generator: bool = False


def reachable(root: Any, seen: set[int] | None = None) -> Iterator[Any]:
    """An object and all that it holds, except those whose ids are in `seen`, which grows."""
    seen, pending = set() if seen is None else seen, [root]
    while pending:
        value = pending.pop()
        kind = type(value)
        if kind in _PLAIN or id(value) in seen:
            continue
        seen.add(id(value))
        yield value
        if issubclass(kind, dict):
            pending += dict.values(value)
        elif issubclass(kind, list | tuple | set | frozenset | deque):
            pending += value
        elif _is_record(kind):
            pending += [getattr(value, "__dict__", None), *_slots(value).values()]


def save(root: Any, seen: set[int] | None = None) -> list[Saved]:
    """Everything that can change in an object, apart from the contents of tensors."""
    return [saved for value in reachable(root, seen) if (saved := _save(value))]


def save_global_generators() -> list[Saved]:
    return [
        _generator(partial(np.random.get_state, legacy=False), np.random.set_state),
        _generator(random.getstate, random.setstate),
    ]


@contextlib.contextmanager
def restored(saved: list[Saved]) -> Iterator[None]:
    try:
        yield
    finally:
        for item in saved:
            item.restore()


def _is_record(kind: type) -> bool:
    if issubclass(kind, _RECORDS):
        return True
    foreign = str(kind.__module__).partition(".")[0] in _NOT_DATA
    return not foreign and not issubclass(kind, type | torch.Tensor | type(sys))


def _slots(record: Any) -> dict[str, Any]:
    state = object.__getstate__(record) if hasattr(type(record), "__slots__") else None
    return state[1] if isinstance(state, tuple) else {}


def _save(value: Any) -> Saved | None:
    kind = type(value)
    if issubclass(kind, dict):
        return Saved(partial(_restore_dict, value, dict(value.items())))
    if issubclass(kind, list | set | deque):
        return Saved(partial(_restore_items, value, list(value)))
    if kind is np.ndarray and value.flags.writeable:
        return Saved(partial(_restore_array, value, value.copy()))
    if issubclass(kind, np.random.Generator | np.random.BitGenerator):
        bits = getattr(value, "bit_generator", value)
        return _generator(partial(getattr, bits, "state"), partial(setattr, bits, "state"))
    if issubclass(kind, np.random.RandomState):
        return _generator(partial(value.get_state, legacy=False), value.set_state)
    if kind is random.Random:
        return _generator(value.getstate, value.setstate)
    if _is_record(kind) and (slots := _slots(value)):
        return Saved(partial(_restore_slots, value, slots))
    return None


def _generator(get_state: Callable[[], Any], set_state: Callable[[Any], None]) -> Saved:
    before = get_state()

    def restore() -> bool:
        if changed := pickle.dumps(get_state()) != pickle.dumps(before):
            set_state(before)
        return changed

    return Saved(restore, is_generator=True)


def _same(now: Any, before: Any) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _restore_dict(mapping: dict[Any, Any], before: dict[Any, Any]) -> bool:
    if _same(mapping, before) and _same(mapping.values(), before.values()):
        return False
    mapping.clear()
    for key, value in before.items():
        mapping[key] = value
    return True


def _restore_items(items: Any, before: list[Any]) -> bool:
    if _same(items, before):
        return False
    items.clear()
    (items.update if isinstance(items, set) else items.extend)(before)
    return True


def _restore_array(array: Any, before: Any) -> bool:
    if changed := array.tobytes() != before.tobytes():
        array[...] = before
    return bool(changed)


def _restore_slots(record: Any, before: dict[str, Any]) -> bool:
    now = _slots(record)
    if now.keys() == before.keys() and _same(now.values(), before.values()):
        return False
    for name in now.keys() - before.keys():
        object.__delattr__(record, name)
    for name, value in before.items():
        object.__setattr__(record, name, value)
    return True
