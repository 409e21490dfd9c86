"""The part of `wgtorch verify` that starts from a recording for a generator, such as Whisper."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from wgtorch.cli.commands.verify_answers import WrongAnswer
from wgtorch.program.messages import brief
from wgtorch.program.model import Program
from wgtorch.program.steps import ALIGNMENT
from wgtorch.reference.flow import Flow
from wgtorch.verification.report import Report

_SECONDS = 0.1
"""How far a word's start or end may be from transformers'."""


def with_transcript(
    report: Report, model: Any, program: Program, recording: Path, device: str | None
) -> Report:
    """With a comparison of the whole recording's text and words with transformers'."""
    import transformers

    from wgtorch.exporter.fx.patches import quietly
    from wgtorch.exporter.generation.transcripts import library_transcript, library_words, mistimed
    from wgtorch.tasks.inputs.audio import load_audio
    from wgtorch.tasks.pipeline import Pipeline

    with Pipeline(program, device) as transcribe:
        found = transcribe(recording)
        words = transcribe(recording, timestamps="word") if ALIGNMENT in program.outputs else []
    with quietly():
        extractor = transformers.AutoFeatureExtractor.from_pretrained(model.name_or_path)
        tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
        library = load_audio(recording, extractor.sampling_rate), model, extractor, tokenizer
        expected = library_transcript(*library)
        problem = None if found == expected else f"is {found!r}, and transformers' is {expected!r}"
        if words and not problem:
            problem = mistimed(words, library_words(*library), _SECONDS)
    subject = f"its transcript of {brief(str(recording))}"
    if not problem:
        timed = f", with its words' times to {_SECONDS} s" * bool(words)
        note = f"Checked: {subject} is transformers'{timed}."
    elif program.is_quantized or Flow(program).has_half:
        note = f"Rounding can change a word or its time: {subject} {problem}. fp32 must agree."
    else:
        return WrongAnswer.of(report, f"{subject} {problem}")
    return replace(report, notes=(*report.notes, note))
