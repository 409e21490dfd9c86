"""Each task from Python and from `wgtorch run`, on programs whose answers are plain."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.ndimage
import soundfile
from PIL import Image

from tests.operators.variable import size
from tests.tasks import programs
from tests.web.programs import classifier, detector, mixer
from wgtorch import Pipeline, WgtorchError
from wgtorch.cli.input_files import read_inputs
from wgtorch.runtime.inputs import input_ports
from wgtorch.tasks.labels import Label
from wgtorch.tasks.spans import Span

LONG = "AA_A|B_b" * 5 + "|AB"
SURE = np.exp(3) / (np.exp(3) + 4)


def with_task(program, **task):
    return dataclasses.replace(program, metadata={**program.metadata, "task": task})


@pytest.mark.parametrize("length", [None, 16])
def test_labels_of_a_text_which_is_never_cut(device, length):
    with Pipeline(programs.sentiment(length), device) as classify:
        glad = pytest.approx(1 / (1 + np.exp(-2)))
        assert classify(["Good, GOOD", "bad " * 14], top=1) == [
            [Label("glad", glad)],
            [Label("sad", pytest.approx(1, abs=1e-5))],
        ]
        with pytest.raises(WgtorchError, match="has 17 tokens, and this model takes 16"):
            classify("bad " * 15)
        with pytest.raises(WgtorchError, match="reads text, not int"):
            classify(3)


@pytest.mark.parametrize(("scores", "expected"), [("sigmoid", [0.8808, 0.5]), ("none", [2, 0])])
def test_scores_follow_the_recorded_function(device, scores, expected):
    with Pipeline(programs.sentiment(scores=scores), device) as classify:
        assert [each.score for each in classify("good good")] == pytest.approx(expected, abs=1e-4)


def test_spans_are_whole_words_of_the_original(device):
    with Pipeline(programs.names(), device) as find:
        assert find("🙂 Zoë  Lee, Ann Ann in PARIS.") == [
            Span("PER", pytest.approx(SURE), "Zoë  Lee", 2, 10),
            Span("PER", pytest.approx(SURE), "Ann", 12, 15),
            Span("PER", pytest.approx(SURE), "Ann", 16, 19),
            Span("LOC", pytest.approx(SURE), "PARIS", 23, 28),
        ]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.75, 1, 0]),
        ({"normalise": True}, [0.6, 0.8, 0]),
        ({"pooling": "first"}, [0, 0, 1]),
        ({"pooling": "last"}, [0, 0, -1]),
        ({"pooling": "max"}, [3, 4, 1]),
    ],
)
def test_pooling_leaves_padding_out(device, settings, expected):
    with Pipeline(programs.embedder(8, **settings), device) as embed:
        np.testing.assert_allclose(embed(["good bad"] * 2), [expected] * 2, atol=1e-6)


def test_run_on_texts(command):
    programs.embedder(max_tokens=5).save("e")
    report = command("run", "e", "--text", "good", "bad", "good bad", "--json", "-o", "e.npy").json
    assert report["similarities"][0] == pytest.approx([1, 0, 0.6])
    np.testing.assert_array_equal(np.load("e.npy"), [a["embedding"] for a in report["answers"]])
    lines = command("run", "e", "--text", "good", "bad", "good bad").out.splitlines()
    assert [line.split() for line in lines[1:]] == [["0.600", "good", "bad"], ["0.000", "bad"]]
    assert "6 tokens, and this model takes 5" in command("run", "e", "--text", "a b c d").err
    assert "takes --text" in command("run", "e").err

    programs.names().save("n")
    said = command("run", "n", "--text", "[bold]Ann Lee").out
    assert said.split() == ["83.4%", "PER", "Ann", "Lee", "6..13"]
    assert "writes no file" in command("run", "n", "--text", "Ann", "-o", "y.npy").err
    np.savez("x.npz", ids=[[4, 5]], attention_mask=[[1, 1]])
    assert command("run", "n", "-i", "x.npz", "--json").json["outputs"][0]["shape"] == [1, 2, 5]


@pytest.mark.parametrize("frames", [None, 12])
def test_a_recording_of_any_length_is_spelled(device, frames):
    with Pipeline(programs.speller(frames), device) as transcribe:
        assert transcribe((programs.spoken("|AA_AB"), programs.RATE)) == "AAB"
        assert transcribe((programs.spoken(LONG), programs.RATE)) == "AA B<b>" * 5 + " AB"
        for wrong, message in (
            (np.zeros(9, np.float32), "a file or a pair"),
            ((np.zeros(9, np.int16), 8000), "must be floats"),
            ((np.zeros(0), 8000), "no sound"),
            ((np.full(9, np.nan), 8000), "NaN"),
        ):
            with pytest.raises(WgtorchError, match=message):
                transcribe(wrong)


def test_run_on_a_stereo_file_of_another_rate(command):
    programs.speller().save("p")
    sound = programs.spoken(LONG, 44100)
    soundfile.write("a.flac", np.stack([sound + 0.15, sound - 0.15], 1), 44100)
    assert command("run", "p", "-i", "a.flac").out == "AA B<b>" * 5 + " AB\n"
    Path("b.m4a").write_bytes(bytes(99))
    assert "b.m4a: cannot read it as audio" in command("run", "p", "-i", "b.m4a").err
    assert "c.wav: no such file" in command("run", "p", "-i", "c.wav").err


def test_other_commands_take_a_recordings_first_window(tmp_path):
    program = programs.speller()
    soundfile.write(path := tmp_path / "a.wav", programs.spoken(LONG), programs.RATE, "FLOAT")
    with pytest.warns(UserWarning, match="only its first 0.6 s"):
        (given,) = read_inputs([path], input_ports(program), program.metadata)
    np.testing.assert_array_equal(given, [programs.spoken(LONG[:12])])


def test_a_bundles_references_may_come_from_a_recording(command):
    programs.speller().save("p")
    soundfile.write("a.wav", programs.spoken("AB"), programs.RATE)
    finished = command("bundle", "p", "-o", "site", "-i", "a.wav", "--verify")
    assert finished.status == 0, finished.err


def upscaled(pixels):
    blurred = scipy.ndimage.uniform_filter(pixels * 1.0, (3, 3, 1), mode="constant", cval=127.5)
    return blurred.repeat(2, 0).repeat(2, 1)


@pytest.mark.parametrize(
    "sides", [(16, 12), (4 * size("h", 1, 5, 2), size("w", 2, 40, 8))], ids=["fixed", "varying"]
)
def test_tiles_leave_no_seams(device, sides):
    pixels = np.random.default_rng(0).integers(256, size=(43, 29, 3), dtype=np.uint8)
    with Pipeline(programs.upscaler(sides), device) as upscale:
        assert np.abs(upscale(Image.fromarray(pixels)) - upscaled(pixels)).max() <= 0.501
        small = np.asarray(upscale(Image.fromarray(pixels[:5, :3])))
        assert small.shape == (10, 6, 3)
        assert np.abs(small - upscaled(pixels[:5, :3]))[:-2, :-2].max() <= 0.501


def test_run_writes_a_picture_with_its_transparency(command):
    programs.upscaler().save("p")
    Image.new("RGBA", (20, 9), (10, 200, 30, 99)).save("a.png")
    report = command("run", "p", "-i", "a.png", "-o", "b.png", "--json").json
    assert report["answers"] == [{"input": "a.png", "picture": {"width": 40, "height": 18}}]
    assert Image.open("b.png").getpixel((20, 9)) == (10, 200, 30, 99)
    assert "give -o out.png" in command("run", "p", "-i", "a.png").err
    assert (
        "cannot keep the picture's trans" in command("run", "p", "-i", "a.png", "-o", "b.jpg").err
    )
    assert command("run", "p", "-i", "a.png", "-o", "y.npy").status == 0
    assert np.load("y.npy").shape == (1, 3, 32, 32)


@pytest.mark.parametrize(("scores", "cat"), [("softmax", 0.8438), ("sigmoid", 0.8808)])
def test_run_lists_and_draws_boxes(command, scores, cat):
    programs.finder(scores=scores).save("p")
    Image.new("RGB", (400, 200)).save("a.png")
    (answer,) = command("run", "p", "-i", "a.png", "-o", "b.png", "--json").json["answers"]
    assert [[*box.values()] for box in answer["boxes"]] == [
        ["dog", pytest.approx(1, abs=0.02), 250, 0, 350, 200],
        ["cat", pytest.approx(cat, abs=1e-4), 0, 0, 200, 100],
    ]
    drawn = np.asarray(Image.open("b.png")).any(-1)
    assert [drawn[80, x] for x in (0, 100, 200, 225, 250)] == [True, False, True, False, True]
    said = command("run", "p", "-i", "a.png", "--threshold", "0.9").out
    assert said.split()[1:] == ["dog", "(250,", "0)", "to", "(350,", "200)"]


def test_rows_of_boxes_are_letterboxed_and_repeats_dropped(device):
    rows = [[4, 6, 12, 10, 0.9, 0.1], [4, 6, 12, 10.5, 0.8, 0.1], [4, 6, 12, 10, 0.1, 0.6]]
    with Pipeline(with_task(detector(rows), answer="boxes"), device) as find:
        boxes = [dataclasses.astuple(box) for box in find(Image.new("RGB", (64, 32)))]
    assert boxes == [
        ("class 0", pytest.approx(0.9), 16, 8, 48, 24),
        ("class 1", pytest.approx(0.6), 16, 8, 48, 24),
    ]


def test_labels_alone_make_a_classifier_and_a_users_own_key_is_left_alone(device):
    program = classifier()
    program = dataclasses.replace(program, metadata={**program.metadata, "task": "colours"})
    with Pipeline(program, device) as classify:
        assert classify(Image.new("RGB", (3, 3), "blue"))[0].label == "blue"


def test_run_gives_the_labels_of_scores_that_are_not_flattened(command):
    program = mixer(np.eye(3), then=lambda b, y: b.call("aten.mean.dim", y, [2, 3], True))
    dataclasses.replace(program, metadata={"labels": ["red", "green", "blue"]}).save("p")
    Image.new("RGB", (3, 3), "blue").save("a.png")
    assert "blue" in command("run", "p", "-i", "a.png", "--top", "1").out


def test_an_infinite_score_is_refused(device):
    with Pipeline(with_task(detector([[0, 0, 1, 1, np.inf]]), answer="boxes"), device) as find:  # noqa: SIM117
        with pytest.raises(WgtorchError, match="NaN or infinity"):
            find(Image.new("RGB", (3, 3)))


@pytest.mark.parametrize(
    ("make", "task", "message"),
    [
        (programs.unlabelled, {}, "records no task"),
        (classifier, {"answer": "poses"}, "must be one of .*labels, mask"),
        (classifier, {"answer": "labels", "pooling": "max"}, "no setting 'pooling'"),
        (classifier, {"answer": "labels", "scores": "tanh"}, "wrong setting"),
        (classifier, {"answer": "picture"}, r"but this model gives float32 \[1, 3\]"),
        (classifier, {"answer": "labels", "rate": 8000}, r"takes \[batch, length\]"),
        (programs.names, {"answer": "spans"}, "needs a tokenizer"),
        (programs.sentiment, {"answer": "labels"}, "takes no picture, and has no tokenizer"),
    ],
)
def test_a_task_that_does_not_fit_is_refused(make, task, message):
    with pytest.raises(WgtorchError, match=message):
        Pipeline(with_task(make(), **task))


@pytest.mark.slow
def test_a_pipeline_imports_no_torch(tmp_path):
    programs.sentiment().save(tmp_path)
    code = (
        "import sys, wgtorch\n"
        "print(wgtorch.Pipeline(wgtorch.load(sys.argv[1]))('good')[0].label, "
        "{'torch', 'transformers'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path]) == b"glad set()\n"
