"""The sizes that a transformers model gets unasked, and doing without those that it cannot have."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from wgtorch.errors import WgtorchError
from wgtorch.exporter.shapes.declaring import Axis, Declared

BATCH = 32
TOKENS = 2048
"""For a model that takes more. One that states no limit gets `UNSTATED_TOKENS`."""
UNSTATED_TOKENS = 512
SAMPLES = 30 * 16_000
FRAMES = 3000
SIDE = 64
"""The least. Below it a backbone's last features are one pixel, which is traced differently."""

_T = TypeVar("_T")


def transformers_axes(module: Any, examples: Mapping[str, torch.Tensor]) -> Declared:
    """Batch and length, for text and audio. Masks and the like follow the input that they match."""
    tokens = token_limit(module)
    longest = {"input_ids": tokens, "input_values": SAMPLES, "input_features": FRAMES}
    main = examples.get(module.main_input_name)
    if module.main_input_name not in longest or main is None or main.dim() < 2:
        return Declared()

    def axis(name: str, most: int) -> Axis:
        return Axis(name, 1, most, fitted=True, optional=True)

    # Of spectrograms, some have their bins first and some their frames.
    bins = getattr(module.config, "num_mel_bins", None)
    time = 2 if main.dim() == 3 and main.shape[1] == bins else 1
    declared = Declared()
    for name, tensor in examples.items():
        if tensor.dim() < 2 or len(tensor) != len(main):
            continue
        declared[name, 0] = axis("batch", BATCH)
        if name.startswith("decoder_"):
            declared[name, 1] = axis("decoder_length", tokens)
        elif tensor is main or tensor.shape[1] == main.shape[time]:
            position = time if tensor is main else 1
            declared[name, position] = axis("length", longest[module.main_input_name])
    return declared


def picture_axes(module: Any, examples: Mapping[str, torch.Tensor], longest: int) -> Declared:
    """Height and width, for a model whose processor keeps a picture's proportions."""
    if "pixel_values" not in examples:
        return Declared()
    sides = enumerate(("height", "width"), 2)
    axes = {n: Axis(name, SIDE, longest, fitted=True, optional=True) for n, name in sides}
    return Declared({("pixel_values", n): axis for n, axis in axes.items()})


def token_limit(module: Any) -> int:
    """The longest text that a program takes unasked."""
    return min(stated_token_limit(module) or UNSTATED_TOKENS, TOKENS)


def stated_token_limit(module: Any) -> int | None:
    """A table of positions is indexed by data, so no trace shows its end."""
    config = module.config.get_text_config()
    names = ("max_target_positions", "max_position_embeddings", "n_positions")
    stated = (getattr(config, name, None) or 0 for name in names)
    limits: list[int] = [count for count in stated if count > 0][:1]
    for path, table in module.named_modules():
        # RoBERTa and its kin count positions from just past the padding's.
        if path.endswith("position_embeddings") and getattr(table, "padding_idx", None) is not None:
            limits.append(len(table.weight) - table.padding_idx - 1)
    return min(limits, default=None)


def varying_what_can(dynamic_shapes: Any, export: Callable[[Any], _T]) -> _T:
    """Export with as many of the default sizes as the model allows, and warn of the rest."""
    axes = dynamic_shapes.values() if isinstance(dynamic_shapes, Declared) else ()
    names = list(dict.fromkeys(axis.name for axis in axes if axis.is_default))
    if not names:
        return export(dynamic_shapes)
    choices = [
        fixed for count in range(len(names) + 1) for fixed in itertools.combinations(names, count)
    ]
    failures: dict[frozenset[str | None], WgtorchError] = {}
    for fixed in map(frozenset, choices):
        kept = {at: axis for at, axis in dynamic_shapes.items() if axis.name not in fixed}
        try:
            result = export(Declared(kept))
        except WgtorchError as error:
            if len(fixed) == len(names):
                raise
            failures[fixed] = error.with_traceback(None)
            continue
        for name in (name for name in names if name in fixed):
            warnings.warn(
                f"size '{name}' is fixed at the example's, because if it varies, "
                f"{failures[fixed - {name}]}",
                stacklevel=3,
            )
        break
    return result
