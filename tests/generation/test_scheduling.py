"""The scheduler under random use, on a device whose next token is a hash of all that it reads.

So one stale entry of a cache, a ring or a recurrent state changes the reply.
"""

import collections
import random
from types import SimpleNamespace

import numpy as np
import pytest

from wgtorch import WgtorchError
from wgtorch.ops.sampling import Choice
from wgtorch.program.generation import RopeSwitch
from wgtorch.tasks.generation.cache import Memory
from wgtorch.tasks.generation.scheduler import Job, Scheduler

CHUNK, WINDOW, CONTEXT, SLOTS, BAD = 6, 4, 64, 3, 99
MEMORIES = {
    "cache": Memory(CHUNK),
    "ring": Memory(CHUNK, ring=WINDOW + CHUNK),
    "hybrid": Memory(CHUNK, ring=WINDOW + CHUNK, recurrent=True),
    "rereads": Memory(CHUNK, RopeSwitch(14, rereads=True)),
    "encoder": Memory(CHUNK),
}


def following(memory, entries, window, state, bias):
    return hash((entries, window * bool(memory.ring), state * memory.recurrent, bias)) % 11


def expected(memory, prompt, count, source, steered):
    text = list(prompt)
    while len(text) < len(prompt) + count and (len(text) == len(prompt) or text[-1] != 0):
        entries = tuple((token, source, memory.is_long(len(text))) for token in text)
        bias = text[-1] if steered else 0
        text.append(following(memory, entries, entries[-WINDOW:], entries, bias))
    return text


class Device:
    """It has a `Stepper`'s methods. A step runs as it starts, and is heard of at `finish`."""

    program = SimpleNamespace(input_shapes={"rows": (SLOTS, 5)})

    def __init__(self, memory):
        self.memory, self.inputs, self.pending = memory, {}, collections.deque()
        self.cache, self.ring = (collections.defaultdict(tuple) for _ in range(2))
        self.states, self.source, self.interrupts = {-1: ()}, -1, False

    @property
    def has_room(self):
        return len(self.pending) < 3

    def abandon(self):
        self.pending.clear()

    def hold(self, arrays, point):
        self.source = arrays["source"]

    def begin(self, point, arrays, keys):
        self.inputs |= arrays
        long, self.read = self.memory.is_long(self.inputs.get("total", [0])[0]), []
        tokens, places = self.inputs["tokens"].tolist(), self.inputs["places"].tolist()
        self.faulty = BAD in tokens
        for source, target, _, first, last in self.inputs["rows"].tolist():
            state = self.states[source]
            for at in range(first, last + 1):
                (slot, position, *_), entry = places[at], (tokens[at], self.source, long)
                self.cache[slot, position] = self.ring[slot, position % (WINDOW + CHUNK)] = entry
                state += (entry,)
            self.states |= {target: state} if target >= 0 else {}
            seen = range(position + 1)
            window = tuple(self.ring[slot, at % (WINDOW + CHUNK)] for at in seen[-WINDOW:])
            self.read.append((tuple(self.cache[slot, at] for at in seen), window, state))

    def resume(self, arrays, reads):
        self.inputs |= arrays
        steered = self.inputs["settings"][:, Choice._fields.index("biases")]
        held = np.resize(self.inputs.get("biases", 0), len(steered))
        biases = np.where(steered, held, 0).tolist()
        made = [following(self.memory, *read, b) for read, b in zip(self.read, biases, strict=True)]
        self.inputs["tokens"] = np.array(made)
        self.pending.append(None if self.faulty else {"token": np.array(made)[:, None]})
        if self.interrupts:
            raise KeyboardInterrupt

    def start(self, point, arrays, reads, keys):
        self.begin(point, arrays, keys)
        self.resume({}, reads)

    def finish(self):
        if (outputs := self.pending.popleft()) is None:
            raise WgtorchError("a bad token")
        return outputs


@pytest.mark.parametrize("kind", MEMORIES)
def test_every_reply_is_a_fresh_generators(kind):
    memory, seeded = MEMORIES[kind], random.Random(0)
    device = Device(memory)
    scheduler = Scheduler(device, memory, CONTEXT, SLOTS)
    sources = [(0, {}), (1, {})] if kind == "encoder" else [None]
    texts, going, reused = collections.deque([[1]], 4), {}, 0
    for _ in range(2500):
        if len(going) < seeded.randint(1, 5):
            text = seeded.choice(texts)
            kept = min(max(len(text) - seeded.choice([0, 0, 0, 1, 2, 3, 8, 50]), 0), 30)
            prompt = text[:kept] + seeded.choices(range(1, 11), k=seeded.choice([0, 1, 2, 9])) or [
                1
            ]
            prompt += [BAD] * (seeded.random() < 0.04)
            count, source, steered = seeded.randint(1, 12), seeded.choice(sources), kept % 4 == 1
            job = Job(list(prompt), count, Choice(biases=steered), [0], source)
            job.inputs = (lambda job: {"biases": np.array(job.tokens[-1:])}) if steered else None
            going[job] = expected(memory, prompt, count, source[0] if source else -1, steered)
            scheduler.submit(job)
        device.interrupts = seeded.random() < 0.02
        try:
            scheduler.advance(job := seeded.choice(list(going)))
        except KeyboardInterrupt:
            continue
        if seeded.random() < 0.05:
            job.close()
        for job in [job for job in going if job.is_done]:
            wanted, reused = going.pop(job), reused + job.reused
            if BAD in wanted:
                assert not job.made
                assert job.error or job.closed
            else:
                assert job.tokens == (wanted[: len(job.tokens)] if job.closed else wanted)
                texts.append(job.tokens)
    assert reused > 300
