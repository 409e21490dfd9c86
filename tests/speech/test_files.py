"""Recordings as people have them are read whole, or refused by name."""

import functools
import io
import os
import sys
import threading
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import soxr

from tests.speech.files import encoded, tone
from wgtorch import WgtorchError
from wgtorch.tasks.inputs.audio import Recording, load_audio

RATE, SECONDS = 16000, 4
VARIABLE = {"codec_options": {"flags": "+qscale", "global_quality": "472"}}
KINDS = {
    "wav": ("wav", "pcm_s24le", {}),
    "aiff": ("aiff", "pcm_s16be", {}),
    "flac": ("flac", "flac", {}),
    "mp3": ("mp3", "libmp3lame", VARIABLE),
    "opus": ("ogg", "libopus", {}),
    "vorbis": ("ogg", "vorbis", {}),
    "m4a": ("ipod", "aac", {}),
    "mp4": ("mp4", "aac", {"video": True}),
    "webm": ("webm", "libopus", {"cluster_time_limit": "500"}),
    "mkv": ("matroska", "flac", {"video": True}),
    "7.1 wav": ("wav", "pcm_s16le", {"layout": "7.1"}),
    "piped wav": ("wav", "pcm_u8", {"pipe": True}),
    "piped flac": ("flac", "flac", {"pipe": True}),
    "piped mp3": ("mp3", "libmp3lame", {"pipe": True, **VARIABLE}),
    "bare mp3": ("mp3", "libmp3lame", {"pipe": True, "id3v2_version": "0"}),
    "Chrome's webm": ("webm", "libopus", {"pipe": True, "live": "1", "cluster_time_limit": "500"}),
    "Safari's mp4": ("mp4", "aac", {"pipe": True, "movflags": "empty_moov+frag_every_frame"}),
}


@functools.cache
def saved(kind, rate=48000, pitch=440, **changes):
    form, codec, options = KINDS[kind]
    return encoded(tone(SECONDS, rate, pitch), rate, form, codec, **options | changes)


def read(content):
    return load_audio(io.BytesIO(content), RATE)


