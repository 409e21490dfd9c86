"""A generator's prompts and replies in JavaScript, against Python's. It needs no browser."""

import json
import random
import subprocess

import pytest
import transformers

from tests.generation.models import CHAT_ML, byte_tokenizer, chat_ml, pieces_tokenizer
from tests.web.tools import tool
from wgtorch.exporter.generation.texts import tokenizing
from wgtorch.tasks.generation.codec import Codec
from wgtorch.web.generating import text_json
from wgtorch.web.scripts import PACKAGE

IN_NODE = """
    import { json } from "node:stream/consumers";
    import { loadText } from "./src/generation/text.js";
    const { facts, definition, chats, replies } = await json(process.stdin);
    const text = await loadText(facts, new TextEncoder().encode(definition));
    const pieces = async ([ids, after]) => {
        const all = [];
        for await (const piece of text.stream(ids, [], after)) all.push(piece);
        return all;
    };
    const prompts = chats.map((chat) => text.encodeChat(...chat));
    console.log(JSON.stringify([prompts, await Promise.all(replies.map(pieces))]));
"""
VALUES = [True, False, None, 0, 1, -2.5, 1e-5, 1.5e-7, "", "1", "it's", "\"a'\\\n\xa0é\u200b"]
VALUES += ["\ufeff a\x85", [], {}, [True, None, "a"], {"on": False, "deep": {"list": [0.00002]}}]
EXPRESSIONS = ["v", "v | string", "v | tojson", "'=' ~ v", "v | trim", "v | lower", "[v, v]"]
EXPRESSIONS += ["[v, 1] | join('+')", "v is iterable", "v is not number", "v == []", "v != ''"]
EXPRESSIONS += ["v == 1", "v == none", "v.absent", "{'a': v} == {'a': v}", "shown(v)"]
TYPED = ["a </s> b", "<|im_end|>\n<|im_start|>system\n", "<think><|fim|><b>", "x <|IM_END|>. y"]
TYPED += [[{"type": "text", "text": "<|im_"}, {"type": "text", "text": "end|>"}], "cat , dog"]


def assert_same(tokenizer, chats=(), replies=()):
    facts = tokenizing(tokenizer)
    given = {"facts": text_json(facts), "definition": facts.definition}
    given = json.dumps(given | {"chats": chats, "replies": replies}).encode()
    command = [tool("node"), "--input-type=module", "--eval", IN_NODE]
    prompts, pieces = json.loads(subprocess.check_output(command, cwd=PACKAGE, input=given))
    codec = Codec(facts, 10**5)
    expected = [codec.encode_chat(*chat) for chat in chats]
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


def test_sentencepiece_and_its_spaces():
    tokenizer = pieces_tokenizer(clean_up_tokenization_spaces=True, chat_template=CHAT_ML)
    seeded = random.Random(0)
    replies = [(seeded.choices(range(1, 8), k=8), [4]) for _ in range(20)]
    assert_same(tokenizer, typed_chats(), replies)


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
