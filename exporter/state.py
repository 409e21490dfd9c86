"""What `torch.export` would freeze unnoticed: state in plain attributes, and random draws."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from wgtorch.errors import WgtorchError, require
from wgtorch.exporter.eager import undisturbed
from wgtorch.exporter.provenance import Place, module_path
from wgtorch.exporter.snapshots import Saved, save, save_global_generators
from wgtorch.exporter.variations import rolled

_BOOKKEEPING = frozenset(vars(torch.nn.Module()))
_DRAWS = 12
"""Runs that must agree before a draw is taken not to matter. Two would miss a coin toss."""

Run = Callable[[Iterable[torch.Tensor]], Sequence[torch.Tensor]]


@dataclass
class Writes:
    """The attributes that a forward pass set, and those of them that held a tensor before."""

    attributes: set[str] = field(default_factory=set)
    tensors: set[str] = field(default_factory=set)
    draws: bool = False
    rebindings: list[Place] = field(default_factory=list)
    """Where it assigned to a tensor's `.data`."""


@contextlib.contextmanager
def attributes_restored(root: torch.nn.Module, writes: Writes) -> Iterator[None]:
    """Note and undo what is stored on a module and its children."""
    saved, seen = [], set(map(id, root.modules()))
    for path, module in root.named_modules():
        own = {key: value for key, value in vars(module).items() if key not in _BOOKKEEPING}
        contents = {key: save(value, seen) for key, value in own.items()}
        saved.append((path, module, own, contents, set(module._buffers.keys())))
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
            for key in set(module._buffers.keys()) - buffers:
                del module._buffers[key]
            for key, items in contents.items():
                if restore(items, writes):
                    writes.attributes.add(f"{path}.{key}")


def restore(saved: Iterable[Saved], writes: Writes) -> bool:
    """Undo changes and note draws. Says whether anything but a generator had changed."""
    changed = [item for item in saved if item.restore()]
    writes.draws |= any(item.is_generator for item in changed)
    return not all(item.is_generator for item in changed)


@contextlib.contextmanager
def draws_noted(writes: Writes) -> Iterator[None]:
    """Note and undo draws from numpy's and Python's global generators. torch's are in the graph."""
    saved = save_global_generators()
    try:
        yield
    finally:
        restore(saved, writes)


def refuse_if_unrepeatable(
    objects: object, run: Run, examples: Sequence[torch.Tensor], writes: Writes
) -> None:
    """Tell a hidden state from a cache or a probe: only a state changes a later answer.

    A running average is unmoved by the same input twice, so another input goes first as well.
    """

    def answers(*history: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
        results = []
        with undisturbed(objects):
            for inputs in history:
                with torch.random.fork_rng(devices=[]):
                    results.append([output.clone() for output in run(map(torch.clone, inputs))])
        return results

    if not (writes.attributes or writes.draws):
        return
    first, *later = answers(*[examples] * (_DRAWS if writes.draws else 2))
    repeats = all(_agree(answer, first) for answer in later)
    require(
        repeats or not writes.draws,
        "the module draws random numbers outside torch, which export would freeze. "
        "Pass the noise in as an input.",
    )
    others = [_another(x) for x in examples]
    if writes.attributes and not (repeats and _agree(answers(others, examples)[1], first)):
        raise state_refusal(sorted(writes.attributes))


def _another(example: torch.Tensor) -> torch.Tensor:
    """Other values that a module can take: indices and masks only change places."""
    if not example.is_floating_point():
        return rolled(example)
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
