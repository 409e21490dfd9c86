"""The part of `wgtorch verify` that starts from a recording for a generator, such as Whisper."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from wgtorch.cli.commands.verify_answers import WrongAnswer
from wgtorch.program.messages import brief
from wgtorch.program.model import Program
from wgtorch.reference.flow import Flow
from wgtorch.verification.report import Report


def with_transcript(
    report: Report, model: Any, program: Program, recording: Path, device: str | None
) -> Report:
    """With a comparison of the whole recording's text, on the device and in transformers."""
    import transformers

    from wgtorch.exporter.fx.patches import quietly
    from wgtorch.exporter.generation.transcripts import library_transcript
    from wgtorch.tasks.inputs.audio import load_audio
    from wgtorch.tasks.pipeline import Pipeline

    with Pipeline(program, device) as transcribe:
        found = transcribe(recording)
    with quietly():
        extractor = transformers.AutoFeatureExtractor.from_pretrained(model.name_or_path)
        tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
        samples = load_audio(recording, extractor.sampling_rate)
        expected = library_transcript(samples, model, extractor, tokenizer)
    subject = f"its transcript of {brief(str(recording))}"
    if found == expected:
        return replace(report, notes=(*report.notes, f"Checked: {subject} is transformers'."))
    problem = f"{subject} is {found!r}, and transformers' is {expected!r}"
    if program.is_quantized or Flow(program).has_half:
        note = f"Rounding can change a word: {problem}. An fp32 program must give the same text."
        return replace(report, notes=(*report.notes, note))
    return WrongAnswer.of(report, problem)
