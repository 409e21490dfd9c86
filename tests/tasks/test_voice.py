"""Texts to sound, against transformers' tokenizer and model."""

import sys

import numpy as np
import pytest
import soundfile
import transformers

from tests.tasks.several import exported, folder_of, verdicts
from tests.tasks.voices import mms, vits_of_speakers
from wgtorch import Pipeline, WgtorchError
from wgtorch.exporter.check.answers.comparison import compare, reference_for
from wgtorch.exporter.check.answers.reference import Sample
from wgtorch.exporter.check.answers.voice import with_our_noise
from wgtorch.exporter.sources.loading import load_model
from wgtorch.tasks.task import Task
from wgtorch.tasks.voice import parts_of

TEXTS = ["Hello", "k", "a", " Kick, the  BOOKKEEPER! <unk> İ ț 7 ", "Two words. And more"]


def theirs(make, text, seed, **options):
    ids = transformers.AutoTokenizer.from_pretrained(folder_of(make))(text, return_tensors="pt")
    model = transformers.VitsModel.from_pretrained(folder_of(make))
    return with_our_noise(model, ids.input_ids, seed, **options)


@pytest.mark.parametrize("make", [mms, vits_of_speakers])
def test_tokens_are_transformers(make):
    model = load_model(f"hf:{folder_of(make)}")
    for text in TEXTS:
        ids = model.checkpoint.original(text).input_ids
        assert Task.recorded(model.metadata).tokens(text) == ids


@pytest.mark.parametrize(("make", "lacking"), [(mms, "42ям"), (vits_of_speakers, "I42ям")])
def test_what_a_voice_cannot_speak_is_named(make, lacking):
    task = Task.recorded(load_model(f"hf:{folder_of(make)}").metadata)
    assert task.unspoken("I keep 424, ям!") == lacking


def test_a_long_text_is_cut_at_sentences_and_then_at_words():
    assert parts_of("One. Two, 3.5!\nThree") == ["One.", "Two, 3.5!", "Three"]
    assert parts_of("three four five") == ["three", " four five"]
    assert parts_of("unbroken") == ["unbr", "oken"]


@pytest.mark.slow
@pytest.mark.parametrize("make", [mms, vits_of_speakers])
def test_sound_is_transformers(make, device):
    assert verdicts(make) == ["right"] * 2
    speaker = 2 if make is vits_of_speakers else 0
    with Pipeline(exported(make), device) as speak:
        for text in TEXTS:
            samples, rate = speak(text, seed=3, speaker=speaker, speed=0.7)
            expected = theirs(make, text, 3, speaker_id=speaker, speaking_rate=0.7)
            assert (rate, samples.shape) == (16000, expected.shape)
            np.testing.assert_allclose(samples, expected, atol=1e-3 * abs(expected).max())


@pytest.mark.slow
def test_a_long_text_is_spoken_sentence_by_sentence(device):
    sentence = "the red dog runs " * 10 + "home."
    with Pipeline(exported(mms), device) as speak:
        first, both = (speak(text, seed=1).samples for text in (sentence, f"{sentence} {sentence}"))
        np.testing.assert_array_equal(both[: len(first)], first)
        assert 1.7 < len(both) / len(first) < 2.3
        assert len(speak(sentence, seed=1, speed=0.1).samples) > 5 * len(first)
        with pytest.warns(UserWarning, match="cannot speak '3'"):
            speak("3 dogs")
        for text, options, cause in [
            ("1984!", {}, "no character that this model can speak"),
            ("a", {"speaker": 1}, "speaker must be from 0 to 0"),
            ("a", {"speed": 0}, "speed must be"),
        ]:
            with pytest.raises(WgtorchError, match=cause):
                speak(text, **options)


@pytest.mark.slow
def test_a_text_that_is_spoken_in_parts_is_not_called_wrong():
    reference = reference_for(load_model(f"hf:{folder_of(mms)}"), exported(mms))
    for text, speed in (("the red dog. " * 30, 4), ("the red dog. " * 12, 0.1)):
        found = compare(reference, Sample("it", text, {"seed": 1, "speed": speed}))
        assert "sentence by sentence" in found.message


def test_generate_is_refused_by_name(command):
    assert (
        "leave out --generate"
        in command("export", f"hf:{folder_of(mms)}", "--generate", "-o", "p").err
    )


@pytest.mark.slow
def test_the_commands(command, monkeypatch):
    exported(mms).save("voice")
    made = command("convert", "voice", "--fp16", "-o", "half")
    assert made.status == 0, made.err
    expected = theirs(mms, "Hello", 1)
    for name, share in [("voice", 1e-3), ("half", 2e-2)]:
        with monkeypatch.context() as plain:
            plain.setitem(sys.modules, "soundfile", None)  # Only the tests install it.
            ran = command("run", name, "--text", "Hello", "--seed", "1", "-o", "hello.wav")
        assert ran.status == 0, ran.err
        samples, rate = soundfile.read("hello.wav")
        assert rate == 16000
        np.testing.assert_allclose(samples, expected, atol=share * abs(expected).max() + 2**-15)
    assert ".wav" in command("run", "voice", "--text", "Hello", "-o", "hello.png").err
    checked = command("verify", "half", "--text", "Hello", "--model", f"hf:{folder_of(mms)}")
    assert checked.status == 0, checked.out + checked.err
    assert "in program 'decoder'" in checked.out
    assert "is transformers's" in checked.out
