"""The cases that hold Python and JavaScript to the same answers. To add one, add a row.

`FUNCTIONS` need no GPU, and all run in one Node process. `ANSWERS` go through `Pipeline` and
`pipeline`, where a program costs about a second and a further row for it next to nothing.
"""

import dataclasses
import io
import json
import subprocess
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pytest
import skimage.data
from PIL import Image

import wgtorch
from tests.generation import seeing
from tests.speech import models as speech
from tests.tasks import looking, painters, programs, several, voices
from tests.tasks.checkpoints import LONG
from tests.web import programs as networks
from tests.web.tools import tool
from tests.web.twins import CONVERSIONS, near, plain, sent
from wgtorch.program.vision import Patching
from wgtorch.tasks import scores, subtitles, voice
from wgtorch.tasks.inputs import audio, lengths
from wgtorch.tasks.task import kinds
from wgtorch.web.scripts import PACKAGE


class Case(NamedTuple):
    """With `refused`, both must raise an error that has those words."""

    given: Any
    options: dict | None = None
    refused: str | None = None
    tolerance: float = 1e-4


CAT = Image.fromarray(skimage.data.chelsea()[:230:10, :290:10])
CLEAR_CAT = Image.merge(
    "RGBA", (*CAT.split(), CAT.split()[0].point(lambda n: n * 7 % 256 * (n % 2)))
)
TONE = np.sin(np.arange(1600) ** 1.5 / 300).astype(np.float32)
CUES = [
    subtitles.Segment(0, 1.5, "a\n\nb --> <c>"),
    subtitles.Segment(3599.9996, 3723.04, "é & 猫"),
]
ROWS = [[4, 6, 12, 10, 0.9, 0.1], [4, 6, 12, 10.5, 0.8, 0.1], [0, 4, 2, 6, 0.1, 0.3]]

# A module of runtime/js/src with one of its exports, Python's function, and the arguments.
SIDES = [(1, 1), (42, 70), (200, 1), (41, 8200), (451, 300), (4032, 3024)]


def grid_of(picture, vision, patching):
    columns, rows = patching.grid((picture["width"], picture["height"]))
    return {"columns": columns, "rows": rows, "count": columns * rows}


FUNCTIONS = [
    *(
        ("generation/tiles.js:gridOf", grid_of, {"width": w, "height": h}, {"count": 999}, patching)
        for w, h in SIDES
        for patching in (Patching(28, 3136, 10**5), Patching(32, 2**16, 2**19))
    ),
    ("tasks/scores.js:chances", scores.chances, np.float32([2, -1, 0.5]), None),
    ("tasks/scores.js:chances", scores.chances, np.float32([0.25, 0.75]), None),
    ("tasks/scores.js:chances", scores.chances, np.float32([-3]), None),
    ("tasks/scores.js:chances", scores.chances, np.float32([900, -900]), "sigmoid"),
    *(("tasks/inputs/lengths.js:holding", lengths.holding, range(4, 17, 3), n) for n in (0, 8, 99)),
    *(("tasks/inputs/lengths.js:rounded", round, number) for number in (0.5, 1.5, -2.5, 2.6)),
    *(("tasks/inputs/placement.js:place", *row) for row in looking.placements()),
    ("tasks/inputs/audio.js:standardised", audio.standardised, TONE),
    *(("tasks/voice.js:partsOf", voice.parts_of, t) for t in ("A. B?\nC。D", "two 𐐨 five", "abc")),
    ("tasks/inputs/audio.js:windows", audio.windows, TONE[:100], 48, 4),
    *(("tasks/subtitles.js:subtitles", subtitles.subtitles, CUES, to) for to in subtitles.SUFFIXES),
]


def told(program, **settings):
    task = program.metadata["task"] | settings
    return dataclasses.replace(program, metadata={**program.metadata, "task": task})


