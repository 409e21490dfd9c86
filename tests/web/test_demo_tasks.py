"""Each task on the bundled page, against the same program in Python."""

import dataclasses
import io
from urllib.parse import urlsplit

import numpy as np
import pytest
import skimage.data
import soundfile
from PIL import Image
from playwright.sync_api import expect

import wgtorch
from tests.operators.variable import size
from tests.tasks import looking, programs
from tests.web.visiting import HOSTILE, choose, drop, on_a_phone, png, scores, settle, visit


def read(page, text):
    page.fill("#text", text)
    page.click("#read")
    page.wait_for_selector("body[data-state=ready]")


def wav(samples, rate):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, "FLOAT", format="WAV")
    return file.getvalue()


def downloads(page):
    names = page.evaluate("performance.getEntriesByType('resource').map(({ name }) => name)")
    return {urlsplit(name).path.rpartition("/")[2] for name in names}


def test_labels_of_a_text_which_is_never_cut(page, site):
    visit(page, site.publish("sentiment", programs.sentiment(16, ["sad", HOSTILE])))
    page.fill("#text", "Good, GOOD")
    page.press("#text", "Enter")
    settle(page)
    assert scores(page) == [(HOSTILE, "88.1%"), ("sad", "11.9%")]
    read(page, "bad " * 15)
    assert "has 17 tokens, and this model takes 16" in page.text_content("#error")
    assert scores(page) == []
    assert "tokenizers.js" in downloads(page)
    unneeded = {"jinja.js", "generate.js", "verify.js", "frame.js", "audio.js", "chatting.js"}
    assert not unneeded & downloads(page)


def test_spans_are_marked_in_the_original(page, site):
    with on_a_phone(page):
        visit(page, site.publish("names", programs.names()))
        read(page, text := "🙂 Zoe\u0308  Lee, <b>Ann Ann [SEP] PARIS")
        assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.text_content("#marked") == text
    assert page.locator("mark").all_text_contents() == ["Zoe\u0308  Lee", "Ann", "Ann", "PARIS"]
    assert scores(page)[-1] == ("PARIS · LOC", "83.4%")


def test_a_reranker_ranks_passages_and_counts_those_cut(page, site):
    program = programs.sentiment(scores="none")
    task = program.metadata["task"] | {"pairs": True, "reranker": True, "truncate": "right"}
    program = dataclasses.replace(program, metadata={**program.metadata, "task": task})
    visit(page, site.publish("reranker", program))
    read(page, "good\ngood\nbad bad bad\n" + "ann " * 20)
    assert [label for label, _ in scores(page)][:2] == ["bad bad bad · sad", "good · glad"]
    assert "Cut to the model's length: 1 of 3" in page.text_content("body")


def test_similarities(page, site):
    visit(page, site.publish("embedder", programs.embedder(8)))
    read(page, f"good\nbad\n\ngood bad\n{HOSTILE[:6]} good")
    assert scores(page) == [
        (f"{HOSTILE[:6]} good", "1.000"),
        ("good bad", "0.600"),
        ("bad", "0.000"),
    ]


def test_a_long_stereo_file_and_then_the_microphone(page, site):
    visit(page, site.publish("speller", programs.speller()))
    sound = programs.spoken("AA_A|B_b" * 5 + "|AB", 44100)
    choose(page, wav(np.stack([sound + 0.15, sound - 0.15], 1), 44100), "#sound-file")
    assert page.text_content("#transcript") == "AA B<b>" * 5 + " AB"
    choose(page, b"no sound", "#sound-file", "a.wav")
    assert "cannot read a.wav as audio" in page.text_content("#error")
    assert not {"tokenizers.js", "frame.js"} & downloads(page)

    # Its square wave is at the level of a letter half of the time.
    page.evaluate("""() => {
        navigator.mediaDevices.getUserMedia = async () => {
            const context = new AudioContext(), sink = context.createMediaStreamDestination();
            const tone = new OscillatorNode(context, { type: "square", frequency: 5 });
            tone.connect(new GainNode(context, { gain: 0.7 })).connect(sink);
            tone.start();
            window.heard = () => context.currentTime;
            return (window.stream = sink.stream);
        };
    }""")
    page.click("#microphone")
    page.wait_for_function("window.heard?.() > 0.8")
    page.click("text=Stop recording")
    expect(page.locator("#transcript")).not_to_contain_text("AA B<b>AA")
    settle(page)
    assert page.evaluate("stream.active") is False
    assert page.text_content("#transcript").strip("AB<b> ") == ""
    assert page.text_content("#transcript")


