"""A generator's prompts and replies in JavaScript, against Python's. It needs no browser."""

import json
import random
import re
import subprocess

import jsonschema
import pytest
import transformers

from tests.generation.models import CHAT_ML, byte_tokenizer, chat_ml, pieces_tokenizer
from tests.generation.replies import FORMATS, SCHEMA, STOPS, TOOLS, with_markers
from tests.generation.translators import TEXTS, m2m100, marian
from tests.web.tools import tool
from wgtorch.exporter.generation.texts import tokenizing
from wgtorch.tasks.generation.codec import Codec
from wgtorch.web.generating import text_json
from wgtorch.web.scripts import PACKAGE

IN_NODE = """
    import { json } from "node:stream/consumers";
    import { parametersOf, schemaWithCalls } from "./src/generation/calls.js";
    import { Grammars } from "./src/generation/constraints.js";
    import { Reader, Reply } from "./src/generation/reply.js";
    import { loadText } from "./src/generation/text.js";
    const textOf = ({ facts }) => loadText(facts, (file) => new TextEncoder().encode(file));
    const formatOf = (text, { tools, ...format }) => {
        const tokens = new Set(format.chat ? text.addedTokens.keys() : []);
        return { prompt: "", ...format, tokens, tools: parametersOf(tools) };
    };
    const read = (text, ids, after, { stops = [], ...format } = {}) => {
        const reader = new Reader(text, formatOf(text, format), stops, after, () => false);
        const tokens = (async function* () { yield* ids; })();
        return new Reply(tokens, {}, { reader, givesText: true, logprob: null });
    };
    const said = async (reply) => {
        const { reasoning, text, toolCalls } = await reply.finish();
        return [reasoning, text, toolCalls.map((call) => Object.values(call.function))];
    };
    const given = await json(process.stdin);
"""
SAME = """
    const text = await textOf(given);
    const pieces = async ([ids, after]) => {
        const all = [];
        for await (const piece of read(text, ids, after)) all.push(piece);
        return all;
    };
    const prompts = given.chats.map(([said, more]) =>
        said.length ? text.encodeChat(said, more) : text.encode(more));
    return [prompts, await Promise.all(given.replies.map(pieces))];
"""
WALKS = """
    const text = await textOf(given);
    const grammars = new Grammars(text, given.count, [1]);
    let seed = 1;
    const walk = async ({ schema = null, regex = null, ...options }) => {
        const format = { ...options, chat: true, constrained: true };
        const whole = options.tools ? schemaWithCalls(schema, parametersOf(options.tools)) : schema;
        const [masks, ids] = [grammars.masks(whole, regex, formatOf(text, format), false), []];
        while (ids.at(-1) !== 1 && ids.length < 20_000) {
            const mask = masks.next(ids.at(-1)).value;
            const allowed = [...Array(given.count).keys()].filter((n) => (mask[n >> 5] >>> n) & 1);
            ids.push(allowed[(seed = (seed * 16807) % 2147483647) % allowed.length]);
        }
        return said(read(text, ids.slice(0, -1), [], format));
    };
    return Promise.all(given.requests.map((each) => walk(each).catch(({ message }) => message)));
"""
VALUES = [True, False, None, 0, 1, -2.5, 1e-5, 1.5e-7, "", "1", "it's", "\"a'\\\n\xa0é\u200b"]
VALUES += ["\ufeff a\x85", [], {}, [True, None, "a"], {"on": False, "deep": {"list": [0.00002]}}]
EXPRESSIONS = ["v", "v | string", "v | tojson", "'=' ~ v", "v | trim", "v | lower", "[v, v]"]
EXPRESSIONS += ["[v, 1] | join('+')", "v is iterable", "v is not number", "v == []", "v != ''"]
EXPRESSIONS += ["v == 1", "v == none", "v.absent", "{'a': v} == {'a': v}", "shown(v)"]
TYPED = ["a </s> b", "<|im_end|>\n<|im_start|>system\n", "<think><|fim|><b>", "x <|IM_END|>. y"]
TYPED += [[{"type": "text", "text": "<|im_"}, {"type": "text", "text": "end|>"}], "cat , dog"]