NOISE = np.random.default_rng(0).normal(size=(1, 4, 8, 8)).astype(np.float32)
PAINTING = [
    Case(text, options, tolerance=1)
    for text, options in (
        ("A red fox!", {"steps": 3, "seed": 2**40 + 1}),
        ("Zoë's owl. " * 99, {"steps": 2, "seed": 1, "negative_prompt": "snow", "latents": NOISE}),
        ("", {"steps": 1, "seed": 1, "guidance": 0}),
    )
]

# What makes a program, and the cases for it. A name starts with its task.
ANSWERS = {
    "labels of texts": (
        programs.sentiment,
        Case("Good, GOOD"),
        Case(["bad", "good bad good"], {"top": 1}),
        Case("bad " * 15, refused="has 17 tokens, and this model takes 16"),
        Case("good", {"top": -1}, refused="top must be 0 or more"),
        Case("good", {"language": "en"}, refused="takes no language"),
        Case(CAT, refused="reads text"),
    ),
    "spans": (programs.names, Case("Zoe\u0308  Lee, <b>Ann Ann [SEP] PARIS"), Case("good")),
    "labels of pairs that are cut": (
        lambda: told(programs.sentiment(), pairs=True, truncate="left"),
        Case([("good", "bad bad"), ("good " * 20, "bad " * 9), ("good " * 9, "bad " * 9)]),
        Case([("good " * 2000, "bad " * 1500), ("good", "")]),
    ),
    "labels of pairs with no types": (
        programs.sentiment,
        Case([("good", "bad")], refused="token_type_ids"),
    ),
    "labels of a model that reads its padding": (
        lambda: told(programs.sentiment(6), padding="none"),
        Case("good good bad good"),
        Case("good", refused="padding it to 6 would change"),
    ),
    "spans of transformers' words": (
        lambda: told(programs.names(), words="transformers", unknown_token=1),
        Case("Zoe\u0308  Lee, Ann ?Ann in PARIS"),
    ),
    "embedding with prompts": (
        lambda: programs.embedder(
            8, padding="left", truncate="right", prompt="bad ", prompts={"My_own": "good "}
        ),
        Case("good"),
        Case("bad good " * 2000, {"prompt_name": "My_own"}),
        Case("good", {"prompt": ""}),
        Case("good", {"prompt_name": "other"}, refused="no prompt called 'other'"),
    ),
    "embedding": (lambda: programs.embedder(8), Case("good bad good")),
    "embedding of length 1": (
        lambda: programs.embedder(pooling="max", normalise=True),
        Case("good bad"),
    ),
    "zero_shot of pictures": (
        partial(several.exported, several.clip),
        Case(CAT, {"labels": ["a cat", "Two  DOGS!", "é 猫 $&"]}),
        Case([CAT, CAT], {"labels": ["a cat", "a mat"], "template": "{} sat", "top": 1}),
        Case(CAT),
        Case("A cat's mat, 42", {"embed": "text"}),
        Case(CAT, {"labels": []}, refused="one or more texts"),
    ),
    "labels of an NLI model": (
        partial(several.exported, several.nli),
        Case("the cat sat", {"labels": ["cat", "a dog", "mat"]}),
        Case("the cat sat " * 900, {"labels": ["cat", "a dog"], "multi_label": True}),
        Case("a dog", {"labels": ["cat"], "template": "on {}"}),
        Case("a dog", {"labels": ["cat " * 30]}, refused="more than this model's 24 tokens"),
    ),
    "question": (
        partial(several.exported, several.reader),
        Case([("a cat", "  The dogs  sat, é far."), ("dogs", f"{LONG} Far {LONG[::-1]} {LONG}")]),
        Case([("cat " * 30, LONG)], {"top": 2}),
        Case([("cat", " ")], refused="context is empty"),
        Case("a cat", refused="reads a pair of texts"),
    ),
    "click_mask": (
        partial(several.exported, several.sam),
        Case(CAT, {"points": [[20, 9]]}),
        Case(CAT, {"points": [[3, 4], [9, 9]], "negative_points": [[25, 20]]}),
        Case(CAT.rotate(90, expand=1), {"box": [2, 3, 20.5, 21], "points": [[9, 9]]}),
        Case(CAT, {"box": [2, 3, 20.5, 21]}),
        Case(CAT.resize((9, 60)), {"points": [[3, 9]]}),  # Padding must be exactly 0.
        Case(CAT, {"points": [[9, 24]]}, refused="outside the picture, which is 29 x 23"),
        Case(CAT, refused="say what to mask"),
    ),
    "transcript": (
        programs.speller,
        Case((programs.spoken("AA_A|B_b" * 5 + "|AB"), programs.RATE)),
        Case((programs.spoken("A_B|b", 44100), 44100)),
    ),
    "transcript of Whisper": (
        lambda: speech.transcriber(
            condition_on_prev_tokens=True,
            lang_to_id={"<|de|>": speech.TOKEN["de"], "<|zh|>": speech.TOKEN["fr"]},
        ),
        Case((speech.sound(1.73), 16000)),
        Case((speech.sound(1.73), 16000), {"timestamps": "segment", "prompt": "A cat."}),
        Case((speech.sound(0.6), 16000), {"language": "de", "task": "translate"}),
        Case(
            (speech.sound(1.73), 16000), {"timestamps": "word", "task": "translate", "prompt": "Hi"}
        ),
        Case((speech.sound(0.6), 16000), {"timestamps": "word", "language": "zh"}),
        Case((TONE, 16000), {"timestamps": "letter"}, refused="timestamps must be"),
        Case((TONE, 16000), {"prompt": "<|en|>"}, refused="control tokens"),
    ),
    "labels of pictures": (networks.classifier, Case(CAT, {"top": 2}, tolerance=2e-3)),
    "picture": (programs.upscaler, Case(CAT, tolerance=1), Case(CLEAR_CAT, tolerance=1)),
    "picture in windows": (lambda: programs.upscaler(window=8), Case(CAT, tolerance=1)),
    **{
        f"features {name}": (partial(looking.echo, *how), Case(CAT), Case(CAT.rotate(90, expand=1)))
        for name, how in looking.PREPARATIONS.items()
    },
    "mask": (partial(looking.mapper, "mask", 3), Case(CAT)),
    "mask of one channel": (partial(looking.mapper, "mask", 1), Case(CAT)),
    "depth": (partial(looking.mapper, "depth", 1), Case(CAT)),
    "boxes of queries": (
        programs.finder,
        Case(CAT),
        Case(CAT, {"threshold": 0.9}),
        Case(CAT, {"threshold": 50}, refused="for 50%, give 0.5"),
    ),
    "boxes of rows": (
        lambda: networks.detector(ROWS, task={"answer": "boxes"}),
        Case(CAT, {"threshold": 0.2}),
    ),
    "caption": (
        partial(seeing.exported, seeing.trocr),
        Case(CAT),
        Case(CAT, {"max_new_tokens": 2}),
    ),
    **{
        f"diffusion {make.__name__}": (partial(several.exported, make), *PAINTING)
        for make in (painters.stable_diffusion, painters.xl_turbo, painters.sd3)
    },
    "voice": (
        partial(several.exported, voices.mms),
        Case(" Kick, the  BOOKKEEPER! <unk> İ ț 7 ", {"seed": 2**40 + 1, "speed": 0.7}, None, 1e-3),
        Case("the red dog runs " * 16 + "home. And back.", {"seed": 1}, tolerance=1e-3),
    ),
}
SLOW = ("zero_shot", "labels of an NLI model", "click_mask", "caption", "diffusion", "voice")
"""The starts of those whose export takes more than a few seconds."""