@pytest.mark.parametrize(
    "sides",
    [
        (16, 12),
        pytest.param((4 * size("h", 1, 16, 2), size("w", 2, 20, 8)), marks=pytest.mark.slow),
    ],
)
def test_a_picture_in_tiles_is_saved_as_python_makes_it(page, site, device, tmp_path, sides):
    program, pixels = programs.upscaler(sides), skimage.data.chelsea()[:230:10, :290:10]
    visit(page, site.publish(tmp_path.name, program))
    choose(page, png(pixels))
    assert page.text_content("#picture-note") == "29 \xd7 23 to 58 \xd7 46"
    with page.expect_download() as saved:
        page.click("#save")
    with wgtorch.Pipeline(program, device) as upscale:
        expected = np.asarray(upscale(Image.fromarray(pixels)), int)
    assert np.abs(np.asarray(Image.open(saved.value.path()).convert("RGB")) - expected).max() <= 1


def test_a_transparent_picture_is_saved_with_no_dark_rim(page, site, device):
    pixels = np.full((20, 24, 4), 250, np.uint8)
    pixels[..., 3] = np.clip(np.arange(24) * 23 - 160, 0, 255)
    visit(page, site.publish("transparent", program := programs.upscaler()))
    choose(page, png(pixels))
    with page.expect_download() as saved:
        page.click("#save")
    with wgtorch.Pipeline(program, device) as upscale:
        expected = np.asarray(upscale(Image.fromarray(pixels)), int)
    assert (expected[2:-2, 2:-2, :3] == 250).all()
    assert np.abs(np.asarray(Image.open(saved.value.path())) - expected).max() <= 1


def test_the_upscaler_outlives_an_unreadable_file_and_stops(page, site):
    visit(page, site.publish("stopping", programs.upscaler()))
    drop(page, png(np.zeros((1500, 1500, 3))))
    expect(page.locator("#picture-note")).to_contain_text("Tile", timeout=60_000)
    drop(page, b"no picture")
    expect(page.locator("#error")).to_contain_text("cannot read dropped", timeout=60_000)
    reached = page.text_content("#picture-note")
    expect(page.locator("#picture-note")).not_to_have_text(reached, timeout=60_000)
    page.locator("#viewer").get_by_text("Stop", exact=True).click()
    page.wait_for_selector("body[data-state=ready]")
    assert page.text_content("#picture-note") == "Stopped before the last tile"
    assert page.is_hidden("#save")


def test_features_are_compared_with_earlier_pictures(page, site, device):
    program = looking.echo(*looking.PREPARATIONS["in proportion"])
    pictures = [skimage.data.chelsea()[:240:8, n : n + 360 : 8] for n in (0, 40)]
    visit(page, site.publish("features", program))
    choose(page, png(pictures[0]), name=HOSTILE)
    choose(page, png(pictures[1]))
    with wgtorch.Pipeline(program, device) as features:
        a, b = features([Image.fromarray(each) for each in pictures])
    assert scores(page) == [(HOSTILE, f"{a @ b / np.linalg.norm(a) / np.linalg.norm(b):.3f}")]


def test_boxes_of_queries_at_the_size_that_the_model_asks(page, site):
    shape = (1, 3, size("height", 4, 40, 16), size("width", 4, 40, 16))
    program = programs.finder([HOSTILE, "dog"], shape=shape, image={"edges": [20, 33]})
    visit(page, url := site.publish("finder", program))
    choose(page, content := png(np.zeros((50, 100, 3))))
    assert scores(page) == [("dog", "100.0%"), (HOSTILE, "84.4%")]
    style = page.evaluate("document.querySelector('.box:last-child').style.cssText")
    assert "left: 62.5%; top: 0%; width: 25%; height: 100%" in style
    given = page.evaluate(
        f"import('{url}demo/page.js').then(({{ session }}) => session.last[0].shape)"
    )
    assert given == [*wgtorch.load_image(io.BytesIO(content), shape, program.metadata).shape]
    assert given == [1, 3, 16, 33]


def test_a_chat_streams_stops_and_goes_on(page, site):
    visit(page, url := site.publish("conversation", programs.reciter()))
    said = []
    for words in (HOSTILE, "And?"):
        page.fill("#message", words)
        page.press("#message", "Enter")
        page.wait_for_function(
            "(n) => messages.children[n]?.textContent.length > 9", arg=len(said) + 1
        )
        page.click("#send:text-is('Stop')")
        settle(page)
        reply = page.locator("#messages li").last
        assert ("<i>é " * 999).startswith(reply.text_content())
        assert reply.get_attribute("data-note") == "Stopped."
        said += [words, reply.text_content()]
    assert page.locator("#messages li").all_text_contents() == said
    prompt = "user:{}assistant:{}user:{}assistant:".format(*said)
    outcome = page.evaluate(f"import('{url}demo/page.js').then((p) => p.session.generator.outcome)")
    assert outcome["promptTokens"] == len(prompt.encode())
    assert float(page.text_content("#pace")) > 0
    expect(page.locator("#send")).to_be_focused()

    page.fill("#message", "x" * 4096)
    page.click("#send")
    expect(page.locator("#error")).to_contain_text("leaves no room")
    assert page.input_value("#message") == "x" * 4096
    page.click("#forget")
    expect(page.locator("#messages li")).to_have_count(0)
    assert page.evaluate("window.hacked") is None
