"""What `torch.export` would freeze unnoticed: state in plain attributes, and random draws."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from wgtorch.errors import WgtorchError, require
from wgtorch.exporter.fx.provenance import Place, module_path
from wgtorch.exporter.fx.snapshots import Saved, save, save_global_generators
from wgtorch.exporter.trace.eager import undisturbed
from wgtorch.exporter.trace.varied_inputs import rolled

_BOOKKEEPING = frozenset(vars(torch.nn.Module()))
_DRAWS = 12
"""Runs that must agree before a draw is taken not to matter. Two would miss a coin toss."""

Run = Callable[[Iterable[torch.Tensor]], Sequence[torch.Tensor]]
_HOOKS = [key for key in _BOOKKEEPING if key.startswith("_forward") and "hooks" in key]


@dataclass
class Writes:
    """The attributes that a forward pass set, and those of them that held a tensor before."""

    attributes: set[str] = field(default_factory=set)
    tensors: set[str] = field(default_factory=set)
    replaced: set[str] = field(default_factory=set)
    """The buffers to which it assigned another tensor of the same type."""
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
    # transformers adds hooks at their first use, and notes that in an attribute. Were only the
    # attribute put back, each run would add them again.
    tables = (vars(module)[key] for module in root.modules() for key in _HOOKS)
    hooks = [(table, dict(table)) for table in tables]
    try:
        yield
    finally:
        for table, before in hooks:
            table.clear()
            table.update(before)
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


def with_assignments_recorded(
    root: torch.nn.Module, writes: Writes, forward: Callable[[], Sequence[torch.Tensor]]
) -> tuple[torch.Tensor, ...]:
    """Run a forward pass that is being traced, and end it by copying into each replaced buffer.

    torch.export does that only for the outermost module's buffers, and loses other assignments.
    """
    before = [
        (f"{path}.{key}", tensors, key, tensor)
        for path, module in root.named_modules()
        for tensors in (module._buffers, module._parameters)
        for key, tensor in tensors.items()
    ]
    outputs, copies = forward(), []
    for name, tensors, key, old in before:
        if (new := tensors.get(key)) is old:
            continue
        tensors[key] = old
        if (
            old is None
            or new is None
            or isinstance(old, torch.nn.Parameter)
            or not _alike(old, new)
        ):
            writes.attributes.add(name)
        else:
            writes.replaced.add(name)
            copies.append((old, new.clone()))
    results = tuple(output.clone() if copies else output for output in outputs)
    for old, new in copies:
        old.copy_(new)
    return results


def _alike(old: torch.Tensor, new: torch.Tensor) -> bool:
    fixed = all(isinstance(length, int) for length in new.shape)
    same = fixed and (old.shape, old.dtype) == (new.shape, new.dtype)
    return same and not isinstance(old, torch.nn.Parameter)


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


@contextlib.contextmanager
def tensors_restored(root: torch.nn.Module, paths: Iterable[str]) -> Iterator[None]:
    """Put these buffers and parameters back, whether they are changed in place or replaced."""
    places = [(root.get_submodule(p.rpartition(".")[0]), p.rpartition(".")[2]) for p in paths]
    saved = [(tensor := getattr(*place), tensor.clone()) for place in places]
    yield
    for place, (tensor, contents) in zip(places, saved, strict=True):
        setattr(*place, tensor)
        tensor.copy_(contents)


def refuse_if_unrepeatable(
    objects: object,
    run: Run,
    examples: Sequence[torch.Tensor],
    writes: Writes,
    rewound: Callable[[], contextlib.AbstractContextManager[None]],
) -> None:
    """Tell a hidden state from a cache or a probe: only a state changes a later answer.

    A running average is unmoved by the same input twice, so another input goes first as well.
    `rewound` undoes what a run does to the state that the program does keep.
    """

    def answers(*history: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
        results = []
        with undisturbed(objects):
            for inputs in history:
                with torch.random.fork_rng(devices=[]), rewound():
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
        f"the module mutates its own state ({', '.join(names[:5])}{', ...' if names[5:] else ''}) "
        "in a way that a program cannot keep. Hold it in a tensor of fixed shape and dtype, "
        "made with register_buffer, or take it as an input and return its new value. If the "
        "module does this only in training, call module.eval()."
    )
