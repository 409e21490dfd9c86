"""Whisper's text and times are those of transformers' `generate`, at any length."""

import json
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import wgtorch
from tests.speech.files import encoded
from tests.speech.models import EXTRACTOR, RATE, TOKEN, ZERO, expected, sound, transcriber, whisper
from wgtorch import Pipeline, WgtorchError
from wgtorch.tasks.inputs.spectrogram import Spectrogram
from wgtorch.tasks.subtitles import Segment, subtitles
from wgtorch.tasks.task import Task

SHORT, LONG = sound(0.6), sound(2.73)
ENGLISH_ONLY = {"lang_to_id": None, "task_to_id": None, "is_multilingual": False}
CONFIGS = {
    "forced": {"forced_decoder_ids": [[1, TOKEN["fr"]], [2, TOKEN["translate"]], [3, ZERO - 1]]},
    "nothing forced": {"forced_decoder_ids": None},
    "language and task": {"language": "German", "task": "translate"},
    "English only": ENGLISH_ONLY | {"forced_decoder_ids": [[1, ZERO - 1]]},
    "timestamps": {"return_timestamps": True, "max_initial_timestamp_index": None},
    "conditioned": {"condition_on_prev_tokens": True, "compression_ratio_threshold": 0.1},
    "max_length": {"max_new_tokens": None, "max_length": 6, "repetition_penalty": 1.5},
}


@pytest.fixture(scope="module")
def transcribe(device):
    with Pipeline(transcriber(), device) as pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def filters(device):
    with wgtorch.Runner(
        Task.of(transcriber()).beside(transcriber())["spectrogram"], device
    ) as runner:
        yield runner


@pytest.mark.parametrize("count", [5003, 16000, 16100, 16160, 40111])
def test_the_spectrogram_is_that_of_the_whole_recording(filters, count):
    samples, task = sound(3)[:count] ** 5, Task.of(transcriber())
    whole = {"truncation": False, "padding": "longest"} if count > RATE else {}
    (features,) = EXTRACTOR(samples, sampling_rate=RATE, **whole).input_features
    spectrogram = Spectrogram(samples, filters.run, task.mel.window, task.hop, 100)
    assert spectrogram.frames == features.shape[1]
    for start in range(0, spectrogram.frames, 74):
        window = np.pad(features, ((0, 0), (0, 100)))[:, start : start + 100]
        np.testing.assert_allclose(spectrogram.window(start), window, atol=1e-4)


def test_options_give_what_they_do_in_transformers(transcribe):
    texts = []
    for options in ({}, {"language": "de", "task": "translate"}, {"prompt": "A cat."}):
        for samples in (SHORT, LONG):
            texts.append(transcribe((samples, RATE), **options))
            assert texts[-1] == expected(whisper(), samples, **options)
    assert len(set(texts)) == 6


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ("forced", "conditioned") else pytest.mark.slow)
        for name in CONFIGS
    ],
)
def test_a_generation_config_is_followed(device, name):
    model = whisper(**CONFIGS[name])
    asked = {} if name == "English only" else {"language": "en", "prompt": "Hi"}
    with Pipeline(transcriber(**CONFIGS[name]), device) as transcribe:
        for samples, options in ((SHORT, {}), (LONG, {}), (LONG, asked)):
            assert transcribe((samples, RATE), **options) == expected(model, samples, **options)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"no_speech_threshold": 0.6, "logprob_threshold": -1.0}, "no_speech_threshold"),
        ({"language": "Klingon"}, "names no language"),
        ({"task": "sing"}, "task must be one of"),
        ({"forced_decoder_ids": [[1, None], [3, ZERO - 1]]}, "leave a place open"),
    ],
)
def test_what_cannot_be_followed_is_refused(changes, cause):
    with pytest.raises(WgtorchError, match=cause):
        wgtorch.export_generator(whisper(**changes))


