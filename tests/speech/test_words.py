"""Whisper's words and their times are those of transformers' pipeline."""

import copy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers.models.whisper.tokenization_whisper import _combine_tokens_into_words

import wgtorch
from tests.speech.files import encoded
from tests.speech.models import EXTRACTOR, RATE, TOKEN, sound, tokenizer, transcriber, whisper
from tests.speech.words import SCORES, TEXT, of_bytes
from wgtorch import Pipeline, WgtorchError
from wgtorch.exporter.generation.transcripts import library_words, mistimed
from wgtorch.program.writer import version_of
from wgtorch.tasks.subtitles import subtitles
from wgtorch.tasks.words import token_ends, words_of

SHORT, LONG = sound(0.605), sound(2.73)
CHINESE = {"lang_to_id": {"<|zh|>": TOKEN["fr"]}}


def theirs(samples, changes=None, prompt=None, written=None, **asked):
    splitting = copy.copy(tokenizer())
    splitting.language = written
    if prompt:
        asked["prompt_ids"] = tokenizer().get_prompt_ids(prompt, return_tensors="pt")
    return library_words(samples, whisper(**changes or {}), EXTRACTOR, splitting, **asked)


def assert_same(found, expected, seconds=0):
    assert found
    assert mistimed(found, expected, seconds) is None


def test_words_have_transformers_times(device):
    with Pipeline(transcriber(), device) as transcribe:
        for options in ({}, {"language": "de", "task": "translate", "prompt": "A cat."}):
            for samples in (SHORT, LONG):
                found = transcribe((samples, RATE), timestamps="word", **options)
                assert_same(found, theirs(samples, **options))
    assert len({each.end for each in found}) > 4


def test_a_language_without_spaces_is_split_at_characters_unless_translated(device):
    with Pipeline(transcriber(**CHINESE), device) as transcribe:
        for task, written in (("transcribe", "chinese"), ("translate", None)):
            found = transcribe((LONG, RATE), timestamps="word", task=task)
            assert_same(found, theirs(LONG, CHINESE, written=written, task=task))
            joined = any(
                a.isalnum() and b.isalnum()
                for w in found
                for a, b in zip(w.text, w.text[1:], strict=False)
            )
            assert joined == (task == "translate")


@pytest.mark.parametrize("frames", [40, 23, 3, -5])
def test_warping_is_transformers(frames):
    weights = [[torch.tensor(each).softmax(-1)[None, :, None]] for each in SCORES]
    made = type("Made", (dict,), {"cross_attentions": weights, "sequences": torch.zeros(1, 1)})()
    model = SimpleNamespace(config=SimpleNamespace(decoder_layers=1, median_filter_width=7))
    (expected,) = type(whisper())._extract_token_timestamps(
        model, made, [(0, 0), (0, 1), (0, 2)], 1, 2 * frames, 1
    )
    assert token_ends(SCORES, frames, 7) == expected[1:].tolist()


@pytest.mark.parametrize("language", ["english", "chinese"])
def test_tokens_make_transformers_words(language):
    library = SimpleNamespace(decode=lambda ids, **_: of_bytes(ids), eos_token_id=256)
    texts, _, places = _combine_tokens_into_words(library, TEXT, language)
    expected = [(text, own[0], own[-1]) for text, own in zip(texts, places, strict=True)]
    assert words_of(TEXT, of_bytes, spaced=language == "english") == expected


def test_the_command_gives_words(command):
    transcriber().save("p")
    Path("a.wav").write_bytes(encoded(LONG, RATE, "wav", "pcm_f32le", "mono"))
    given = ["generate", "p", "-i", "a.wav", "--timestamps"]
    report, expected = command(*given, "word", "--json", "-o", "a.srt").json, theirs(LONG)
    assert report["words"] == [vars(each) for each in expected]
    assert "".join(report["text"].split()) == "".join("".join(w.text.split()) for w in expected)
    assert Path("a.srt").read_text("utf-8") == subtitles(expected, ".srt")
    assert "must be 'segment' or 'word'" in command(*given, "letter").err


def test_a_model_without_its_alignment_heads_times_only_segments(device):
    with pytest.warns(UserWarning, match="alignment_heads are not all in its decoder"):
        program = wgtorch.export_generator(
            whisper(alignment_heads=[[3, 0]], forced_decoder_ids=None),
            tokenizer=tokenizer(),
            check=False,
        )
    assert version_of(program) == "2"
    with Pipeline(program, device) as transcribe:
        assert transcribe((SHORT, RATE), timestamps="segment")
        with pytest.raises(WgtorchError, match="cannot time words: export it again"):
            transcribe("missing.wav", timestamps="word")


@pytest.mark.slow
@pytest.mark.parametrize("narrowing", [{"precision": "fp16"}, {"quantize": "int4"}], ids=str)
def test_a_narrowed_program_is_verified_and_times_words(device, narrowing):
    program = wgtorch.export_generator(whisper(), tokenizer=tokenizer(), **narrowing)
    report = wgtorch.verify(program, module=whisper(), device=device)
    assert report.ok, report
    with Pipeline(program, device) as transcribe:
        found = transcribe((SHORT, RATE), timestamps="word")
    assert found
    if "precision" in narrowing:
        assert_same(found, theirs(SHORT), 0.1)
