"""A diffusers pipeline as the networks of a Model, and the connections between them."""

from __future__ import annotations

import importlib
import inspect
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch

from wgtorch.errors import require
from wgtorch.exporter.fx.patches import quietly
from wgtorch.exporter.shapes.declaring import Axis, Declared
from wgtorch.exporter.sources.hugging_face.diffusion import networks
from wgtorch.exporter.sources.hugging_face.diffusion.schedules import MOST_STEPS, schedules_of
from wgtorch.exporter.sources.hugging_face.text import tokenizer_settings
from wgtorch.exporter.sources.loaded_model import Checkpoint, LoadedModel, noise
from wgtorch.exporter.sources.processors import sharp_picture
from wgtorch.exporter.sources.weights import some_of
from wgtorch.program.messages import brief, located
from wgtorch.tasks.diffusion import CARRIED, Diffusion

_PIPELINES = (
    "StableDiffusionPipeline",
    "StableDiffusionXLPipeline",
    "StableDiffusion3Pipeline",
    "LatentConsistencyModelPipeline",
)
_SUFFIXES = ("", "_2", "_3")
_NETWORKS = ("unet", "transformer", "vae", "safety_checker")
_LIBRARIES = {
    "diffusers": "diffusers",
    "transformers": "transformers",
    "stable_diffusion": "diffusers.pipelines.stable_diffusion",
}


def load(name: str, index: Mapping[str, Any]) -> LoadedModel:
    """`index` is its model_index.json."""
    kind = index.get("_class_name")
    require(
        kind in _PIPELINES,
        f"hf:{name} is diffusers' {brief(kind)}, and hf: follows only {', '.join(_PIPELINES)}. "
        "Export each of its networks from Python",
    )
    with located(f"hf:{name}"), torch.no_grad():
        require(index.keys() & {"unet", "transformer"}, "its model_index.json lists no denoiser")
        parts = {key: None for key, entry in index.items() if entry == [None, None]}
        for key in (*_NETWORKS, *(f"text_encoder{suffix}" for suffix in _SUFFIXES)):
            if key in index and key not in parts:
                parts[key] = _network(name, key, *index[key])
        with quietly():  # It would print the whole of a safety checker that it is handed.
            pipeline = getattr(diffusers, str(kind)).from_pretrained(name, **parts)
        return _described(pipeline, name)


def _network(name: str, key: str, library: str, kind: str) -> Any:
    """A pipeline would draw missing weights at random, and only log that."""
    home = importlib.import_module(_LIBRARIES[library]) if library in _LIBRARIES else None
    found: Any = getattr(home, kind, None)
    require(found, f"its {key} is a {library}.{kind}, which needs the checkpoint's own code")
    options = _stored_as(Path(name, key)) if Path(name).is_dir() else {}
    module, report = found.from_pretrained(name, subfolder=key, output_loading_info=True, **options)
    missing = report["missing_keys"]
    require(not missing, f"its {key} lacks weights: {some_of(missing) if missing else ''}")
    return module.float().eval()


def _stored_as(folder: Path) -> dict[str, Any]:
    """A folder often holds only a variant of the weights, such as model.fp16.safetensors."""
    files = [*folder.glob("*model*.safetensors"), *folder.glob("*model*.bin")]
    require(files, f"its model_index.json lists a {folder.name}, and {folder} has no weights")
    named = {file: re.sub(r"-\d+-of-\d+", "", file.stem).partition(".")[2] for file in files}
    variant, *others = variants = sorted({*named.values()})
    problem = f"its {folder.name} has the variants {' and '.join(variants)} of its weights"
    require(not (variant and others), f"{problem}: keep one")
    safe = any(file.suffix == ".safetensors" for file in files if named[file] == variant)
    return {"variant": variant or None, "use_safetensors": safe}


