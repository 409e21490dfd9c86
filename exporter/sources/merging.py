"""A `PeftModel` merged into a copy, which shares the weights that no adapter changes."""

from __future__ import annotations

import copy
import logging
import sys
from typing import Any

import torch

from wgtorch.errors import WgtorchError, refusing, require


def merged(model: Any) -> Any:
    """Its base model, in float32. Any other model is returned as it is."""
    return _twin(model)[1] if _is_tuned(model) else model


def merged_if_it_can_be(model: Any) -> Any:
    """It is called as before, and its layers keep their paths.

    An adapter that is left apart gives the same answer, in more dispatches. Merging in half
    precision would round some of it away.
    """
    if not _is_tuned(model) or any(each.dtype != torch.float32 for each in model.parameters()):
        return model
    try:
        return _twin(model)[0]
    except WgtorchError as error:
        logging.getLogger("wgtorch").info("Its adapter is exported as it is: %s", error)
        return model


def _is_tuned(model: Any) -> bool:
    peft = sys.modules.get("peft")
    return peft is not None and isinstance(model, peft.PeftModel | peft.PeftMixedModel)


def _twin(model: Any) -> tuple[Any, Any]:
    """The copy, and the base model within it."""
    kinds = [each for each in model.peft_config.values() if each.is_prompt_learning]
    require(
        not kinds,
        f"{kinds and type(kinds[0]).__name__} adds learned tokens to the prompt, which cannot be "
        "merged into the weights: only adapters such as LoRA can",
    )
    peft = sys.modules["peft"]
    tuned = peft.tuners.tuners_utils.BaseTunerLayer
    shared: dict[int, Any] = {id(p): torch.nn.Parameter(p.data, False) for p in model.parameters()}
    # A tied adapter's arguments hold results of autograd, which cannot be copied.
    given = (vars(each).get("kwargs") for each in model.modules() if isinstance(each, tuned))
    twin = copy.deepcopy(model, shared | {id(each): each for each in given})
    layers = [layer for layer in twin.modules() if isinstance(layer, tuned)]
    for part in (part for layer in layers for part in layer.modules()):
        # This also parts an adapted embedding from the output layer that is tied to it.
        for name, weight in list(part.named_parameters(recurse=False)):
            setattr(part, name, torch.nn.Parameter(weight.data.clone(), False))
    with refusing(lambda error: f"the adapter cannot be merged into the weights: {error}"):
        if layers and all(layer.disable_adapters for layer in layers):
            for layer in (layer for layer in layers if layer.merged):
                layer.unmerge()
            base = twin.float().unload()
        else:
            base = twin.float().merge_and_unload(safe_merge=True)
    if isinstance(twin, peft.PeftModelForCausalLM):  # As its generate() does.
        base.generation_config = twin.generation_config
    return twin, base