def test_segments_have_transformers_times(transcribe):
    for samples in (SHORT, LONG):
        found = transcribe((samples, RATE), timestamps="segment")
        wanted = expected(whisper(), samples, timestamps="segment")
        assert [each.text for each in found] == [text for _, text in wanted]
        closed = [
            ((ours.start, ours.end), (float(theirs["start"]), float(theirs["end"])))
            for ours, (theirs, _) in zip(found, wanted, strict=True)
            if theirs["tokens"][-2] >= ZERO or theirs["idxs"][0] > 3
        ]
        np.testing.assert_allclose(*zip(*closed, strict=True))
    assert len(found) > 3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"timestamps": True}, "must be 'segment'"),
        ({"language": "xx"}, "language must be one of en, de, fr"),
        ({"prompt": "<|en|>"}, "control tokens"),
        ({"prompt": "a" * 40}, "has 41 tokens, and this model takes 15"),
    ],
)
def test_a_bad_request_is_refused_before_the_file_is_read(transcribe, options, cause):
    with pytest.raises(WgtorchError, match=cause):
        transcribe("missing.wav", **options)


def test_a_generators_text_has_no_timestamps(device):
    features = EXTRACTOR(SHORT, sampling_rate=RATE).input_features
    with wgtorch.Generator(transcriber(return_timestamps=True), device) as generator:
        assert next(generator.generate(features)) >= ZERO
        assert "<|" not in "".join(generator.complete(features)) != ""


def test_threads_take_turns(transcribe):
    recordings = [(SHORT, RATE), (LONG, RATE)] * 2
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(transcribe, recordings)) == transcribe(recordings[:2]) * 2


@pytest.mark.slow
def test_a_full_context_is_reported_only_if_words_are_lost(device):
    endless = {"max_new_tokens": None, "suppress_tokens": list(range(128, ZERO))}
    with (
        Pipeline(transcriber(**endless, return_timestamps=True), device) as transcribe,
        warnings.catch_warnings(action="error"),
    ):
        transcribe((SHORT, RATE))
    endless["suppress_tokens"] = list(range(128, ZERO + 51))
    with (
        Pipeline(transcriber(**endless), device) as transcribe,
        pytest.warns(UserWarning, match="at 00:00:00.000 is cut off"),
    ):
        transcribe((SHORT, RATE))


def test_a_program_of_version_2_transcribes_by_timestamps(device):
    def stored(**changes):
        program = transcriber(**changes)
        facts = {k: v for k, v in program.metadata["generation"].items() if k != "speech"}
        return replace(program, metadata={**program.metadata, "generation": facts})

    model = whisper(max_initial_timestamp_index=50)
    with Pipeline(stored(), device) as transcribe:
        for options in ({}, {"task": "translate", "prompt": "Hi"}):
            assert transcribe((LONG, RATE), **options) == expected(model, LONG, **options)
    with (
        Pipeline(stored(no_timestamps_token_id=None), device) as transcribe,
        pytest.raises(WgtorchError, match=r"lasts 2\.7 s.*needs tokens for timestamps"),
    ):
        transcribe((LONG, RATE))


def test_subtitles():
    segments = [Segment(0, 1.5, "a\n\nb --> <c>"), Segment(3599.9996, 3723.04, "é & 猫")]
    assert subtitles(segments, ".srt") == (
        "1\n00:00:00,000 --> 00:00:01,500\na b -> <c>\n\n"
        "2\n01:00:00,000 --> 01:02:03,040\né & 猫\n\n"
    )
    assert subtitles(segments[:1], ".vtt") == (
        "WEBVTT\n\n1\n00:00:00.000 --> 00:00:01.500\na b --&gt; &lt;c&gt;\n\n"
    )


def test_the_command_writes_subtitles(command, transcribe):
    transcriber().save("p")
    Path("a.m4a").write_bytes(encoded(LONG, RATE, "ipod", "alac", "mono"))
    given = ["generate", "p", "-i", "a.m4a", "--task", "translate", "--prompt", "Hi"]
    segments = transcribe("a.m4a", task="translate", prompt="Hi", timestamps="segment")
    assert segments[-1].text in command(*given, "-o", "a.vtt").out
    assert Path("a.vtt").read_text("utf-8") == subtitles(segments, ".vtt")
    report = json.loads(command(*given, "--json").out)
    assert report["text"] == transcribe("a.m4a", task="translate", prompt="Hi")
    assert report["language"] in ("en", "de", "fr")
    assert "written as .srt or .vtt" in command(*given, "-o", "a.txt").err
    assert "`wgtorch generate`" in command("run", "p", "-i", "a.m4a", "-o", "a.srt").err
    # Earlier text gets half of the context that is loaded, and not of the one that was exported.
    assert "this model takes 5" in command(*given[:-1], "Hi there", "--context", 12).err
    assert "takes a recording" in command("generate", "p", "--prompt", "hi").err