def _described(pipeline: Any, name: str) -> LoadedModel:
    pipeline.set_progress_bar_config(disable=True)
    pipeline.watermark = None  # SDXL adds one wherever a certain package happens to be installed.
    denoiser = "transformer" if hasattr(pipeline, "transformer") else "unet"
    model = getattr(pipeline, denoiser)
    height, width = np.broadcast_to(model.config.sample_size, 2).tolist()
    shape = (1, model.config.in_channels, height, width)
    sides = (height * pipeline.vae_scale_factor, width * pipeline.vae_scale_factor)
    plain = (
        shape[1] == pipeline.vae.config.latent_channels == (model.config.out_channels or shape[1])
    )
    require(plain, f"its {denoiser} reads more than latents, as one for inpainting does")
    text, ids, tokenizers = _text(pipeline)
    with quietly():  # Some schedulers log their advice for each number of steps.
        table, evaluations = schedules_of(pipeline.scheduler, MOST_STEPS, **_shift(pipeline, shape))
    decoder, guided = networks.Decoder(pipeline), networks.Denoiser(pipeline, model, sides)
    step = networks.Step(table, decoder.colours(shape))

    # Each network's examples are what those before it give.
    loaded: dict[str, LoadedModel] = {}
    tensors: dict[str, torch.Tensor] = {}
    connections: dict[str, str] = {}

    def add(key: str, module: Any, own: Mapping[str, Any], sources: Mapping[str, str]) -> None:
        given = {**own, **{port: tensors[source] for port, source in sources.items()}}
        loaded[key] = LoadedModel(module.eval(), kwargs={k: v.clone() for k, v in given.items()})
        connections.update({f"{key}.{port}": source for port, source in sources.items()})
        tensors.update({f"{key}.{port}": each for port, each in module(**given).items()})

    add("text_encoder", text, {"kept": torch.ones(2), **ids}, {})
    encoded = {source.partition(".")[2]: source for source in tensors}
    place = {"seed": torch.tensor([1, 2, 3]), "row": torch.tensor([0])}
    add("start", networks.Start(table), place | {"noise": noise(*shape), "given": place["row"]}, {})
    carried = {port: f"start.{port}" for port in CARRIED}
    sources = {port: carried[port] for port in ("sample", "timestep")}
    asked = {"prompt": torch.tensor([1]), "guidance": torch.tensor([2.0])}
    add(denoiser, guided, asked, sources | {"earlier": "start.prediction"} | encoded)
    sources = {port: carried[port] for port in ("latents", "history")}
    add("step", step, place, sources | {"prediction": f"{denoiser}.prediction"})
    add("vae_decoder", decoder, {}, {"latents": "step.next_latents"})
    # Its sides vary, so that a device with no room for the whole picture can decode tiles.
    norms = (
        each for each in pipeline.vae.decoder.modules() if isinstance(each, torch.nn.GroupNorm)
    )
    least = 1 + any(each.num_groups == each.num_channels for each in norms)  # A group needs two.
    axes = Declared({("latents", 2): Axis("latent_height", least, height)})
    axes["latents", 3] = Axis("latent_width", 1, width)
    loaded["vae_decoder"] = replace(loaded["vae_decoder"], default_axes=lambda *_: axes)
    if checks := getattr(pipeline, "safety_checker", None) is not None:
        add("safety_checker", _checker(pipeline, sides), {}, {"picture": "vae_decoder.picture"})

    defaults = inspect.signature(pipeline.__call__).parameters
    metadata = Diffusion(
        tokenizer=tokenizers[0]["tokenizer"],
        more_tokenizers=tuple(each["tokenizer"] for each in tokenizers[1:]),
        pad_tokens=tuple(each["pad_token"] for each in tokenizers),
        evaluations=evaluations,
        denoiser=denoiser,  # type: ignore[arg-type]
        steps=defaults["num_inference_steps"].default,
        guidance=defaults["guidance_scale"].default,
        distilled=guided.guidance is not None,
        zeros_for_no_negative=bool(pipeline.config.get("force_zeros_for_empty_prompt")),
        safety_checker=checks,
    ).as_metadata()
    # A scheduler's weights nearly cancel, and these modules hold angles of thousands of radians.
    angles = [n for n, _ in guided.named_modules() if n.endswith(".time_proj") or n == "guidance"]
    metadata["keep_float32"] = ["start", "step", *(f"{denoiser}.{path}" for path in angles)]
    return LoadedModel(
        pipeline,
        metadata=metadata,
        checkpoint=Checkpoint("diffusers", name, "text", metadata),
        refusal=f"hf:{name} is several networks, which make their own inputs",
        networks=loaded,
        connections=connections,
    )


