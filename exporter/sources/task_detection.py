"""A model's task and the preparation of its inputs, read from its own configuration."""

from __future__ import annotations

import json
import types
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from wgtorch.errors import WgtorchError
from wgtorch.program.model import Program
from wgtorch.tasks.inputs.audio import Mel
from wgtorch.tasks.inputs.images import load_image
from wgtorch.tasks.labels import Labels
from wgtorch.tasks.task import KEY, Task, kinds
from wgtorch.tasks.transcript import Transcript

_POOLINGS = {"mean": "mean", "cls": "first", "max": "max", "lasttoken": "last"}
_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
"""By Pillow's numbers."""


def timm_metadata(timm: Any, module: Any) -> dict[str, Any]:
    settings = timm.data.resolve_model_data_config(module)
    stretched = (settings["crop_mode"], settings["crop_pct"]) == ("squash", 1)
    if settings["crop_mode"] != "center" and not stretched:
        _warn_of_other_preparation(f"timm's crop mode {settings['crop_mode']!r}")
    metadata: dict[str, Any] = {
        "image": {
            "mean": list(settings["mean"]),
            "std": list(settings["std"]),
            "crop": None if stretched else settings["crop_pct"],
            "interpolation": settings["interpolation"],
        }
    }
    if labels := module.pretrained_cfg.get("label_names"):
        metadata["labels"] = list(labels)
    elif subset := timm.data.infer_imagenet_subset(module):
        classes = timm.data.ImageNetInfo(subset)
        metadata["labels"] = [classes.index_to_description(i) for i in range(classes.num_classes())]
    return metadata | (Labels(scores="softmax").as_metadata() if module.num_classes else {})


def transformers_metadata(module: Any, name: str) -> dict[str, Any]:
    """A folder of weights alone gets no task: nothing says how its inputs are made."""
    import transformers

    config = module.config
    answer = next((a for a, k in kinds().items() if type(module).__name__.endswith(k.heads)), None)
    labels = [config.id2label[index] for index in sorted(config.id2label or {})]
    named = labels and (labels[0] != "LABEL_0" or answer in ("labels", "spans", "boxes"))
    metadata: dict[str, Any] = {"labels": labels} if named else {}
    task: dict[str, Any] | None = {"answer": answer} if answer else None
    if task and answer == "labels":
        several = config.problem_type == "multi_label_classification" or len(labels) == 1
        task["scores"] = "sigmoid" if several else "softmax"
        task["scores"] = "none" if config.problem_type == "regression" else task["scores"]

    match module.main_input_name:
        case "pixel_values" if processor := _stored(transformers.AutoImageProcessor, name):
            metadata |= _image_settings(processor, answer)
            if answer not in (None, "picture") and getattr(config, "num_channels", 3) == 3:
                metadata |= _tried_against(processor, metadata.get("image", {}))
            if task and answer == "boxes":
                task |= {"layout": "queries", "scores": _box_scores(processor)}
        case "input_ids" if (task := task or _embedding(name)) and (text := text_settings(name)):
            task = text | task
        case "input_values" if task and (sound := _stored(transformers.AutoFeatureExtractor, name)):
            if type(sound).__name__ != "Wav2Vec2FeatureExtractor":
                return metadata
            task |= {"rate": sound.sampling_rate, "standardise": sound.do_normalize}
            if answer == "transcript":
                letters = _stored(transformers.AutoTokenizer, name)
                if not getattr(letters, "word_delimiter_token", None):
                    return metadata
                alphabet = letters.convert_ids_to_tokens(list(range(config.vocab_size)))
                lower = getattr(letters, "do_lower_case", False)
                metadata["labels"] = [each.lower() if lower else each for each in alphabet]
                task |= {
                    "blank": letters.pad_token_id,
                    "separator": str(letters.word_delimiter_token),
                }
                task |= {"hop": getattr(config, "inputs_to_logits_ratio", None)}
        case _:
            return metadata
    return metadata | (Task.parse(task).as_metadata() if task else {})


def speech_metadata(module: Any) -> dict[str, Any]:
    """For a generator whose encoder reads Whisper's kind of spectrogram."""
    import transformers

    listens = module.main_input_name == "input_features" and module.name_or_path
    sound = _stored(transformers.AutoFeatureExtractor, module.name_or_path) if listens else None
    if sound is None or type(sound).__name__ != "WhisperFeatureExtractor":
        return {}
    filters = tuple(
        (int((weights != 0).argmax()), tuple(np.trim_zeros(weights).tolist()))
        for weights in sound.mel_filters.T
    )
    mel = Mel(sound.n_fft, filters)
    return Transcript(rate=sound.sampling_rate, hop=sound.hop_length, mel=mel).as_metadata()


def without_unfit_task(program: Program) -> Program:
    """The inputs that a model was exported with may not be those that its task needs."""
    try:
        if task := Task.recorded(program.metadata):
            task.check(program)
    except WgtorchError as error:
        warnings.warn(f"no task is recorded, because {error}", stacklevel=3)
        return replace(program, metadata={k: v for k, v in program.metadata.items() if k != KEY})
    return program


