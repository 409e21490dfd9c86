"""Reading replies, and the masks of grammars. No model runs here."""

import itertools
import json
import random
import re

import jsonschema
import numpy as np
import pytest
import transformers

from tests.generation.models import byte_tokenizer
from tests.generation.replies import FORMATS, SCHEMA, STOPS, TOOLS, with_markers
from wgtorch import WgtorchError
from wgtorch.exporter.generation.texts import tokenizing
from wgtorch.tasks.generation.calls import parameters_of
from wgtorch.tasks.generation.codec import Codec
from wgtorch.tasks.generation.constraints import Grammars
from wgtorch.tasks.generation.decoding import Outcome
from wgtorch.tasks.generation.markers import Format, Splitter
from wgtorch.tasks.generation.reply import Reader, Reply
from wgtorch.tasks.generation.schemas import schema_with_calls

END = 1


def codec_of(tokenizer):
    return Codec(tokenizing(tokenizer), 4096)


def reply_of(codec, ids, format, stops=()):
    reader = Reader(codec, format, stops, (), lambda token: token == END)
    return Reply((token for token in ids), Outcome(), reader, None, True, lambda: None)


def called(reply):
    return [tuple(call["function"].values()) for call in reply.tool_calls]


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_whether_its_markers_are_special_or_not(name):
    markers, prompt, written, reasoning, text, calls = FORMATS[name]
    for special in (True, False):
        codec = codec_of(with_markers(markers, special))
        format = Format(codec.added_tokens, prompt, True, parameters_of(TOOLS))
        reply = reply_of(codec, [*codec.encode(written), END], format)
        assert "".join(reply) == reply.text == text
        assert (reply.reasoning, called(reply)) == (reasoning, calls)


@pytest.mark.parametrize("name", FORMATS)
def test_a_reply_reads_the_same_wherever_its_pieces_divide(name):
    markers, prompt, written, *expected = FORMATS[name]
    written, seeded = written.replace("<s>", ""), random.Random(0)
    for count in range(6):
        splitter = Splitter(Format(markers.split(), prompt, True, parameters_of(TOOLS)))
        cuts = [0, *sorted(seeded.sample(range(len(written)), count)), len(written)]
        found = [each for a, b in itertools.pairwise(cuts) for each in splitter.push(written[a:b])]
        found += splitter.push("", last=True)
        texts = ["".join(v for k, v in found if k == kind) for kind in ("reasoning", "text")]
        calls = [tuple(v["function"].values()) for k, v in found if k == "call"]
        assert [*texts, calls] == expected


@pytest.mark.parametrize(("written", "stops", "text"), STOPS)
def test_no_part_of_a_stop_string_is_streamed(written, stops, text):
    codec = codec_of(byte_tokenizer())
    reply = reply_of(codec, codec.encode(written), Format(chat=True), stops)
    assert "".join(reply) == text
    assert reply.outcome.stop == (None if text == written else "stop")


def test_properties_finish_a_reply_unless_a_loop_has_begun():
    codec = codec_of(byte_tokenizer())
    whole, left = (reply_of(codec, codec.encode("abc"), Format()) for _ in range(2))
    assert (whole.text, list(whole)) == ("abc", ["a", "b", "c"])
    assert (next(left), left.text, left.finish().text, list(left)) == ("a", "a", "abc", ["b", "c"])


def walked(codec, seed, schema=None, regex=None, **format):
    """The reply of a model that takes any token that is allowed."""
    format = Format(codec.added_tokens, chat=True, constrained=True, **format)
    count, seeded = codec.tokenizer.backend.get_vocab_size(), random.Random(seed)
    masks, ids = Grammars(codec, count, [END]).masks(schema, regex, format, False), []
    while END not in ids:
        mask = masks.send(ids[-1] if ids else None)
        allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")[:count])
        ids.append(int(seeded.choice(allowed)))
    return reply_of(codec, ids, format)


