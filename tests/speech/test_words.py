"""Whisper's words and their times are those of transformers' pipeline."""

import copy
import json
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers.models.whisper.tokenization_whisper import _combine_tokens_into_words

import wgtorch
from tests.speech.files import encoded
from tests.speech.models import EXTRACTOR, RATE, TOKEN, sound, tokenizer, transcriber, whisper
from tests.web.tools import tool
from wgtorch import Pipeline, WgtorchError
from wgtorch.exporter.generation.transcripts import library_words, mistimed
from wgtorch.tasks.subtitles import subtitles
from wgtorch.tasks.words import token_ends, words_of
from wgtorch.web.scripts import PACKAGE

SHORT, LONG = sound(0.605), sound(2.73)
CHINESE = {"lang_to_id": {"<|zh|>": TOKEN["fr"]}}
SCORES = list(np.random.default_rng(0).normal(0, 2, (9, 3, 40)).astype(np.float32))
"""For each token, heads x frames."""
FRAMES = [40, 23, 3, -5]
"""The last is of a window that starts after the end of a short recording."""
_SAID = " “Well,” she said - (it's 3.5%)... ¿Qué?\n 你好，世界。 🙂 [ 'a' ]"  # noqa: RUF001
TEXT = [*_SAID.encode(), 0xE4, *b" x", 0xE4, 0xBD]
"""Each token is a byte. It has a stray one, and ends within a character."""


def of_bytes(tokens):
    return bytes(tokens).decode(errors="replace")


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


@pytest.mark.parametrize("frames", FRAMES)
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


def test_javascript_finds_the_same_ends_and_words():
    code = """
        import { json } from "node:stream/consumers";
        import { tokenEnds, wordsOf } from "./src/tasks/words.js";
        const [scores, widths, text] = await json(process.stdin);
        const decode = (ids) => new TextDecoder().decode(Uint8Array.from(ids));
        const words = [true, false].map((spaced) => wordsOf(text, decode, spaced));
        console.log(JSON.stringify([widths.map((width) => tokenEnds(scores, width, 7)), words]));
    """
    given, command = [np.array(SCORES).tolist(), FRAMES, TEXT], ["--input-type=module", "-e", code]
    output = subprocess.check_output(
        [tool("node"), *command], cwd=PACKAGE, input=json.dumps(given).encode()
    )
    ends, words = json.loads(output)
    assert ends == [token_ends(SCORES, frames, 7) for frames in FRAMES]
    assert words == [
        [w._asdict() for w in words_of(TEXT, of_bytes, spaced=s)] for s in (True, False)
    ]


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
    assert len(program.output_ids) == 1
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
