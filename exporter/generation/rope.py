"""RoPE whose frequencies depend on the length of the text, as a function of a step's inputs.

transformers changes such a module's buffers as it runs, by the last position that it is shown.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from wgtorch.errors import require


@dataclass(frozen=True)
class _Rotary:
    """One set of frequencies. A module has one, or one for each type of layer."""

    module: Any
    layer_type: str | None
    switch: int | None

    def name(self, buffer: str) -> str:
        return f"{self.layer_type}_{buffer}" if self.layer_type else buffer


class Rope(torch.nn.Module):
    """Dynamic RoPE keeps its first frequencies, as it does up to the model's limit.

    LongRoPE takes its long factors past `switch` tokens, which is None if the context ends first.
    """

    def __init__(self, model: Any, context: int) -> None:
        super().__init__()
        self._rotaries = list(_rotaries(model, context))
        switches = {each.switch for each in self._rotaries if each.switch}
        require(
            len(switches) <= (not model.config.is_encoder_decoder),
            f"{type(model).__name__} switches its RoPE factors in a way that a generator cannot "
            f"follow. Export it with a context of at most {min(switches, default=0):,}.",
        )
        self.switch = min(switches, default=None)
        for number, each in enumerate(self._rotaries):
            if each.switch:
                self.register_buffer(f"long_{number}", _long_frequencies(each, model.device))

    @contextlib.contextmanager
    def at(self, length: torch.Tensor | None) -> Iterator[None]:
        """Within it, the model rotates as for a text of this length, and changes nothing."""
        before = [(each.module, dict(vars(each.module))) for each in self._rotaries]
        try:
            for number, each in enumerate(self._rotaries):
                own, kind = vars(each.module), each.module.rope_type
                frequencies = getattr(each.module, each.name("original_inv_freq"))
                if each.switch and length is not None:
                    long = getattr(self, f"long_{number}")
                    frequencies = torch.where(length > each.switch, long, frequencies)
                own[each.name("inv_freq")] = frequencies
                own["rope_type"] = (
                    kind | {each.layer_type: "default"} if each.layer_type else "default"
                )
            yield
        finally:
            for module, attributes in before:
                vars(module).clear()
                vars(module).update(attributes)


def _rotaries(model: Any, context: int) -> Iterator[_Rotary]:
    for module in model.modules():
        kinds = getattr(module, "rope_type", None)
        for layer_type, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
            rotary = _Rotary(module, layer_type, None)
            if not hasattr(module, rotary.name("original_inv_freq")):
                continue
            if kind == "longrope":
                stated = module.config.rope_parameters
                switch = stated.get(layer_type, stated)["original_max_position_embeddings"]
                yield _Rotary(module, layer_type, switch) if switch < context else rotary
            elif "dynamic" in str(kind):
                yield rotary


def _long_frequencies(rotary: _Rotary, device: torch.device) -> torch.Tensor:
    probe, layer_type = copy.deepcopy(rotary.module), [rotary.layer_type] * bool(rotary.layer_type)
    probe(
        torch.zeros(1, device=device), torch.tensor([[rotary.switch]], device=device), *layer_type
    )
    frequencies: torch.Tensor = getattr(probe, rotary.name("inv_freq"))
    return frequencies