def pitches(samples):
    """Of each second, which must also be as loud as the tone."""
    assert abs(len(samples) / RATE - round(len(samples) / RATE)) < 0.2
    middles = [samples[at + RATE // 4 :][: RATE // 2] for at in range(0, len(samples) - 8000, RATE)]
    assert [each.std() for each in middles] == pytest.approx([0.212] * len(middles), rel=0.2)
    return [2 * int(np.abs(np.fft.rfft(each)).argmax()) for each in middles]


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_is_read_whole(kind):
    assert pitches(read(saved(kind))) == [440] * SECONDS


def test_samples_are_those_of_one_resampling():
    sound = tone(7, 44100)
    expected = soxr.resample(sound, 44100, RATE)
    np.testing.assert_allclose(read(encoded(sound, 44100, "wav", "pcm_f32le")), expected, atol=1e-6)
    np.testing.assert_allclose(load_audio((sound, 44100), RATE), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        *((kind, kind) for kind in ("mp3", "piped mp3", "bare mp3", "opus", "wav", "m4a")),
        ("vorbis", "opus"),
    ],
)
def test_joined_files_are_read_whole(first, second):
    other = saved(second, 24000, 880, layout="mono")
    expected = [440] * SECONDS + [880] * SECONDS + [440] * SECONDS
    assert pitches(read(saved(first) + other + saved(first))) == expected


@pytest.mark.parametrize("form", ["aiff", "au", "caf", "w64"])
def test_joined_files_of_plain_samples_are_read_whole(form):
    codec = "pcm_s16le" if form == "w64" else "pcm_s16be"
    parts = [encoded(tone(1, RATE, pitch), RATE, form, codec) for pitch in (440, 880)]
    assert pitches(read(b"".join(parts))) == [440, 880]


def test_a_wav_whose_header_was_not_brought_up_to_date_is_refused():
    whole, start = (encoded(tone(n, RATE), RATE, "wav", "pcm_s16le") for n in (3, 1))
    header = start.index(b"data") + 8
    with pytest.raises(WgtorchError, match="past the length that its header states"):
        read(start[:header] + whole[header:])


def test_an_rf64_file_is_held_to_its_length():
    content = saved("wav", rf64="always")
    assert pitches(read(content)) == [440] * SECONDS
    with pytest.raises(WgtorchError, match="cut off"):
        read(content[: len(content) // 2])


def test_joined_flacs_are_refused():
    with pytest.raises(WgtorchError, match="joined to another file"):
        read(saved("flac") + saved("flac", 24000, 880, layout="mono"))


def test_tags_are_not_damage():
    art = np.random.default_rng(0).bytes(2**14)
    old, new = b"TAG" + bytes(125), b"ID3\x04\0\0\0\x01\0\0" + art
    assert pitches(read(saved("mp3") + old + new + saved("mp3") + old)) == [440] * 2 * SECONDS
    for tail in (old, new, bytes(3000), b"APETAGEX" + art[:500] + old):
        for kind in ("mp3", "opus", "flac", "wav"):
            assert pitches(read(saved(kind) + tail)) == [440] * SECONDS


@pytest.mark.parametrize("kind", [*list(KINDS)[:10], "piped flac", "Safari's mp4"])
def test_a_file_that_is_cut_off_is_refused(kind):
    with pytest.raises(WgtorchError, match=r"cut off after [012]\.\d s|may be cut off"):
        read(saved(kind)[: len(saved(kind)) // 2 + 7])


@pytest.mark.parametrize(
    "kind", [kind for kind in KINDS if not any(raw in kind for raw in ("wav", "aiff"))]
)
def test_a_file_with_a_hole_is_refused(kind):
    content = bytearray(saved(kind))
    middle = len(content) // 2
    content[middle : middle + 3000] = bytes(3000)
    with pytest.raises(WgtorchError, match=r"(damaged|cut off) after [012]\.\d s"):
        read(bytes(content))


@pytest.mark.parametrize("rate", [8000, RATE, 96000])
def test_one_sample_is_a_recording(rate):
    assert 1 <= len(read(encoded(np.float32([0.5]), rate, "wav", "pcm_s16le", "mono"))) <= 2


def test_a_file_with_no_sound_is_refused():
    film = encoded(tone(1, RATE), RATE, "mp4", None, video=True)
    header = encoded(np.float32([0]), RATE, "wav", "pcm_s16le", "mono", pipe=True)[:-2]
    for content, cause in [(film, "no sound"), (header, "no sound"), (b"", "is empty")]:
        with pytest.raises(WgtorchError, match=cause):
            read(content)


def test_file_objects_are_read_from_where_they_stand():
    expected, file = read(saved("m4a")), io.BytesIO(b"other" + saved("m4a"))
    file.seek(5)
    for source in (file, SimpleNamespace(read=io.BytesIO(saved("m4a")).read)):
        np.testing.assert_array_equal(load_audio(source, RATE), expected)
    assert not file.closed
    with pytest.raises(WgtorchError, match="open it with 'rb'"):
        load_audio(io.StringIO("RIFF"), RATE)


@pytest.mark.skipif(sys.platform != "linux", reason="needs named pipes, and names that are bytes")
def test_a_named_pipe_whose_name_is_not_utf_8(tmp_path):
    os.mkfifo(path := tmp_path / os.fsdecode(b"caf\xe9.m4a"))
    threading.Thread(target=path.write_bytes, args=[saved("m4a")], daemon=True).start()
    assert pitches(load_audio(path, RATE)) == [440] * SECONDS


def test_a_path_is_only_a_local_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.mp3").write_bytes(saved("mp3"))
    for address in ("file:a.mp3", "concat:a.mp3|a.mp3"):
        with pytest.raises(WgtorchError, match=r"no such file|cannot read it"):
            load_audio(address, RATE)
    for name, text in {
        "a.ffconcat": "ffconcat version 1.0\nfile a.mp3\n",
        "a.m3u8": "#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\na.mp3\n#EXT-X-ENDLIST\n",
    }.items():
        (tmp_path / name).write_text(text)
        with pytest.raises(WgtorchError, match="cannot read it as audio"):
            load_audio(name, RATE)


def test_a_long_recording_is_not_held_in_memory():
    hour = np.broadcast_to(np.float32(0.25), 3600 * RATE // 4)
    tracemalloc.start()
    with Recording((hour, RATE), RATE) as recording:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert (len(recording), recording[-2:].tolist()) == (len(hour), [0.25, 0.25])
    assert peak < hour.nbytes / 2