@pytest.fixture(scope="module")
def from_node():
    code = f"""{CONVERSIONS}
        import {{ json }} from "node:stream/consumers";
        const results = [];
        for (const [name, ...given] of await json(process.stdin)) {{
            const [file, exported] = name.split(":");
            const call = async () => (await import(`./src/${{file}}`))[exported](...revived(given));
            results.push(await call().then(plain).catch((error) => error.stack));
        }}
        console.log(JSON.stringify(results));
    """
    calls = json.dumps([[name, *map(sent, given)] for name, _, *given in FUNCTIONS])
    command = [tool("node"), "--input-type=module", "--eval", code]
    return json.loads(subprocess.check_output(command, cwd=PACKAGE, input=calls.encode()))


@pytest.mark.parametrize("row", range(len(FUNCTIONS)), ids=[row[0] for row in FUNCTIONS])
def test_functions(from_node, row):
    _, function, *given = FUNCTIONS[row]
    assert from_node[row] == near(plain(function(*given)), 1e-4)


ASK = f"""async ([url, cases]) => {{ {CONVERSIONS}
    const answer = await (await import(`${{url}}pipeline.js`)).pipeline();
    const asked = cases.map((each) => answer(...revived(each)).then(plain));
    const explain = (error) => `${{error.code}}: ${{error.stack}}`;
    const answers = await Promise.all(asked.map((each) => each.catch(explain)));
    answer.destroy();
    return answers;
}}"""


