"""What `torch.export` would freeze unnoticed: state in plain attributes, and random draws."""

from __future__ import annotations

import contextlib
import copy
import pickle
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from wgtorch.errors import WgtorchError, require
from wgtorch.exporter.provenance import module_path

_BOOKKEEPING = frozenset(vars(torch.nn.Module()))

Run = Callable[[Iterable[torch.Tensor]], Sequence[torch.Tensor]]


@dataclass
class Writes:
    """The attributes that a forward pass set, and those of them that held a tensor before."""

    attributes: set[str] = field(default_factory=set)
    tensors: set[str] = field(default_factory=set)
    draws: bool = False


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


@contextlib.contextmanager
def draws_noted(writes: Writes) -> Iterator[None]:
    """Note whether numpy's or Python's global generator is used. torch's shows in the graph."""

    def states() -> bytes:
        return pickle.dumps((np.random.get_state(), random.getstate()))

    before = states()
    yield
    writes.draws |= states() != before


def refuse_if_unrepeatable(
    root: torch.nn.Module, run: Run, examples: Sequence[torch.Tensor], writes: Writes
) -> None:
    """Tell a hidden state from a cache or a probe: only a state changes a later answer.

    A running average is unmoved by the same input twice, so another input goes first as well.
    """

    def answer(*history: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        with attributes_restored(root, Writes()), torch.no_grad():
            for inputs in (*history, examples):
                with torch.random.fork_rng(devices=[]):
                    outputs = [output.clone() for output in run(map(torch.clone, inputs))]
        return outputs

    if not (writes.attributes or writes.draws):
        return
    first = answer()
    require(
        not writes.draws or _agree(answer(), first),
        "the module draws random numbers outside torch, which export would freeze. "
        "Pass the noise in as an input.",
    )
    earlier = (examples, [_another(x) for x in examples]) if writes.attributes else ()
    if not all(_agree(answer(inputs), first) for inputs in earlier):
        raise state_refusal(sorted(writes.attributes))


def _another(example: torch.Tensor) -> torch.Tensor:
    """Other values that a module can take: indices and masks only change places."""
    if not example.is_floating_point():
        return example.flatten().roll(1).reshape(example.shape)
    noise = torch.rand(example.shape, generator=torch.Generator().manual_seed(0))
    return (example + noise.to(example)) / 2


def _agree(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> bool:
    try:
        torch.testing.assert_close(first, second, equal_nan=True)
    except AssertionError:
        return False
    return True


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
