"""What a MODEL string names: Python objects, timm and Hugging Face names, and files."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch.export import ExportedProgram

from wgtorch.errors import WgtorchError, require
from wgtorch.exporter.fx.provenance import place_of_error
from wgtorch.exporter.fx.pytrees import name_inputs, substitute, user_inputs
from wgtorch.exporter.shapes.declaring import Declared, declared_by
from wgtorch.exporter.shapes.defaults import picture_axes, token_limit, transformers_axes
from wgtorch.exporter.sources.capture import is_graph, load_exported
from wgtorch.exporter.sources.task_detection import (
    picture_sides,
    timm_metadata,
    transformers_metadata,
)
from wgtorch.exporter.trace.tracing import function_of
from wgtorch.extras import explain_missing
from wgtorch.importing import import_code
from wgtorch.tasks.task import KEY as TASK

FORMS = "file.py:name, package.module:name, timm:NAME, hf:NAME, or a .pt2 or .pte file"
HUBS = ("timm:", "hf:")
_TOKENS = 128


@dataclass(frozen=True)
class LoadedModel:
    """What a MODEL string names. `module` is anything that `export` takes.

    `args` and `kwargs` are example inputs, where the model says what it takes. `metadata` is for
    `Program.metadata`. `real_examples` are inputs that its author chose, not noise of that shape.
    """

    module: Any
    args: tuple[Any, ...] | None = None
    kwargs: Mapping[str, Any] | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    real_examples: Any = None
    default_axes: Callable[[Any, Mapping[str, torch.Tensor]], Declared] | None = None
    """Given the module and its examples, the axes that vary unless the user says otherwise."""

    @property
    def is_exported(self) -> bool:
        """Whether it is a graph already, which knows its inputs' shapes."""
        return is_graph(self.module)

    def parameters(self, method: str | None = None) -> list[str]:
        """The names by which the module takes its inputs."""
        if not isinstance(self.module, torch.nn.Module):
            return []
        function = function_of(self.module, method)
        return list(inspect.signature(getattr(function, "forward", function)).parameters)

    def examples(self, method: str | None = None) -> dict[str, torch.Tensor]:
        """Its example tensors, by the names that the program's inputs will have."""
        args, kwargs = self._call
        if isinstance(self.module, ExportedProgram):
            tensors = name_inputs(lambda *_, **__: None, args, kwargs).values()
            return dict(zip(user_inputs(self.module), tensors, strict=False))
        if self.is_exported or not (args or kwargs):
            return {}
        function = function_of(self.module, method)
        return name_inputs(getattr(function, "forward", function), args, kwargs)

    def axes(self, method: str | None = None) -> Declared:
        """Those that vary unless the user says otherwise."""
        if isinstance(self.module, ExportedProgram):
            return declared_by(self.module)
        if self.default_axes is None or method not in (None, "forward"):
            return Declared()
        return self.default_axes(self.module, self.examples())

    def facts(self, method: str | None = None) -> dict[str, Any]:
        """Its metadata. Only `forward` carries out the task."""
        whole = method in (None, "forward")
        return {key: value for key, value in self.metadata.items() if whole or key != TASK}

    def given(self, arrays: Sequence[tuple[str, Any]]) -> LoadedModel:
        """With other examples. Those whose names are empty go by position."""
        # Files often hold float64 where the model has float32.
        arrays = [(n, a.astype("float32") if a.dtype == "float64" else a) for n, a in arrays]
        args, kwargs = tuple(a for n, a in arrays if not n), {n: a for n, a in arrays if n}
        model = replace(self, args=args, kwargs=kwargs, real_examples=None)
        names = list(self.examples()) if self.is_exported else []
        if len(args) <= len(names) and {*names[len(args) :]} == {*kwargs}:
            # A graph takes each input only in the way that it was given at export.
            ordered = (*args, *(kwargs[name] for name in names[len(args) :]))
            args, kwargs = substitute(self._call, iter(ordered))
            return replace(model, args=args, kwargs=kwargs)
        return model

    def holding(self, tensors: Iterable[torch.Tensor]) -> LoadedModel:
        """With these in the places of its examples, from which they were made."""
        tensors = tuple(tensors)
        args, kwargs = substitute(self._call, iter(tensors))
        real = None if self.real_examples is None else tensors
        return replace(self, args=args, kwargs=kwargs, real_examples=real)

    @property
    def _call(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        saved = self.module.example_inputs if isinstance(self.module, ExportedProgram) else None
        own = tuple(self.args or ()), dict(self.kwargs or {})
        return saved if saved and not any(own) else own


def load_model(spec: str, weights: str | os.PathLike[str] | None = None) -> LoadedModel:
    """Load a MODEL in evaluation mode, with `weights` from a safetensors file if given."""
    if spec.endswith((".pt2", ".pte")):
        require(weights is None, f"{spec} holds its own weights: leave out --weights")
        require(Path(spec).is_file(), f"{spec}: no such file")
        if spec.endswith(".pte"):
            return LoadedModel(Path(spec))
        program = load_exported(Path(spec))
        args, kwargs = program.example_inputs or ((), {})
        return LoadedModel(program, real_examples=(*args, *kwargs.values()) or None)
    require(":" in spec, f"cannot tell what {spec!r} is. A MODEL is {FORMS}.")
    require(weights is None or Path(weights).is_file(), f"{weights}: no such file")
    try:
        if spec.startswith("timm:"):
            model = _from_timm(spec.removeprefix("timm:"), pretrained=weights is None)
        elif spec.startswith("hf:"):
            model = _from_transformers(spec.removeprefix("hf:"), pretrained=weights is None)
        else:
            model = _from_python(*spec.rsplit(":", 1))
    except WgtorchError:
        raise
    except Exception as error:
        quote = "" if spec.startswith(HUBS) else place_of_error(error).quote
        at = f"\n  at {quote}" if quote else ""
        raise WgtorchError(f"cannot load {spec}: {type(error).__name__}: {error}{at}") from error
    if weights is not None:
        require(isinstance(model.module, torch.nn.Module), f"--weights needs {spec} to be a module")
        _load_weights(model.module, Path(weights))
    if isinstance(model.module, torch.nn.Module) and model.module.training:
        with contextlib.suppress(NotImplementedError):  # An exported graph's mode is fixed.
            model.module.eval()
    return model


def _from_python(where: str, name: str) -> LoadedModel:
    found: Any = import_code(where)
    for part in name.split("."):
        require(hasattr(found, part), f"{where} has nothing called {name!r}")
        found = getattr(found, part)
    if callable(found) and not isinstance(found, torch.nn.Module | ExportedProgram):
        _require_no_arguments(found, name)
        found = found()
    model = LoadedModel(found)
    if isinstance(found, tuple) and len(found) == 2:
        found, inputs = found
        if isinstance(inputs, Mapping):
            model = LoadedModel(found, kwargs=inputs, real_examples=inputs)
        else:
            args = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
            model = LoadedModel(found, args, real_examples=args)
    require(
        callable(found) or type(found).__module__.startswith("executorch."),
        f"{where}:{name} gives a {type(found).__name__}. Name a module, or a function that "
        "returns a module or (module, example inputs).",
    )
    return model


def _require_no_arguments(factory: Callable[..., Any], name: str) -> None:
    try:
        inspect.signature(factory).bind()
    except TypeError as error:
        raise WgtorchError(
            f"{name} cannot be called without arguments ({error}). "
            "Name a module, or a function of no arguments that builds one."
        ) from None


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise explain_missing(error) or error from None


def _from_timm(name: str, *, pretrained: bool) -> LoadedModel:
    timm = _library("timm")
    module = timm.create_model(name.removeprefix("timm/"), pretrained=pretrained)
    shape = timm.data.resolve_model_data_config(module)["input_size"]
    return LoadedModel(module, (_noise(1, *shape),), metadata=timm_metadata(timm, module))


def _from_transformers(name: str, *, pretrained: bool) -> LoadedModel:
    transformers = _library("transformers")
    config = transformers.AutoConfig.from_pretrained(name)
    if hasattr(config, "use_cache"):
        config.use_cache = False
    architecture = getattr(transformers, (config.architectures or [""])[0] or "AutoModel", None)
    architecture = architecture or transformers.AutoModel
    if pretrained:
        module = architecture.from_pretrained(name, config=config, dtype=torch.float32)
    else:
        module = getattr(architecture, "from_config", architecture)(config)
        if module.can_generate():
            module.generation_config = _generation_config(transformers, name)
    metadata = transformers_metadata(module, name)
    axes: Any = transformers_axes
    if edges := metadata.get("image", {}).get("edges"):
        axes = partial(picture_axes, longest=edges[1])
    is_colour = module.main_input_name == "pixel_values" and getattr(config, "num_channels", 3) == 3
    inputs = transformers_inputs(module, config, picture_sides(name) if is_colour else None)
    return LoadedModel(module, kwargs=inputs, metadata=metadata, default_axes=axes)


def _generation_config(transformers: Any, name: str) -> Any:
    read = transformers.GenerationConfig.from_pretrained
    try:
        return read(name)
    except OSError:  # Older checkpoints keep these settings with the model's.
        return read(name, config_file_name="config.json", _from_model_config=True)


def transformers_inputs(
    module: Any, config: Any, sides: Sequence[int] | None = None
) -> dict[str, torch.Tensor] | None:
    generator = torch.Generator().manual_seed(0)

    def tokens(count: int) -> torch.Tensor:
        return torch.randint(config.get_text_config().vocab_size, (1, count), generator=generator)

    match module.main_input_name:
        case "input_ids":
            count = min(_TOKENS, token_limit(module))
            inputs = {"input_ids": tokens(count), "attention_mask": torch.ones(1, count).long()}
        case "pixel_values":
            size = getattr(config, "image_size", 224)
            sides = sides or ((size, size) if isinstance(size, int) else size)
            inputs = {"pixel_values": _noise(1, getattr(config, "num_channels", 3), *sides)}
        case "input_features" if hasattr(config, "num_mel_bins"):
            frames = 2 * config.max_source_positions
            inputs = {"input_features": _noise(1, config.num_mel_bins, frames)}
        case "input_values":
            inputs = {"input_values": _noise(1, 16_000)}
        case _:
            return None
    parameters = inspect.signature(module.forward).parameters
    if "decoder_input_ids" in parameters:
        inputs["decoder_input_ids"] = tokens(min(_TOKENS // 4, token_limit(module)))
    return {name: tensor for name, tensor in inputs.items() if name in parameters}


def _noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _load_weights(module: torch.nn.Module, path: Path) -> None:
    try:
        state = safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise WgtorchError(
            f"{path} is not a readable safetensors file: {error}\n"
            "--weights takes a .safetensors file. A pickled checkpoint (.pth, .pt, .bin, .ckpt) "
            "can run code, so it is not opened. Convert a state dict that you trust with\n"
            f"  safetensors.torch.save_file(torch.load({str(path)!r}), 'weights.safetensors')"
        ) from error
    try:
        outcome = module.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise WgtorchError(f"{path} does not fit the model: {error}") from error
    # A file holds a tied weight under just one of its names.
    own = module.state_dict(keep_vars=True)
    loaded = {id(own[name]) for name in state if name in own}
    missing = [name for name in outcome.missing_keys if id(own[name]) not in loaded]
    problems = [
        f"{len(names)} {kind} ({', '.join(names[:4])}{', ...' if names[4:] else ''})"
        for kind, names in (("missing", missing), ("unexpected", outcome.unexpected_keys))
        if names
    ]
    require(not problems, f"{path} does not fit the model: {' and '.join(problems)}")