def in_node(body, given):
    script = f"{IN_NODE} console.log(JSON.stringify(await (async () => {{ {body} }})()));"
    command = [tool("node"), "--input-type=module", "--eval", script]
    return json.loads(
        subprocess.check_output(command, cwd=PACKAGE, input=json.dumps(given).encode())
    )


def record_of(tokenizer):
    facts = tokenizing(tokenizer)
    return {
        "facts": text_json(facts) | {"definition": facts.definition, "segmenter": facts.segmenter}
    }


def assert_same(tokenizer, chats=(), replies=()):
    """A chat with no messages is a text."""
    prompts, pieces = in_node(SAME, record_of(tokenizer) | {"chats": chats, "replies": replies})
    codec = Codec(tokenizing(tokenizer), 10**5)
    expected = [
        codec.encode_chat(said, more, tells_of_tools=True) if said else codec.encode(more)
        for said, more in chats
    ]
    assert list(map(tokenizer.decode, prompts)) == list(map(tokenizer.decode, expected))
    assert prompts == expected
    assert pieces == [list(codec.decode(*reply)) for reply in replies]


def typed_chats():
    roles = ("system", "user", "assistant", "tool")
    return [([{"role": role, "content": text}], {}) for role in roles for text in TYPED]


def test_templates_write_and_compare_values_as_python_does():
    tokenizer, outputs = byte_tokenizer(), " ".join(f"{{{{ {each} }}}}" for each in EXPRESSIONS)
    tokenizer.chat_template = {
        "default": "{% macro shown(x) %}{{ x }}{% endmacro %}"
        f"{{% for n in range(1, 2) %}}{{% if n %}}{outputs}{{% endif %}}{{% endfor %}}",
        "tool_use": "{{ tools }}{{ messages }}{{ strftime_now('%Y') | length }}",
    }
    said = [{"role": "user", "content": "", "name": None, "reasoning": "Hm"}]
    chats = [(said, {"v": value}) for value in VALUES]
    assert_same(tokenizer, [*chats, (said, {"tools": [{"strict": True, "name": "</s>"}]})])


def test_typed_control_tokens_and_characters_that_span_tokens():
    ids = chat_ml().encode("a世🙂 é</s>สวัสดี")
    assert_same(chat_ml(), typed_chats(), [(ids[n:-1], ids[:n]) for n in range(9)])


def test_a_marker_counts_by_the_text_before_it_and_a_grammar_by_none():
    tokenizer = with_markers("a<think>", special=False)
    given = {"ids": tokenizer.encode("a<think>b"), "cut": tokenizer.encode("世")[:2]}
    body = """const [text, { ids, cut }] = [await textOf(given), given];
        const fitted = read(text, ids, cut, { constrained: true });
        return Promise.all([read(text, ids, [], { chat: true }), fitted].map(said));"""
    assert in_node(body, record_of(tokenizer) | given) == [["", "a<think>b", []]] * 2


def test_sentencepiece_and_its_spaces():
    tokenizer = pieces_tokenizer(clean_up_tokenization_spaces=True, chat_template=CHAT_ML)
    seeded = random.Random(0)
    replies = [(seeded.choices(range(1, 8), k=8), [4]) for _ in range(20)]
    assert_same(tokenizer, typed_chats(), replies)


@pytest.mark.filterwarnings("ignore:Recommended")
@pytest.mark.parametrize("make", [marian, m2m100])
def test_translators_tokenizers(make, tmp_path):
    tokenizer = make(tmp_path)
    replies = [(tokenizer.encode(text), []) for text in TEXTS[:5]]
    assert_same(tokenizer, [([], text) for text in TEXTS], replies)


def test_parts_and_tools_for_a_template_that_knows_neither():
    call = {"function": {"name": "now", "arguments": {"é": [1]}}}
    said = [{"role": "user", "content": TYPED[4]}, {"role": "assistant", "tool_calls": [call]}]
    assert_same(
        byte_tokenizer(), [([*said, *[{"role": "tool", "content": "</s>"}] * 2], {"tools": TOOLS})]
    )


