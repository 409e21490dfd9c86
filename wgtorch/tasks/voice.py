"""VITS and MMS: a text becomes sound, as long as the durations that the model gives its letters."""

from __future__ import annotations

import itertools
import re
import warnings
import wave
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wgtorch.errors import require
from wgtorch.program.messages import brief
from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.tasks.inputs.lengths import lengths_of
from wgtorch.tasks.seeds import chosen_seed, seed_of_draw
from wgtorch.tasks.session import Session, require_finite
from wgtorch.tasks.task import Count, Index, Shape, Task
from wgtorch.writing import replacing

_SENTENCES = re.compile(r"(?<=[.!?…।؟።])\s+|(?<=[。！？\n])")  # noqa: RUF001
_SPEEDS = (0.1, 10)
_SILENT = "the text has no character that this model can speak"


class Sound(NamedTuple):
    samples: NDArray[np.float32]
    rate: int


@dataclass(frozen=True, kw_only=True)
class Voice(Task):
    """A token is a character of the `vocabulary`, or one of its `whole_tokens`."""

    answer = "voice"
    output = "[samples]"
    programs = {"text_encoder": None, "decoder": None}  # noqa: RUF012

    vocabulary: dict[str, Index] = field(default_factory=dict)
    whole_tokens: dict[str, Index] = field(default_factory=dict)
    """These get no blanks of their own. MMS makes one of an ordinary letter."""
    unknown: Index | None = None
    """Without it, a text is lower-cased and loses the characters that the vocabulary lacks."""
    spellings: dict[str, str] = field(default_factory=dict)
    blanks: bool = True
    """Whether token 0 goes round each character."""
    romanised: bool = False
    rate: Count = 16000
    speakers: Count = 1
    speed: float = 1

    @property
    def reads(self) -> str:
        return "text"

    def check(self, program: Program | Model) -> None:
        encoder, _ = self.require_programs(program).values()
        fits = self.vocabulary and list(encoder.outputs)[-1:] == ["frames"]
        require(fits, "the voice task needs a vocabulary, and an encoder that counts its frames")

    def classes_in(self, given: Shape, *outputs: Shape) -> int | None:
        return 0

    def completed(self, given: Any, options: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**options, "seed": options.get("seed") or 0}

    def made_up_text(self) -> str:
        return "".join(self.vocabulary)[:40]

    def run(
        self,
        session: Session,
        given: Any,
        *,
        seed: int | None = None,
        speaker: int = 0,
        speed: float | None = None,
    ) -> Sound:
        """A text that is too long for one run is spoken sentence by sentence."""
        self.vet(session, given)
        known = isinstance(speaker, Integral) and 0 <= speaker < self.speakers
        require(known, f"speaker must be from 0 to {self.speakers - 1}, not {brief(speaker)}")
        speed = self.speed if speed is None else speed
        sane = isinstance(speed, Real) and _SPEEDS[0] <= speed <= _SPEEDS[1]
        require(sane, f"speed must be from {_SPEEDS[0]} to {_SPEEDS[1]}, not {brief(speed)}")
        chosen, draws = chosen_seed(seed), itertools.count()
        shapes = session.program.input_shapes
        lengths = lengths_of(shapes["text_encoder.input_ids"])[1]
        (frames,) = lengths_of(shapes["decoder.places"])
        manner = np.array([speaker]), np.array([speed], np.float32)

        def spoken(text: str) -> Iterator[NDArray[Any]]:
            if not (ids := self.tokens(text)):
                return
            if len(ids) <= lengths[-1]:
                require(len(ids) in lengths, f"this model takes {lengths[0]} tokens or more")
                noise = seed_of_draw(chosen, next(draws))
                *_, counted = session.submit("text_encoder", np.array([ids]), noise, *manner)
                require_finite([count := np.asarray(counted)], scores=False)
                if count.item() <= frames[-1]:
                    noise = seed_of_draw(chosen, next(draws))
                    (sound,) = session.submit("decoder", np.arange(int(count.item())), noise)
                    yield np.array(np.asarray(sound), np.float32)
                    return
            require(len(text) > 1, "the model gives one character more frames than it takes")
            for part in parts_of(text):
                yield from spoken(part)

        pieces = list(spoken(given))
        require(pieces, _SILENT)
        require_finite(pieces, scores=False)
        if unspoken := self.unspoken(given):
            problem = f"the model cannot speak {brief(unspoken)}, which it left out"
            warnings.warn(f"{problem}. Spell such words and numbers in its letters", stacklevel=2)
        return Sound(np.concatenate(pieces), self.rate)

    def vet(self, session: Session, given: Any) -> None:
        super().vet(session, given)
        roman = given.isascii() or not self.romanised
        require(roman, "this model reads only ASCII: romanise the text first, with uroman")
        require(self.tokens(given), _SILENT)

    def unspoken(self, text: str) -> str:
        """Its letters and digits that the vocabulary lacks, once each."""
        own = (each for each in dict.fromkeys(text) if each.isalnum())
        lacking = self.tokens("\0")
        return "".join(each for each in own if self.tokens(each) == lacking)

    def tokens(self, text: str) -> list[int]:
        known, whole = self.vocabulary, self.whole_tokens
        if self.unknown is None:
            text = "".join(each if each in known else each.lower() for each in text)
        text = "".join(self.spellings.get(each, each) for each in text)
        if self.unknown is None:
            text = "".join(each for each in text if each in known).strip()
        ids: list[int] = []
        choices = "|".join(map(re.escape, sorted(whole, key=len, reverse=True))) or "(?!)"
        for part in filter(None, re.split(f"({choices})", text)):
            if part in whole:
                ids.append(whole[part])
                continue
            blank = [0] * self.blanks
            ids += blank + [n for c in part for n in (known.get(c, self.unknown or 0), *blank)]
        return ids

    def write(self, answer: Sound, path: Path) -> None:
        levels = np.rint(32767 * answer.samples.clip(-1, 1)).astype(np.int16)
        with replacing(path) as draft, wave.open(str(draft), "wb") as file:
            file.setparams((1, levels.itemsize, answer.rate, len(levels), "NONE", ""))
            file.writeframes(levels.tobytes())

    def as_json(self, answer: Sound) -> Any:
        return {"seconds": len(answer.samples) / answer.rate, "rate": answer.rate}

    def rows(self, answer: Sound) -> list[tuple[str, ...]]:
        return [("{seconds:.2f} s of speech, at {rate} Hz.".format(**self.as_json(answer)),)]


def parts_of(text: str) -> list[str]:
    """Its sentences, or else its halves, with their words whole if it has several."""
    sentences = [each for each in _SENTENCES.split(text) if each]
    if len(sentences) > 1:
        return sentences
    middle = len(text) // 2
    space = text.rfind(" ", middle // 2 + 1, middle + 1)
    cut = space if space > 0 else middle
    return [text[:cut], text[cut:]]
