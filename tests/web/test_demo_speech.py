"""Whisper on the bundled page: its options, its subtitles, and what it says of a run."""

import pytest
from playwright.sync_api import expect

import wgtorch
from tests.speech.files import encoded
from tests.speech.models import RATE, ZERO, sound, transcriber
from tests.web.visiting import choose, settle, visit
from wgtorch.tasks.subtitles import subtitles

pytestmark = pytest.mark.slow


def wav(samples):
    return encoded(samples, RATE, "wav", "pcm_f32le", "mono")


def test_options_and_subtitles_are_pythons(page, site, device):
    recording = sound(2.73), RATE
    visit(page, site.publish("dictation", transcriber()))
    choose(page, wav(recording[0]), "#sound-file")
    with wgtorch.Pipeline(transcriber(), device) as transcribe:
        assert page.text_content("#transcript") == transcribe(recording)
        assert "transcribed in" in page.text_content("#sound-note")
        asked = {"language": "de", "task": "translate", "prompt": "Hi", "timestamps": "segment"}
        expected = subtitles(transcribe(recording, **asked), ".srt")
        words = subtitles(transcribe(recording, **asked | {"timestamps": "word"}), ".vtt")
    page.select_option("#language", label="German")
    page.check("#translate")
    page.fill("#sound-prompt", "Hi")
    page.check("#timed")
    settle(page)
    with page.expect_download() as download:
        page.click("#save-srt")
    assert download.value.path().read_text("utf-8") == expected
    page.check("#by-word")
    settle(page)
    with page.expect_download() as download:
        page.click("#save-vtt")
    assert download.value.path().read_text("utf-8") == words


def test_a_full_context_is_no_transcript(page, site):
    endless = transcriber(max_new_tokens=None, suppress_tokens=list(range(128, ZERO + 51)))
    visit(page, site.publish("endless", endless))
    choose(page, wav(sound(0.5)), "#sound-file")
    assert "from 0:00 cut off" in page.text_content("#sound-note")


def test_a_run_outlives_a_bad_file_and_ends_at_stop(page, site):
    laptop = page.viewport_size
    page.set_viewport_size({"width": 375, "height": 667})
    visit(page, site.publish("dictation", transcriber()))
    for name, content in (("long.wav", wav(sound(300))), ("bad.wav", b"no sound")):
        page.set_input_files("#sound-file", {"name": name, "mimeType": "", "buffer": content})
        expect(page.locator("#sound-note")).to_contain_text("being transcribed", timeout=60_000)
    expect(page.locator("#error")).to_contain_text("bad.wav")
    page.click("#dismiss")
    overflows = (
        "(box => box.scrollHeight > box.clientHeight)(document.querySelector('#transcript'))"
    )
    page.wait_for_function(overflows)
    page.evaluate("scrollTo(0, 0)")
    expect(page.locator("#halt")).to_be_in_viewport(ratio=1)
    page.click("#halt")
    expect(page.locator("#sound-note")).to_contain_text("stopped early")
    page.set_viewport_size(laptop)