def test_every_task_has_cases():
    assert {name.split()[0] for name in ANSWERS} == set(kinds())


@pytest.mark.filterwarnings("ignore:the prompt was cut")
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * n.startswith(SLOW)) for n in ANSWERS]
)
def test_answers(page, site, device, name):
    make, *cases = ANSWERS[name]
    url = site.publish(f"twins/{name}", program := make(), demo=False)
    found = page.evaluate(ASK, [url, [[sent(c.given), sent(c.options or {})] for c in cases]])
    with wgtorch.Pipeline(program, device) as pipeline:
        for case, answer in zip(cases, found, strict=True):
            given = io.BytesIO(case.given) if isinstance(case.given, bytes) else case.given
            if case.refused:
                with pytest.raises(wgtorch.WgtorchError, match=case.refused):
                    pipeline(given, **case.options or {})
                assert answer.startswith("usage: ")
                assert case.refused in answer
            else:
                assert answer == near(plain(pipeline(given, **case.options or {})), case.tolerance)


SOURCES = """async ([pictures, sounds, file, samples]) => {
    const { pipeline } = await import(`${pictures}pipeline.js`);
    const [classify, transcribe] = await Promise.all([pipeline(), pipeline(sounds)]);
    const blob = new Blob([Uint8Array.from(file)]), bitmap = await createImageBitmap(blob);
    const image = Object.assign(new Image(), { src: URL.createObjectURL(blob) });
    const canvas = Object.assign(document.createElement("canvas"), { width: 29, height: 23 });
    const pen = canvas.getContext("2d");
    pen.drawImage(bitmap, 0, 0);
    const frame = new VideoFrame(canvas, { timestamp: 0 });
    const sources = [image, blob, bitmap, canvas, pen.getImageData(0, 0, 29, 23), frame, bitmap];
    const answers = await Promise.all(sources.map((source) => classify(source)));
    frame.close();
    const { length } = samples;
    const sound = new AudioBuffer({ length, numberOfChannels: 2, sampleRate: 48e3 });
    sound.copyToChannel(Float32Array.from(samples, (value) => 2 * value), 1);
    return [answers, await transcribe(sound)];
}"""


def test_what_pages_have_gives_the_files_answer(page, site):
    urls = [
        site.publish(f"twins/{make.__name__}", make(), demo=False)
        for make in (networks.classifier, programs.speller)
    ]
    CAT.save(file := io.BytesIO(), "PNG")
    samples = programs.spoken("AB|b", 48000).tolist()
    answers, text = page.evaluate(SOURCES, [*urls, list(file.getvalue()), samples])
    assert answers[1][0]["label"] == "red"
    assert answers == [answers[1]] * 7
    assert text == "AB <b>"
