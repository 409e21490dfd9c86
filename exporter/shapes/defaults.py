"""The sizes that a transformers model gets unasked, and doing without those that it cannot have."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import torch

from wgtorch.exporter.fx.refusals import ExportError
from wgtorch.exporter.shapes.declaring import Axis, Declared

BATCH = 32
TOKENS = 2048
"""For a model that takes more. One that states no limit gets `UNSTATED_TOKENS`."""
UNSTATED_TOKENS = 512
SAMPLES = 30 * 16_000
FRAMES = 3000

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


def token_limit(module: Any) -> int:
    """The longest text that a program takes unasked."""
    return min(stated_token_limit(module) or UNSTATED_TOKENS, TOKENS)


def stated_token_limit(module: Any) -> int | None:
    """A table of positions is indexed by data, so no trace shows its end."""
    config = module.config.get_text_config()
    names = ("max_target_positions", "max_position_embeddings", "n_positions", "max_seq_len")
    stated = (getattr(config, name, None) or 0 for name in names)
    limits: list[int] = [count for count in stated if count > 0][:1]
    for path, table in module.named_modules():
        # RoBERTa and its kin count positions from just past the padding's.
        if path.endswith("position_embeddings") and getattr(table, "padding_idx", None) is not None:
            limits.append(len(table.weight) - table.padding_idx - 1)
    return min(limits, default=None)


def varying_what_can(dynamic_shapes: Any, export: Callable[[Any], _T]) -> _T:
    """Export with as many of the default sizes as the model allows, and warn of the rest.

    The sizes that a refusal names are fixed. Where it names several, each is then tried again.
    """
    axes = dynamic_shapes.items() if isinstance(dynamic_shapes, Declared) else ()
    if not (names := dict.fromkeys(axis.name for _, axis in axes if axis.is_default)):
        return export(dynamic_shapes)

    failures: dict[frozenset[str | None], ExportError] = {}

    def without(fixed: Collection[str | None]) -> _T | ExportError:
        if frozenset(fixed) not in failures:
            try:
                return export(Declared({at: axis for at, axis in axes if axis.name not in fixed}))
            except ExportError as error:
                failures[frozenset(fixed)] = error.with_traceback(None)  # It holds a whole graph.
        return failures[frozenset(fixed)]

    fixed: set[str | None] = set()
    while isinstance(result := without(fixed), ExportError):
        suspects = {name for name in names if result.sizes is None or name in result.sizes}
        if suspects <= fixed:
            raise result
        fixed |= suspects
    for name in filter(fixed.__contains__, names):
        if isinstance(freer := without(fixed - {name}), ExportError):
            problem = f"size '{name}' is fixed at the example's, because if it varies, {freer}"
            warnings.warn(problem, stacklevel=3)
        else:
            result = freer
            fixed.remove(name)
    return result