def text_settings(name: str) -> dict[str, Any]:
    import transformers

    tokenizer = _stored(transformers.AutoTokenizer, name)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    # Where it finds no vocabulary, transformers makes a tokenizer of the special tokens alone.
    if backend is None or backend.get_vocab_size() <= len(tokenizer.all_special_ids) + 1:
        return {}
    return {"tokenizer": backend.to_str(), "pad_token": tokenizer.pad_token_id or 0}


def picture_sides(name: str) -> tuple[int, ...] | None:
    """The height and width to which the model's processor brings every picture, if it does."""
    import transformers

    processor = _stored(transformers.AutoImageProcessor, name)
    pictures = (Image.new("RGB", sides) for sides in ((90, 60), (60, 90)) if processor)
    found = {np.shape(processor(picture)["pixel_values"][0])[-2:] for picture in pictures}
    return found.pop() if len(found) == 1 else None


def _stored(kind: Any, name: str) -> Any:
    try:
        return kind.from_pretrained(name)
    except (OSError, TypeError, ValueError):  # Each is what some class raises for a missing file.
        return None


def _image_settings(processor: Any, answer: str | None) -> dict[str, Any]:
    if not getattr(processor, "do_normalize", False):
        return {}
    crop, size = getattr(processor, "crop_pct", None), processor.size or {}
    if getattr(processor, "do_center_crop", False) and size.get("shortest_edge"):
        crop = processor.crop_size["height"] / size["shortest_edge"]
    number = processor.resample if isinstance(processor.resample, int) else 2
    mean, std = list(processor.image_mean), list(processor.image_std)
    image = {"mean": mean, "std": std, "crop": crop, "interpolation": _FILTERS[number]}
    if answer == "boxes" and size.get("shortest_edge") and size.get("longest_edge"):
        image["edges"] = [size["shortest_edge"], size["longest_edge"]]
    return {"image": image}


def _tried_against(processor: Any, image: dict[str, Any]) -> dict[str, Any]:
    """A processor's attributes do not say all that it does, so it prepares one smooth picture."""
    down, across = np.meshgrid(np.linspace(0, 1, 60), np.linspace(0, 1, 90), indexing="ij")
    picture = Image.fromarray((255 * np.stack([across, down, across * down], -1)).astype(np.uint8))
    expected = np.asarray(processor(picture)["pixel_values"][0])
    for settings in (image, image | {"crop": None}):
        ours = load_image(picture, expected.shape, {"image": settings})
        if np.abs(ours - expected).max() <= 0.015 * np.ptp(expected):
            return {"image": settings} if image else {}
    _warn_of_other_preparation(type(processor).__name__)
    return {}


def _warn_of_other_preparation(what: str) -> None:
    warnings.warn(
        f"{what} prepares pictures in a way that a program cannot record, so answers for a "
        "picture will differ from the model's own. For the same answers, give it prepared arrays",
        stacklevel=3,
    )


def _box_scores(processor: Any) -> str:
    """No configuration states it. But equal logits come out as a half only under a sigmoid."""
    blank = types.SimpleNamespace(logits=torch.zeros(1, 300, 4), pred_boxes=torch.ones(1, 300, 4))
    (found,) = processor.post_process_object_detection(blank, threshold=0, target_sizes=[(1, 1)])
    return "sigmoid" if found["scores"][0] == 0.5 else "softmax"


def _embedding(name: str) -> dict[str, Any] | None:
    """From the files of sentence-transformers, which list what follows the model."""
    read = _reader(name)
    steps = {step["type"].rpartition(".")[2]: step["path"] for step in read("modules.json")}
    if not steps:
        return None
    pooling = read(f"{steps['Pooling']}/config.json") if "Pooling" in steps else {}
    ticked = [key.removeprefix("pooling_mode_") for key, on in pooling.items() if on is True]
    mode = pooling.get("pooling_mode") or "+".join(m for m in ticked if m != "include_prompt")
    mode = str(mode).removesuffix("_tokens").removesuffix("_token")
    settings = read("sentence_bert_config.json")
    beyond = [f"a {step} step" for step in steps.keys() - {"Transformer", "Pooling", "Normalize"}]
    beyond += [f"pooling by '{mode}'"] * (mode not in _POOLINGS)
    beyond += ["lower-casing"] * bool(settings.get("do_lower_case"))
    beyond += ["a prompt"] * bool(
        read("config_sentence_transformers.json").get("default_prompt_name")
    )
    if beyond:
        warnings.warn(
            f"no task is recorded, because this model's embeddings need {' and '.join(beyond)}. "
            "Export a module that includes it, with --task embedding pooling=none",
            stacklevel=2,
        )
        return None
    task = {"answer": "embedding", "pooling": _POOLINGS[mode], "normalise": "Normalize" in steps}
    return task | {"max_tokens": settings.get("max_seq_length")}


def _reader(name: str) -> Callable[[str], Any]:
    """Of a model's JSON files. One that it lacks is empty."""
    from transformers.utils import cached_file

    def read(file: str) -> Any:
        try:
            return json.loads(Path(cached_file(name, file)).read_bytes())
        except (OSError, TypeError):
            return {}

    return read
