"""transformers draws the weights that a checkpoint lacks at random. None may reach a program."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from wgtorch.errors import require
from wgtorch.exporter.sources.weights import some_of


class _Reads(TorchFunctionMode):
    """Notes the tensors that something is computed from."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, int | torch.Size | torch.dtype | torch.device):
            for each in (*args, *(kwargs or {}).values()):
                self.ids.update(map(id, each if isinstance(each, list | tuple) else [each]))
        return result


def require_weights(
    module: Any, name: str, missing: Collection[str], examples: Mapping[str, Any] | None
) -> None:
    """Refuse a model that reads a missing weight. The others are removed, so that none can be."""
    # Any other buffer is computed from the configuration.
    drawn = dict(module.named_parameters(remove_duplicate=False))
    drawn |= {key: each for key, each in module.named_buffers() if ".running_" in key}
    missing = [key for key in missing if key in drawn]
    # A pooler makes a second output, which no decoder reads.
    encodes = type(module).__name__ == "VisionEncoderDecoderModel"
    owner, pooler = (module.encoder, "encoder.pooler.") if encodes else (module, "pooler.")
    optional = "add_pooling_layer" in inspect.signature(type(owner)).parameters
    if optional and any(key.startswith(pooler) for key in missing):
        owner.pooler, missing = None, [key for key in missing if not key.startswith(pooler)]
    read = missing
    if missing and examples:
        with torch.no_grad(), _Reads() as reads:
            module(**examples)
        # An expert that these examples pass by is read for others.
        read = [key for key in missing if id(drawn[key]) in reads.ids or "expert" in key]
    require(
        not read,
        f"hf:{name} lacks {len(read)} of the weights of {type(module).__name__} "
        f"({some_of(read)}), which would be drawn at random. Check `architectures` in its "
        "config.json, or give them with --weights",
    )
    for key in missing:
        path, _, attribute = key.rpartition(".")
        setattr(module.get_submodule(path), attribute, None)
