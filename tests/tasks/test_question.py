"""Extractive question answering, against a search of every span of the model's own logits."""

import itertools

import pytest
import torch
import transformers

from tests.tasks.checkpoints import LONG
from tests.tasks.several import byte_reader, exported, folder_of, reader, verdicts
from wgtorch import Pipeline, WgtorchError


def searched(name, question, context, window, overlap):
    """Every span's best score, by the characters of its whole words."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(name)
    options = {"truncation": "only_second", "max_length": window, "stride": overlap}
    windows = tokenizer(question, context, return_overflowing_tokens=True, **options)
    whole, found = tokenizer(question, context), {}
    for n, encoding in enumerate(windows.encodings):
        with torch.no_grad():
            logits = model(**{k: torch.tensor([windows[k][n]]) for k in whole})
        own = [at for at, text in enumerate(encoding.sequence_ids) if text == 1]
        starts, ends = (each[0, [*own, 0]].softmax(0).tolist() for each in logits[:2])
        words = [whole.word_to_chars(0, encoding.word_ids[at], sequence_index=1) for at in own]
        for a, b in itertools.combinations_with_replacement(range(len(own)), 2):
            place = words[a].start, words[b].end
            if b - a < 15:
                found[place] = max(found.get(place, 0), starts[a] * ends[b])
    return sorted(found.items(), key=lambda each: -each[1])


def assert_best(spans, context, expected):
    assert [(s.start, s.end) for s in spans] == [place for place, _ in expected[: len(spans)]]
    assert [s.score for s in spans] == pytest.approx([s for _, s in expected[:5]], rel=1e-3)
    assert all(span.text == context[span.start : span.end] for span in spans)


def test_the_best_spans_of_every_window(device, command):
    assert set(verdicts(reader)) == {"right"}
    pairs = [
        ("a cat", "  The dogs  sat, é 🙂 far."),
        ("dogs", f"{LONG} Far {LONG[::-1]} {LONG} mat"),
    ]
    with Pipeline(exported(reader), device) as read:
        for spans, pair in zip(read(pairs), pairs, strict=True):
            assert_best(spans, pair[1], searched(folder_of(reader), *pair, 40, 20))
        assert read(pairs[0], top=1) == read(pairs[0])[:1]
        assert read(("cat " * 30, LONG))  # The windows overlap less.
        for given, cause in [
            ("a cat", "a question and its context"),
            (("a cat", " "), "the context is empty"),
            (("", "a cat"), "the question is empty"),
            (("cat " * 37, "a cat"), "no room for a context in 40 tokens"),
        ]:
            with pytest.raises(WgtorchError, match=cause):
                read(given)
        best = read(pairs[0])[0]
    exported(reader).save("reader")
    (answer,) = command("run", "reader", "--text", *pairs[0], "--json").json["answers"]
    assert answer["question"][0] == pytest.approx(vars(best))
    assert best.text in command("run", "reader", "--text", *pairs[0]).out


@pytest.mark.slow
def test_a_reader_of_byte_pairs_verifies_in_fp16(command):
    assert set(verdicts(byte_reader)) == {"right"}
    exported(byte_reader).save("wide")
    assert command("convert", "wide", "--fp16", "-o", "p").status == 0
    source = f"hf:{folder_of(byte_reader)}"
    checked = command("verify", "p", "--text", "a cat", LONG, "--model", source)
    assert checked.status == 0, checked.out + checked.err
    assert "is transformers's" in checked.out
    assert "with the module in the program's place" in checked.out


@pytest.mark.slow
def test_the_distilled_squad_model(command):
    name = "distilbert/distilbert-base-cased-distilled-squad"
    made = command("export", f"hf:{name}", "--size", "length=1..48", "--size", "batch=1", "-o", "p")
    assert made.status == 0, made.err
    filler = "".join(
        f"In {1700 + n} the harvest was {n} per cent larger than usual. " for n in range(3)
    )
    context = f"{filler}The lighthouse was built by Zoë Krzyżewski in 1843. It still stands."
    question = "Who built the lighthouse?"
    (answer,) = command("run", "p", "--text", question, context, "--json").json["answers"]
    (place, score), *_ = searched(name, question, context, 48, 24)
    best = answer["question"][0]
    assert (best["text"], best["start"], best["end"]) == ("Zoë Krzyżewski", *place)
    assert best["score"] == pytest.approx(score, abs=1e-4)
