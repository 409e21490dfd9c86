"""The page's tokens and their places, against Python's tokenizers library."""

import json
import random
import subprocess

import pytest
import tokenizers
import transformers
from tokenizers import models, normalizers, pre_tokenizers

from scripts.sweeps.text_heads import byte_pairs, word_pieces
from tests.web.tools import tool
from wgtorch.web.scripts import PACKAGE

BITS = [
    *("the", "Cats", "Zoe\u0308", "Krzyżewski's", "ΟΔΟΣ", "ΣΟΦΟΣ.", "İstanbul", "(ﬁne)!", "½"),
    *(
        "👨\u200d👩\u200d👧",
        "🙂",
        "🇫🇷",
        "❤\ufe0f",
        "हिंदी",
        "क्\u200dष",
        "नमस्ते",
        "東京",
        "𠮷",
        "한국어",
    ),
    *("ที่นี่", "<mask>", "[MASK]", "</s>", "[SEP]", "\u00a0", "\u200b", "\n", "\t", "  ", "—", "3.5%"),
]
DRAW = random.Random(0)
TEXTS = [
    *BITS,
    *("".join(b + DRAW.choice(["", " "]) for b in DRAW.choices(BITS, k=6)) for _ in range(150)),
]
CODE = """
    import { json } from "node:stream/consumers";
    import { loadTokenizer } from "./src/tokenizer.js";
    import { framed, tokensOf } from "./src/tasks/inputs/tokens.js";
    const [definition, texts] = await json(process.stdin);
    const tokenizer = await loadTokenizer(new TextEncoder().encode(definition));
    console.log(JSON.stringify(texts.map((text) => {
        const tokens = tokensOf(tokenizer, text), place = (at) => [...text.slice(0, at)].length;
        const { ids, types } = framed(tokenizer, [tokens, tokens.slice(0, 0)]);
        return [ids, types, tokens.map(({ word, start, end }) => [word, place(start), place(end)])];
    })));
"""


def unigram():
    pieces = ["<unk>", "▁", "▁the", "the", "Cat", "s", "▁Z", "o", "ë", "f", "i", "ह", "ि", "東"]
    tokenizer = tokenizers.Tokenizer(models.Unigram([(each, -1.0) for each in pieces], 0))
    spaces = normalizers.Replace(tokenizers.Regex(" {2,}"), " ")
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Strip(), spaces])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.add_special_tokens([tokenizers.AddedToken("<mask>", lstrip=True)])
    return tokenizer


def whole_words():
    tokenizer = tokenizers.Tokenizer(models.WordLevel({"?": 0, "the": 1, "οδοσ": 2}, "?"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return tokenizer


def published(name):
    make = lambda: transformers.AutoTokenizer.from_pretrained(name).backend_tokenizer  # noqa: E731
    return pytest.param(make, id=name, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: word_pieces().backend_tokenizer, id="word pieces"),
        pytest.param(lambda: byte_pairs().backend_tokenizer, id="byte pairs"),
        *(unigram, whole_words),
        *map(published, ("google-bert/bert-base-uncased", "FacebookAI/roberta-base")),
        *map(published, ("FacebookAI/xlm-roberta-base", "google-t5/t5-small")),
    ],
)
def test_tokens_lie_where_python_has_them(make):
    backend = make()
    backend.no_truncation()
    backend.no_padding()
    command = [tool("node"), "--input-type=module", "--eval", CODE]
    given = json.dumps([backend.to_str(), TEXTS]).encode()
    found = json.loads(subprocess.check_output(command, cwd=PACKAGE, input=given))
    wrong = {}
    for text, ours in zip(TEXTS, found, strict=True):
        pair = backend.encode(text, "")
        places = zip(pair.word_ids, pair.offsets, strict=True)
        theirs = [pair.ids, pair.type_ids, [[w, *place] for w, place in places if w is not None]]
        if ours != theirs:
            wrong[text] = ours, theirs
    assert not wrong, f"{len(wrong)} differ, such as {min(wrong.items(), key=lambda w: len(w[0]))}"
