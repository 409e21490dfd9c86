"""Models that also take pictures or sound, where a generator cannot give them any."""

from __future__ import annotations

import inspect
import re
import warnings
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from wgtorch.errors import require

_OTHER_MEDIA = re.compile(
    r"(image_)?pixel_values|image_patches|input_features|input_values|audio_(input|values)"
)
"""How the arguments begin by which a model takes them."""


def account_for_other_media(model: Any, *, followed: bool, wanted: bool) -> None:
    """One that transformers also offers as a language model takes text only. Others are refused.

    It is of a family whose pictures are `followed`, given its processor. A caller who gave a
    processor has `wanted` them.
    """
    read = model.main_input_name if model.config.is_encoder_decoder else None
    names = inspect.signature(model.forward).parameters
    unread = [name for name in names if _OTHER_MEDIA.match(name) and name != read]
    if not unread:
        return
    media = dict.fromkeys("pictures" if re.search("pixel|image", n) else "sound" for n in unread)
    kind = "a vision" if "pictures" in media else "an audio"
    problem = f"{type(model).__name__} is {kind}-language model, and " + (
        "its processor is not at hand (give processor=)"
        if followed
        else f"a generator cannot give it {' or '.join(media)}"
    )
    writes = not read and model.config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    require(writes, f"{problem}. For text alone, export its language model by itself.")
    require(not wanted, f"{problem}. For text alone, give its tokenizer and no processor.")
    warnings.warn(f"{problem}, so this program takes text only", stacklevel=4)
