"""The part of `wgtorch export` that `--generate` takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from wgtorch.errors import WgtorchError, require
from wgtorch.stages import report_stage

if TYPE_CHECKING:
    from wgtorch.exporter.sources.loaded_model import LoadedModel


def exported_generator(loaded: LoadedModel, prompts: Sequence[Any], **options: Any) -> Any:
    import transformers

    from wgtorch.exporter.generation.exporting import export_generator

    require(not loaded.networks, "this model writes no text: leave out --generate")
    tokenizer = None
    if name := getattr(loaded.module, "name_or_path", ""):
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        except (OSError, TypeError, ValueError) as error:
            raise WgtorchError(f"cannot load the tokenizer of {name}: {error}") from error
    return export_generator(
        loaded.module,
        tokenizer=tokenizer,
        calibration=prompts or None,
        metadata=loaded.metadata,
        progress=report_stage,
        **options,
    )
