"""Fine-tunes made with peft, such as LoRA, merged into their base model."""

from __future__ import annotations

import copy
import re
import sys
import warnings
from typing import Any

import torch
import transformers

from wgtorch.errors import refusing, require
from wgtorch.exporter.sources.hugging_face.checkpoints import stored_json
from wgtorch.extras import explain_missing

_LOADERS = {
    "CAUSAL_LM": "AutoPeftModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoPeftModelForSeq2SeqLM",
    "SEQ_CLS": "AutoPeftModelForSequenceClassification",
    "TOKEN_CLS": "AutoPeftModelForTokenClassification",
    "QUESTION_ANS": "AutoPeftModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoPeftModelForFeatureExtraction",
}
_HEAD = re.compile(r"\.(score|classifier|classifier\.out_proj)\.weight$")
_PREPARATIONS = ("tokenizer_config.json", "preprocessor_config.json", "processor_config.json")


def is_adapter(name: str) -> bool:
    return bool(stored_json(name, "adapter_config.json"))


def load_adapter(name: str) -> tuple[Any, str]:
    """The merged model, and the checkpoint that has its tokenizer or processor."""
    try:
        import peft
    except ModuleNotFoundError as error:
        raise explain_missing(error) or error from None

    stated = stored_json(name, "adapter_config.json")
    base = stated.get("base_model_name_or_path")
    require(base, f"hf:{name} is an adapter that names no base model in adapter_config.json")
    own = name if stored_json(name, "config.json") else base
    loader = getattr(peft, _LOADERS.get(stated.get("task_type"), "AutoPeftModel"))
    problem = f"cannot load the adapter hf:{name} on its base model {base}"
    with refusing(lambda error: f"{problem}: {error}"), warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        config = transformers.AutoConfig.from_pretrained(own)
        model = loader.from_pretrained(name, dtype=torch.float32, **_head(name, config))
    module = merged(model.eval())
    if hasattr(module.config, "use_cache"):
        module.config.use_cache = False
    if stored_json(name, "generation_config.json"):
        module.generation_config = transformers.GenerationConfig.from_pretrained(name)
    prepares = any(stored_json(name, file) for file in _PREPARATIONS)
    module.name_or_path = name if prepares else base
    return module, module.name_or_path


def _head(name: str, config: Any) -> dict[str, Any]:
    """A classifier's labels. With no config.json of its own, only its saved head counts them."""
    from peft.utils import load_peft_weights

    weights = load_peft_weights(name, device="cpu")
    heads = [len(each) for key, each in weights.items() if _HEAD.search(key)]
    if heads and heads[-1] != config.num_labels:
        return {"num_labels": heads[-1]}
    return {"id2label": config.id2label, "problem_type": config.problem_type}


def merged(model: Any) -> Any:
    """A `PeftModel` as a plain float32 one, which shares the weights that no adapter changes.

    Any other model is returned as it is.
    """
    peft = sys.modules.get("peft")
    if peft is None or not isinstance(model, peft.PeftModel | peft.PeftMixedModel):
        return model
    kinds = [each for each in model.peft_config.values() if each.is_prompt_learning]
    require(
        not kinds,
        f"{kinds and type(kinds[0]).__name__} adds learned tokens to the prompt, which cannot be "
        "merged into the weights: only adapters such as LoRA can",
    )
    shared = {id(each): torch.nn.Parameter(each.data, False) for each in model.parameters()}
    twin, tuned = copy.deepcopy(model, shared), peft.tuners.tuners_utils.BaseTunerLayer
    layers = [layer for layer in twin.modules() if isinstance(layer, tuned)]
    for part in (part for layer in layers for part in layer.modules()):
        # This also parts an adapted embedding from the output layer that is tied to it.
        for name, weight in list(part.named_parameters(recurse=False)):
            setattr(part, name, torch.nn.Parameter(weight.data.clone(), False))
    with refusing(lambda error: f"the adapter cannot be merged into the weights: {error}"):
        if layers and all(layer.disable_adapters for layer in layers):
            return twin.float().unload()
        return twin.float().merge_and_unload(safe_merge=True)