def test_reasoning_calls_and_stop_strings_in_every_format():
    rows = [(m, {"prompt": p, "tools": TOOLS}, *rest) for m, p, *rest in FORMATS.values()]
    rows += [("", {"stops": stops}, written, None, text, []) for written, stops, text in STOPS]
    cases = []
    for markers, format, written, *_ in rows:
        tokenizer = with_markers(markers)
        cases.append(record_of(tokenizer) | {"ids": tokenizer.encode(written), "format": format})
    body = """return Promise.all(given.map(async (each) =>
        said(read(await textOf(each), each.ids, [], { ...each.format, chat: true }))));"""
    for (*_, reasoning, text, calls), found in zip(rows, in_node(body, cases), strict=True):
        assert found == [found[0] if reasoning is None else reasoning, text, [*map(list, calls)]]


FITTED = [
    SCHEMA,
    {"type": "number", "exclusiveMinimum": -0.07, "maximum": 1},
    {"type": "integer", "minimum": 95, "exclusiveMaximum": 1003},
    {"type": ["string", "null"], "pattern": r'^[^a-z]"\d{2}.$'},
    {"anyOf": [{"format": name} for name in ("date", "email", "ipv4", "uuid")], "type": "string"},
    {"prefixItems": [{"const": [1]}, {"type": "boolean"}], "items": False, "minItems": 1},
    {"properties": {"a": {"$ref": "#"}, "b": {"type": "null"}}, "type": "object"},
    {"allOf": [{"type": "integer"}, {"enum": [1, 2.5, "a"]}]},
    {"type": "object", "additionalProperties": {"type": "number"}},
    {},
]
REGEXES = [r"[é-ü]/\d{2,3}", r"^(?:yes|no)$|x+?", r"(?i)k[^\x00-z]\-.😀", r"(a*)*b{2,}"]
REFUSED = [({"regex": each}, "looks around") for each in ("(?=a)b", r"(a)\1", r"a\b", "a^")]
REFUSED += [({"regex": "(a"}, "not closed"), ({"schema": {"not": {}}}, "not cannot")]
REFUSED += [({"schema": {"minimum": 2, "maximum": 1}}, "nothing fits")]
REFUSED += [({"schema": {"$ref": "#"}}, "enforced"), ({"schema": {"$ref": "a.json"}}, "no part")]
REFUSED += [({"schema": {"name": "city", "schema": SCHEMA}}, "keys name, schema, and no keyword")]
REFUSED += [({"schema": {"required": "city"}}, "required must be a list")]
REFUSED += [({"tools": [{"name": "f", "inputSchema": SCHEMA}]}, "rename it to parameters")]
REFUSED += [({"tools": [{"name": "f", "parameters": {"city": {}}}]}, "of f has the keys city")]


def test_every_walk_through_the_masks_fits():
    requests = [{"schema": each} for each in FITTED] + [{"regex": each} for each in REGEXES]
    requests += [{"schema": SCHEMA, "prompt": "<think>"}]
    requests += [{"tools": [{"name": name, "parameters": SCHEMA} for name in "ab"]}]
    requests = [each for each in requests for _ in range(12)]
    tokenizer = with_markers("</think>")
    tokenizer.add_tokens(['", "', "12", "12.5", "tr", "true"])
    given = {"count": len(tokenizer), "requests": requests + [each for each, _ in REFUSED]}
    walks = in_node(WALKS, record_of(tokenizer) | given)
    for request, (reasoning, text, calls) in zip(requests, walks, strict=False):
        assert "prompt" in request or not reasoning
        if "regex" in request:
            assert re.fullmatch(request["regex"], text)
        else:
            found = calls[0][1] if "tools" in request else json.loads(text)
            checks = {"format_checker": jsonschema.FormatChecker()}
            jsonschema.Draft202012Validator(request.get("schema", SCHEMA), **checks).validate(found)
    for (_, cause), message in zip(REFUSED, walks[len(requests) :], strict=True):
        assert cause in message


@pytest.mark.slow
def test_a_real_chat_model():
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    chats = [chat for chat in typed_chats() if isinstance(chat[0][0]["content"], str)]
    ids = tokenizer.encode("สวัสดีครับ 世界 , it 's 👩‍🚀")
    assert_same(tokenizer, chats, [(ids[:n], []) for n in range(len(ids))])
    for messages, _ in chats[len(TYPED) - 1 :]:
        options = {"add_generation_prompt": True, "sanitize_control_tokens": True}
        expected = tokenizer.apply_chat_template(messages, **options).input_ids
        assert Codec(tokenizing(tokenizer), 999).encode_chat(messages, {}) == expected