def _shift(pipeline: Any, shape: tuple[int, ...]) -> dict[str, float]:
    """With dynamic shifting, SD3's pipeline shifts the schedule by the picture's size."""
    config = pipeline.scheduler.config
    if not (hasattr(pipeline, "transformer") and config.get("use_dynamic_shifting")):
        return {}
    from diffusers.pipelines.stable_diffusion_3.pipeline_stable_diffusion_3 import calculate_shift

    rows, columns = (side // pipeline.transformer.config.patch_size for side in shape[2:])
    line = {"base_image_seq_len": 256, "max_image_seq_len": 4096, "base_shift": 0.5}
    ends = (config.get(key, default) for key, default in (line | {"max_shift": 1.16}).items())
    return {"mu": calculate_shift(rows * columns, *ends)}


def _text(pipeline: Any) -> tuple[Any, dict[str, torch.Tensor], list[dict[str, Any]]]:
    """The module, its example ids, and the settings of the tokenizer for each."""
    encoders, ids, settings = [], {}, []
    require(pipeline.text_encoder is not None, "it has no text_encoder, as a refiner has none")
    for suffix in _SUFFIXES:
        if (encoder := getattr(pipeline, f"text_encoder{suffix}", None)) is None:
            continue
        masked = getattr(encoder.config, "use_attention_mask", False)
        require(not masked, f"its text_encoder{suffix} takes an attention mask")
        tokenizer = getattr(pipeline, f"tokenizer{suffix}")
        require(tokenizer is not None, f"it has no tokenizer{suffix}")
        settings.append(tokenizer_settings(tokenizer))
        require(settings[-1], f"its tokenizer{suffix} is not built on the tokenizers library")
        _require_single_vectors(pipeline, tokenizer)
        length = networks.T5_TOKENS if suffix == "_3" else tokenizer.model_max_length
        longest = getattr(encoder.config, "max_position_embeddings", length)
        require(length <= longest, f"its tokenizer{suffix} needs a model_max_length of {longest}")
        options = {"padding": "max_length", "truncation": True, "return_tensors": "pt"}
        ids[f"input_ids{suffix}"] = tokenizer(["", "a fox"], max_length=length, **options).input_ids
        encoders.append(encoder)
    return networks.TextEncoder(pipeline, encoders), ids, settings


def _require_single_vectors(pipeline: Any, tokenizer: Any) -> None:
    """For a textual inversion of several vectors, diffusers rewrites the prompt."""
    added = tokenizer.added_tokens_encoder if hasattr(pipeline, "maybe_convert_prompt") else ()
    for word in added:
        require(
            f"{word}_1" not in added,
            f"its textual inversion {brief(word)} has several vectors, and hf: follows only those "
            "of one. Save the pipeline without it",
        )


def _checker(pipeline: Any, sides: tuple[int, int]) -> networks.SafetyChecker:
    """A picture that passes says little about the check, so what it sees is compared here."""
    checker = networks.SafetyChecker(pipeline.safety_checker, pipeline.feature_extractor, sides)
    picture = sharp_picture(*sides[::-1])
    theirs = pipeline.feature_extractor(picture, return_tensors="pt").pixel_values
    ours = checker.prepared(torch.tensor(np.array(picture)) / 255)
    same = ours.shape == theirs.shape and ((ours - theirs) * checker.std).abs().max() < 2.5 / 255
    require(same, "its feature_extractor does more than resize, crop and normalise")
    return checker
