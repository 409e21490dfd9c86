"""The part of `wgtorch export` that `--generate` takes."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wgtorch.cli.array_files import holds_arrays, read_arrays
from wgtorch.cli.console import messages, plain
from wgtorch.cli.text_files import read_text
from wgtorch.errors import WgtorchError, require
from wgtorch.program.model import Program

if TYPE_CHECKING:
    from wgtorch.exporter.sources.loaded_model import LoadedModel


def exported_generator(loaded: LoadedModel, calibration: Sequence[Path], **options: Any) -> Program:
    import transformers

    from wgtorch.exporter.generation.exporting import export_generator

    tokenizer = None
    if name := getattr(loaded.module, "name_or_path", ""):
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        except (OSError, ValueError) as error:
            raise WgtorchError(f"cannot load the tokenizer of {name}: {error}") from error
    return export_generator(
        loaded.module,
        tokenizer=tokenizer,
        calibration=[prompt for path in calibration for prompt in _prompts(path)] or None,
        metadata=loaded.metadata,
        progress=lambda stage: messages.print(plain(stage, "dim")),
        **options,
    )


def _prompts(path: Path) -> list[Any]:
    """A folder stands for its files. One that holds no arrays is a text."""
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if file.is_file() and file.name[0] != ".")
        require(files, f"{path} holds no files")
        return [prompt for file in files for prompt in _prompts(file)]
    if holds_arrays(path):
        return list(read_arrays(path).values())
    text = read_text(path, "calibration")
    require(text.strip(), f"{path} is empty, so there is nothing to calibrate on")
    return [text]
