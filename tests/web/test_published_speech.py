"""whisper-tiny and wav2vec2 give transformers' text, from the command line and in the page."""

import contextlib
import io
import json
import shutil
import subprocess

import numpy as np
import pytest
import transformers

import wgtorch
from tests.speech.files import encoded
from tests.web.visiting import visit
from wgtorch.cli import main
from wgtorch.tasks.inputs.audio import load_audio
from wgtorch.tasks.subtitles import Segment, subtitles

pytestmark = pytest.mark.slow
WHISPER, WAV2VEC2, RATE = "openai/whisper-tiny", "facebook/wav2vec2-base-960h", 16000
FIRST = "We met at the end of the road and then walked home for dinner with my sister."
SECOND = "Later that week the price of bread went up in the middle of the town."
GREEDY = {"generate_kwargs": {"num_beams": 1}}


def output_of(*words):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert not main([*map(str, words)])
    return out.getvalue()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """One sentence, its start, both together, and both with nothing said between 6 s and 33 s."""
    if not shutil.which("espeak-ng"):
        pytest.skip("needs espeak-ng")
    folder, voice = tmp_path_factory.mktemp("speech"), ["espeak-ng", "-v", "en-us", "-s", "140"]
    said = (subprocess.check_output([*voice, "--stdout", text]) for text in (FIRST, SECOND))
    first, second = (load_audio(io.BytesIO(each), RATE) for each in said)
    (folder / "short.m4a").write_bytes(encoded(first, RATE, "ipod", "aac", "mono"))
    (folder / "short.wav").write_bytes(encoded(first[: 2 * RATE], RATE, "wav", "pcm_f32le", "mono"))
    for name, start in (("both.wav", len(first)), ("pause.wav", 33 * RATE)):
        sound = np.concatenate([np.pad(first, (0, start - len(first))), second])
        (folder / name).write_bytes(encoded(sound, RATE, "wav", "pcm_f32le", "mono"))
    return folder


@pytest.fixture(scope="module")
def whisper(files):
    output_of("export", f"hf:{WHISPER}", "--generate", "-o", files / "whisper")
    listen = transformers.pipeline("automatic-speech-recognition", WHISPER)
    paused = listen(load_audio(files / "pause.wav", RATE), return_timestamps=True, **GREEDY)
    assert all(word in paused["text"] for word in ("sister", "price"))
    return files / "whisper", paused, listen


@pytest.fixture(scope="module")
def wav2vec2(files):
    """With windows of 6 s, which a software adapter gets through."""
    sizes = ["--size", "length=400..96000", "batch=1"]
    output_of("export", f"hf:{WAV2VEC2}", "-o", files / "wav2vec2", *sizes)
    return files / "wav2vec2", transformers.pipeline("automatic-speech-recognition", WAV2VEC2)


def test_whisper_from_the_command_line(whisper, files):
    program, paused, listen = whisper
    given = ["generate", program, "--json", "-i"]
    report = json.loads(output_of(*given, files / "pause.wav", "-o", files / "a.srt"))
    assert (report["text"], report["language"]) == (paused["text"].strip(), "en")
    cues = [Segment(*each["timestamp"], each["text"]) for each in paused["chunks"]]
    assert (files / "a.srt").read_text("utf-8") == subtitles(cues, ".srt")
    short = listen(load_audio(files / "short.m4a", RATE), **GREEDY)["text"].strip()
    assert json.loads(output_of(*given, files / "short.m4a"))["text"] == short


def assert_timed_alike(found, expected):
    assert [each["text"] for each in found] == [each["text"].strip() for each in expected] != []
    times = [(each["start"], each["end"]) for each in found]
    np.testing.assert_allclose(times, [each["timestamp"] for each in expected], 0, 0.1)


@pytest.mark.parametrize("flags", [(), ("--fp16",)], ids=["fp32", "fp16"])
def test_whispers_words_are_within_a_tenth_of_a_second(whisper, files, flags):
    program, _, listen = whisper
    recording = files / ("both.wav" if flags else "pause.wav")
    if flags:
        output_of("export", f"hf:{WHISPER}", "--generate", *flags, "-o", program := files / "half")
    expected = listen(load_audio(recording, RATE), return_timestamps="word", **GREEDY)["chunks"]
    given = ["generate", program, "-i", recording, "--timestamps", "word", "--json"]
    assert_timed_alike(json.loads(output_of(*given))["words"], expected)


def test_whisper_translates_after_a_prompt(whisper):
    program, _, listen = whisper
    voice = ["espeak-ng", "-v", "de", "-s", "130", "--stdout", "Guten Morgen. Das Wetter ist gut."]
    samples = load_audio(io.BytesIO(subprocess.check_output(voice)), RATE)
    asked = {"language": "de", "task": "translate"}
    ids = listen.tokenizer.get_prompt_ids("Good morning, Ada.", return_tensors="pt")
    theirs = asked | {"num_beams": 1, "prompt_ids": ids}
    expected = listen(samples, return_timestamps="word", generate_kwargs=theirs)["chunks"]
    with wgtorch.Pipeline(wgtorch.load(program)) as transcribe:
        found = transcribe((samples, RATE), timestamps="word", prompt="Good morning, Ada.", **asked)
    assert_timed_alike([vars(each) for each in found], expected)


def test_wav2vec2_from_the_command_line(wav2vec2, files):
    program, listen = wav2vec2
    expected = listen(load_audio(files / "both.wav", RATE), chunk_length_s=6)["text"]
    assert "THE" in expected
    report = json.loads(output_of("run", program, "-i", files / "both.wav", "--json"))
    assert report["answers"][0]["transcript"] == expected


def shown(page, site, program, file):
    page.set_default_timeout(30 * 60_000)
    visit(page, site.publish(program.name, wgtorch.load(program)))
    page.set_input_files("#sound-file", file)
    page.wait_for_selector("body[data-state=ready]")
    return page.text_content("#transcript")


def test_whisper_in_the_page(page, site, whisper, files):
    """One window, which is dear on a software adapter. test_twins.py has long recordings."""
    program, _, listen = whisper
    expected = listen(load_audio(files / "short.wav", RATE), **GREEDY)["text"].strip()
    assert shown(page, site, program, files / "short.wav") == expected


def test_wav2vec2_in_the_page(page, site, wav2vec2, files):
    program, listen = wav2vec2
    expected = listen(load_audio(files / "short.wav", RATE))["text"]
    assert shown(page, site, program, files / "short.wav") == expected != ""
