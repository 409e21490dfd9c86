"""Export keeps a task on recordings only if it gives transformers' answers."""

import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import transformers

from scripts.sweeps import answers, feature_extractors
from tests.speech.files import encoded
from tests.speech.models import EXTRACTOR, RATE, sound, tokenizer, transcriber, whisper
from wgtorch import WgtorchError
from wgtorch.exporter.check.answers.comparison import reference_for, with_checked_task
from wgtorch.exporter.generation.transcripts import with_checked_transcript
from wgtorch.exporter.sources.loading import load_model

CASES = feature_extractors.cases()


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("Wav2Vec2ForSequenceClassification", "right"),
        ("wav2vec2, cleaned up", "right"),
        ("wav2vec2, another space", "refused"),
    ],
)
def test_a_checkpoint_is_right_or_refused(name, verdict):
    assert answers.judge(CASES[name], feature_extractors.unseen).verdict == verdict


def test_a_recording_is_not_padded_where_that_changes_its_answer(tmp_path):
    model = load_model(CASES["Wav2Vec2ForSequenceClassification"](tmp_path))
    fixed = answers.stand_in(replace(model, default_axes=None))
    with pytest.warns(UserWarning, match="padding changes"):
        reference = reference_for(model, with_checked_task(fixed, model, check=True))
    assert len(reference.task.run(reference.session, (sound(1), RATE))) == 3
    for seconds, cause in ((0.5, "padding it to 16,000"), (1.1, "longer than the 1.0 s")):
        with pytest.raises(WgtorchError, match=cause):
            reference.task.run(reference.session, (sound(seconds), RATE))


def test_whispers_check_sees_a_setting_that_is_not_followed(tmp_path):
    conditioned = {"condition_on_prev_tokens": True}
    with warnings.catch_warnings(action="error"):
        with_checked_transcript(transcriber(**conditioned), whisper(**conditioned), tokenizer())
    with pytest.warns(UserWarning, match="a long recording is not transformers'"):
        checked = with_checked_transcript(transcriber(), whisper(**conditioned), tokenizer())
    assert "task" not in checked.metadata

    model = whisper()
    model.name_or_path = str(tmp_path)
    extractor = transformers.WhisperFeatureExtractor(8, chunk_length=1, padding_value=0.1)
    extractor.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="a short recording is not transformers'"):
        with_checked_transcript(transcriber(), model, tokenizer())


@pytest.mark.slow
def test_verify_compares_a_recordings_transcript(command):
    Path("a.flac").write_bytes(encoded(sound(2.5), RATE, "flac", "flac", "mono"))
    for part in (whisper(), tokenizer(), EXTRACTOR):
        part.save_pretrained("checkpoint")
    transcriber().save("p")
    done = command("verify", "p", "--model", "hf:checkpoint", "-i", "a.flac")
    assert (done.status, "words' times" in done.out) == (0, True), done
    whisper(alignment_heads=[[0, 0]]).save_pretrained("checkpoint")
    done = command("verify", "p", "--model", "hf:checkpoint", "-i", "a.flac")
    assert (done.status, "where transformers' has" in done.out) == (1, True), done
    whisper(language="fr", task="translate").save_pretrained("checkpoint")
    done = command("verify", "p", "--model", "hf:checkpoint", "-i", "a.flac")
    assert (done.status, "FAILED: its transcript" in done.out) == (1, True), done