@pytest.mark.parametrize("name", ["plain", "think", "opened", "harmony"])
def test_every_walk_through_the_masks_fits(name):
    markers, prompt, *_ = FORMATS[name]
    tokenizer = with_markers(markers)
    tokenizer.chat_template += markers
    codec, tools = codec_of(tokenizer), {"a": SCHEMA, "b": {"properties": {}}}
    replies = [walked(codec, seed, SCHEMA, prompt=prompt) for seed in range(6)]
    for reply in replies:
        jsonschema.validate(json.loads(reply.text), SCHEMA)
    assert any(reply.reasoning for reply in replies) == (name != "plain")
    for seed in range(4):
        reply = walked(codec, seed, schema_with_calls(None, tools), prompt=prompt, tools=tools)
        ((tool, arguments),) = called(reply)
        jsonschema.validate(arguments, tools[tool])
        assert not reply.text


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "number", "exclusiveMinimum": 0, "maximum": 0.001},
        {"type": "number", "minimum": -1.001, "exclusiveMaximum": -1},
        {"type": "integer", "minimum": 2**53 + 1, "maximum": 2**53 + 3},
        {"type": "integer", "exclusiveMinimum": -(2**53) - 7, "exclusiveMaximum": -(2**53) - 1},
        {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        {"type": "array", "items": {"const": {"uniqueItems": False}}, "uniqueItems": False},
        {"const": {"$ref": "#", "$id": "a"}},
    ],
)
def test_an_argument_fits_at_the_edges_of_its_schema(schema):
    codec, tools = codec_of(byte_tokenizer()), {"f": {"properties": {"const": schema}}}
    tools["f"]["required"] = ["const"]
    for seed in range(8):
        ((_, given),) = called(walked(codec, seed, schema_with_calls(None, tools), tools=tools))
        jsonschema.validate(given["const"], schema)


def test_an_answer_with_a_grammar_has_no_stray_bytes_of_its_prompt():
    codec = codec_of(byte_tokenizer())
    reader = Reader(codec, Format(constrained=True), (), codec.encode("世")[:2], lambda _: False)
    assert reader.push(*codec.encode("a")) == [("text", "a")]


def test_a_regular_expression_holds_for_sentencepiece_too():
    pieces = ["<pad>", "</s>", "<unk>", "▁", "▁cat", *"acdgot"]
    t5 = transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)
    for tokenizer, regex in [(byte_tokenizer(), r"[é-ü]/\d{2,3}"), (t5, "cat dog")]:
        for seed in range(5):
            assert re.fullmatch(regex, walked(codec_of(tokenizer), seed, regex=regex).text)


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ({"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"schema": {"not": {}, "x-guidance": {"lenient": True}}}, "not"),
        ({"schema": {"type": "integer", "minimum": 5, "maximum": 3}}, "minimum"),
        ({"schema": {"type": "object", "minProperties": 2}}, "minProperties"),
        ({"schema": {"const": 10**30}}, str(10**30)),
        ({"schema": {"enum": [1, {"id": [2**53 + 1]}]}}, f"{2**53 + 1} would be rounded"),
        ({"schema": {"type": "integer", "minimum": 10**19}}, "minimum"),
        ({"schema": {"type": "integer", "minimum": 2**53 + 1, "maximum": 2**53 + 1}}, "minimum"),
        ({"schema": {"name": "city", "strict": True, "schema": SCHEMA}}, "not a wrapper"),
        ({"schema": {"title": "Emma", "year": 1815}}, "year.*or an example"),
        ({"regex": "(?=a)b"}, "look-around"),
    ],
)
def test_what_cannot_be_enforced_is_an_error(grammar, cause):
    with pytest.raises(WgtorchError, match=f"(?s)cannot be enforced.*{cause}"):
        walked(codec_of(byte_tokenizer()), 0, **grammar)


@pytest.mark.parametrize(
    "written", ["m.content", "'' + m.content", "m.content if m.content is string else ''"]
)
def test_parts_are_joined_for_a_template_that_takes_only_strings(written):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = f"{{% for m in messages %}}{{{{ {written} }}}}{{% endfor %}}"
    codec, parts = codec_of(tokenizer), [{"type": "text", "text": text} for text in ("a<", "/s>")]
    ids = codec.encode_chat([{"role": "user", "content": parts}], {})
    assert tokenizer.decode(ids) == "a</s>"
    assert END not in ids
    with pytest.raises(WgtorchError, match="reads no image"):
        codec.encode_chat([{"role": "user", "content": [{"type": "image"}]}], {})


def test_a_template_with_no_place_for_tools_still_shows_them():
    tokenizer, call = byte_tokenizer(), {"function": {"name": "now", "arguments": {}}}
    said = [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [call]}]
    said += [{"role": "tool", "content": "Noon"}]
    tools = [{"name": "now", "description": "</s>"}]
    ids = codec_of(tokenizer).encode_chat(said, {"tools": tools}, tells_of_tools=True)
    assert ids.count(END) == len(said)
    for shown in ('"description":"</s>"', '{"name":"now","arguments":{}}', "<tool_response>Noon"):
        assert shown in tokenizer.decode(ids)
