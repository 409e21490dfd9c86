"""State that a module keeps in plain attributes, where `torch.export` would freeze it unnoticed."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from wgtorch.errors import WgtorchError
from wgtorch.exporter.provenance import module_path

_BOOKKEEPING = frozenset(vars(torch.nn.Module()))


@dataclass
class Writes:
    """The attributes that a forward pass set, and those of them that held a tensor before."""

    attributes: set[str] = field(default_factory=set)
    tensors: set[str] = field(default_factory=set)


@contextlib.contextmanager
def attributes_restored(root: torch.nn.Module, writes: Writes) -> Iterator[None]:
    """Note and undo what is stored on a module and its children."""
    saved = []
    for path, module in root.named_modules():
        own = {key: value for key, value in vars(module).items() if key not in _BOOKKEEPING}
        contents = {k: copy.copy(v) for k, v in own.items() if type(v) in (list, dict, set)}
        saved.append((path, module, own, contents, set(module._buffers)))
    try:
        yield
    finally:
        for path, module, own, contents, buffers in saved:
            attributes = vars(module)
            for key in attributes.keys() - _BOOKKEEPING:
                if key not in own or attributes[key] is not own[key]:
                    writes.attributes.add(f"{path}.{key}")
                    if isinstance(own.get(key), torch.Tensor):
                        writes.tensors.add(f"{path}.{key}")
                    del attributes[key]
            attributes.update(own)
            for key in module._buffers.keys() - buffers:
                del module._buffers[key]
            for key, items in contents.items():
                if _identities(own[key]) != _identities(items):
                    writes.attributes.add(f"{path}.{key}")
                    own[key].clear()
                    (own[key].extend if isinstance(items, list) else own[key].update)(items)


def refuse_if_remembering(
    root: torch.nn.Module, run: Callable[[], Sequence[torch.Tensor]], writes: Writes
) -> None:
    """Tell a hidden state from a cache or a probe: only a state changes the second answer."""
    if not writes.attributes:
        return
    answers = []
    with attributes_restored(root, Writes()), torch.no_grad():
        for _ in range(2):
            with torch.random.fork_rng(devices=[]):
                answers.append([tensor.clone() for tensor in run()])
    try:
        torch.testing.assert_close(answers[0], answers[1], equal_nan=True)
    except AssertionError:
        raise state_refusal(sorted(writes.attributes)) from None


def state_refusal(attributes: Sequence[str]) -> WgtorchError:
    names = [f"'{module_path(name)}'" for name in attributes]
    return WgtorchError(
        f"the module mutates its own state ({', '.join(names[:5])}{', ...' if names[5:] else ''}), "
        "and a program keeps none between runs. Take the state as an input and return its new "
        "value as an output. If the module does this only in training, call module.eval()."
    )


def _identities(container: list[object] | dict[object, object] | set[object]) -> list[int]:
    items = container.values() if isinstance(container, dict) else container
    return sorted(map(id, items)) if isinstance(container, set) else list(map(id, items))
