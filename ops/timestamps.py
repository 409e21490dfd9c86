"""Whisper's rules for where timestamps stand among its tokens, as a stage of the sampler.

They are those of transformers' WhisperTimeStampLogitsProcessor. A text opens with a timestamp, then
has them in pairs that never go back, and takes one whenever they are together likelier than any
other token. The rules rest if the prompt ends with the token that asks for no timestamps.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from wgtorch.errors import require
from wgtorch.ops.core.graph import Graph, Kernel
from wgtorch.ops.core.sizes import ceil_div
from wgtorch.ops.core.value import Value

_THREADS = 256


class Timestamps(NamedTuple):
    """Tokens. Text comes before `end_of_text`, and timestamps after `no_timestamps`."""

    end_of_text: int
    no_timestamps: int
    latest_start: int

    def in_torch(self, scores: Any, history: list[int], prompt: int) -> None:
        """Changes the scores. `prompt` is how much of the history was given, not chosen."""
        if not 0 < prompt <= len(history) or history[prompt - 1] == self.no_timestamps:
            return
        zero, made = self.no_timestamps + 1, history[prompt:]
        scores[self.no_timestamps] = -math.inf
        if not made:
            scores[:zero] = scores[self.latest_start + 1 :] = -math.inf
        elif times := [token for token in made if token >= zero]:
            closes = len(made) > 1 and made[-2] < zero <= made[-1]
            scores[zero : times[-1] + (not closes)] = -math.inf
            if closes:
                scores[: self.end_of_text] = -math.inf
            elif made[-1] >= zero:
                scores[zero:] = -math.inf
        if scores[zero:].logsumexp(0) > scores[:zero].max():
            scores[:zero] = -math.inf

    def applied(
        self, graph: Graph, inputs: Mapping[str, Value], constants: Mapping[str, Any]
    ) -> Value:
        """`inputs` are the sampler's `scores` and its facts of each row, with its `constants`."""
        rows, count = inputs["scores"].shape
        require(0 <= self.no_timestamps < count - 1, "the vocabulary has no timestamps")
        own = {name.upper(): token for name, token in self._asdict().items()}
        trips = 12 * ceil_div(count, _THREADS) + ceil_div(inputs["history"].size, _THREADS) + 200
        kernel = Kernel("rules", "timestamps.wgsl", rows, _THREADS, {**constants, **own}, trips)
        return graph.launch("timestamps", [kernel], inputs, [rows, count])
