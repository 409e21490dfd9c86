"""Ways in which a program may surprise its user, which no comparison with the module shows."""

from __future__ import annotations

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from wgtorch.exporter.fx.internals import pytree
from wgtorch.exporter.fx.provenance import Place


@contextlib.contextmanager
def padding_noted(root: torch.nn.Module, warnings: list[str]) -> Iterator[None]:
    """Note the first `nn.TransformerEncoder` that would skip padded positions in eager torch."""
    found: list[str] = []

    def note(path: str, encoder: Any, args: Any, kwargs: Any) -> None:
        forward = inspect.signature(torch.nn.TransformerEncoder.forward)
        given = {**dict(zip(list(forward.parameters)[1:], args, strict=False)), **kwargs}
        padded = given.get("src_key_padding_mask") is not None and given.get("mask") is None
        if padded and getattr(given.get("src"), "ndim", 0) == 3:
            found.append(path)

    with contextlib.ExitStack() as hooks:
        for path, module in root.named_modules():
            nests = getattr(module, "use_nested_tensor", False) and not module.training
            if isinstance(module, torch.nn.TransformerEncoder) and nests:
                hook = partial(note, path)
                hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        yield
    if found and torch.backends.mha.get_fastpath_enabled():
        warnings.append(
            f"{Place(found[0])} is an nn.TransformerEncoder with a padding mask. Under no_grad, "
            "torch's fast path gives zeros at padded positions. The program computes them, as "
            "torch does with gradients on, and the other positions are the same. Mask the result, "
            "and pass enable_nested_tensor=False to make the two agree."
        )


def merged_inputs(program: ExportedProgram) -> list[str]:
    """torch.export takes one tensor given twice for a single input, and leaves the other unread."""
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    specs = program.graph_signature.input_specs
    names = [spec.arg.name for spec in specs if spec.kind == InputKind.USER_INPUT]
    twins = defaultdict(list)
    for name, example in zip(names, pytree.tree_leaves(program.example_inputs), strict=False):
        if isinstance(example, torch.Tensor):
            twins[id(example)].append(name)
    hazards = []
    for group in twins.values():
        unread = [name for name in group if not nodes[name].users]
        if 0 < len(unread) < len(group):
            hazards.append(
                f"the model was exported with the same tensor for the inputs {_quoted(group)}, so "
                f"its graph never reads {_quoted(unread)}, and the program ignores it too. Run "
                "torch.export again with a separate tensor for each input, or export the module."
            )
    return hazards


def _quoted(names: list[str]) -> str:
    return " and ".join(f"'{name}'" for name in names)
