"""A program for each task, written by hand so that its answers can be told at a glance."""

import numpy as np
import tokenizers

from tests.operators.variable import size
from tests.web.programs import mixer
from wgtorch import Builder
from wgtorch.program.generation import Generation, Tokenizing

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "good", "bad", "zoe", "ann", "lee", "par", "##is"]
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
RATE, HOP = 8000, 400
LETTERS = ["_", "|", "A", "B", "<b>"]


def word_pieces():
    vocabulary = {word: n for n, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.add_special_tokens(WORDS[:4])
    tokenizer.normalizer = tokenizers.normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.enable_truncation(4)  # As many published files do, and it must not be obeyed.
    return tokenizer.to_str()


def _reader(rows, width, length, task, labels=(), summed=False, batch=1):
    """Each token's row, or zeros where it is masked. Padding would score 50."""
    table = np.zeros((len(WORDS), width), np.float32)
    for word, row in {"[PAD]": 50, **rows}.items():
        table[WORDS.index(word)] = row
    b, shape = Builder(), (batch, length or size("length", 1, 16, 5))
    ids, mask = b.input("ids", shape, "int64"), b.input("attention_mask", shape, "int64")
    found = b.call("aten.embedding.default", b.constant(table), ids)
    y = b.call("aten.mul.Tensor", found, b.call("aten.unsqueeze_copy.default", mask, 2))
    y = b.call("aten.sum.dim_IntList", y, [1]) if summed else y
    task = {"tokenizer": word_pieces(), **task}
    return b.build([y], metadata={"task": task, "labels": list(labels)})


def sentiment(length=None, labels=("sad", "glad"), scores="softmax"):
    """The logits count `bad` and `good`."""
    task = {"answer": "labels", "scores": scores}
    return _reader({"bad": [1, 0], "good": [0, 1]}, 2, length, task, labels, summed=True)


def names(length=None):
    """The second piece of `paris` disagrees with the first, which decides."""
    tags = {"zoe": 1, "ann": 1, "lee": 2, "par": 3, "##is": 1}
    rows = {word: 3 * np.eye(5)[tag] for word, tag in tags.items()}
    return _reader(rows, 5, length, {"answer": "spans"}, TAGS)


def embedder(length=None, batch=1, **settings):
    rows = {"good": [3, 0, 0], "bad": [0, 4, 0], "[CLS]": [0, 0, 1], "[SEP]": [0, 0, -1]}
    return _reader(rows, 3, length, {"answer": "embedding", **settings}, batch=batch)


def speller(frames=None):
    """Letter n is a frame whose samples are near n / 5. It takes 12 frames at most."""
    b, count = Builder(), frames or size("frames", 1, 12, 3)
    pieces = b.call("aten.view_copy.default", b.input("sound", (1, HOP * count)), [1, count, HOP])
    level = b.call("aten.mean.dim", pieces, [2], True)
    miss = b.call("aten.sub.Tensor", level, b.constant(np.arange(5, dtype=np.float32) / 5))
    y = b.call("aten.neg.default", b.call("aten.abs.default", miss))
    return b.build(
        [y], metadata={"task": {"answer": "transcript", "rate": RATE}, "labels": LETTERS}
    )


def spoken(letters, rate=RATE):
    """What `speller` hears as these, each a frame long. `b` stands for the last letter."""
    return np.repeat([*map("_|ABb".index, letters)], rate * HOP // RATE).astype(np.float32) / 5


def upscaler(sides=(16, 16), **task):
    """A 3 x 3 blur, and then each pixel twice each way. It works from -1 to 1."""
    b = Builder()
    kernel = b.constant(np.full((3, 1, 3, 3), 1 / 9, np.float32))
    arguments = None, [1, 1], [1, 1], [1, 1], False, [0, 0], 3
    y = b.call("aten.convolution.default", b.input("image", (1, 3, *sides)), kernel, *arguments)
    y = b.call("aten.upsample_nearest2d.vec", y, None, [2.0, 2.0])
    image = {"mean": [0.5], "std": [0.5]}
    return b.build([y], metadata={"task": {"answer": "picture", **task}, "image": image})


def finder(labels=("cat", "dog"), scores="softmax", shape=(1, 3, 16, 16), image=None):
    """A sure dog on the right, a likely cat at the top left, and a query that finds nothing."""
    logits = np.array([[[2, 0, -1], [-9, 4, -9], [-1, -1, 5]]], np.float32)
    boxes = np.array([[[0.25, 0.25, 0.5, 0.5], [0.75, 0.5, 0.25, 1], [0.5] * 4]], np.float32)
    b = Builder()
    zero = b.call("aten.mul.Tensor", b.call("aten.mean.dim", b.input("image", shape), [1, 2, 3]), 0)
    kept = logits if scores == "softmax" else logits[..., :2].copy()
    outputs = [b.call("aten.add.Tensor", b.constant(each), zero) for each in (kept, boxes)]
    task = {"answer": "boxes", "layout": "queries", "scores": scores}
    return b.build(outputs, metadata={"task": task, "labels": list(labels), "image": image or {}})


def unlabelled():
    """Its [1, 4] might be anything."""
    return mixer(np.ones((4, 3)), then=lambda b, y: b.call("aten.mean.dim", y, [2, 3], False))


def reciter(context=4096):
    """A chat model that follows any colon with `<i>é `, and then says that again for ever."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    ids, table = tokenizer.encode(":<i>é <").ids, np.zeros((256, 256), np.float32)
    table[ids[:-1], ids[1:]] = 1
    b = Builder()
    tokens = b.input("tokens", (1, size("length", 1, 64, 3)), "int64")
    b.input("start", (size("start", 1, context, 6), 0))
    last = b.call("aten.select_copy.int", tokens, 1, -1)
    template = "{% for each in messages %}{{ each.role }}:{{ each.content }}{% endfor %}assistant:"
    facts = Generation(context, tokenizer=Tokenizing(tokenizer.to_str(), template))
    logits = b.call("aten.embedding.default", b.constant(table), last)
    return b.build({"logits": logits}, metadata=facts.as_metadata())
