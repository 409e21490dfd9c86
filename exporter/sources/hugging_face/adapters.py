"""Fine-tunes made with peft, such as LoRA, merged into their base model."""

from __future__ import annotations

import re
import warnings
from typing import Any

import torch
import transformers

from wgtorch.errors import refusing, require
from wgtorch.exporter.sources.hugging_face.checkpoints import stored_json
from wgtorch.exporter.sources.merging import merged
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
