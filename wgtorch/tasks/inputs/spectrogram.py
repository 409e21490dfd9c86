"""Whisper's log-mel spectrogram: a program for one window, and a recording's way through it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from wgtorch.ops.fourier import FOURIER
from wgtorch.program.builder import Builder
from wgtorch.program.model import Program
from wgtorch.tasks.inputs.audio import Recording, Samples

_RANGE = 8
"""Powers of ten below the loudest level at which levels are cut off."""
_SILENCE = -10


@dataclass(frozen=True)
class Mel:
    """The samples in a Fourier `window`. A filter is its first bin and its weights."""

    window: Annotated[int, msgspec.Meta(ge=1, le=2**20)]
    filters: tuple[tuple[Annotated[int, msgspec.Meta(ge=0)], tuple[float, ...]], ...]

    def program(self, hop: int, width: int) -> Program:
        """From the samples of `width` frames to their features, which are zeros after `count`.

        `peak` is the loudest level of the recording so far, which these frames may raise.
        """
        size, bins, builder = self.window, self.window // 2 + 1, Builder()
        call, constant = builder.call, builder.constant
        bank = np.zeros((len(self.filters), bins), np.float32)
        for row, (first, weights) in zip(bank, self.filters, strict=True):
            row[first : first + len(weights)] = weights

        samples = builder.input("samples", [(width - 1) * hop + size])
        count, peak = builder.input("count", [1], "int32"), builder.input("peak", [1])
        frames = call("aten.unfold_copy.default", samples, 0, size, hop)
        frames = call("aten.mul.Tensor", frames, constant(np.hanning(size + 1)[:-1].astype("f4")))
        spectrum = call(
            FOURIER, call("aten.unsqueeze_copy.default", frames, 2), 1, size, bins, False
        )
        power = call("aten.sum.dim_IntList", call("aten.mul.Tensor", spectrum, spectrum), [2])
        bands = call("aten.linear.default", constant(bank), power)
        levels = call("aten.log10.default", call("aten.clamp.default", bands, 10.0**_SILENCE))

        inside = call("aten.lt.Tensor", constant(np.arange(width, dtype=np.int32)), count)
        loudest = call("aten.amax.default", call("aten.where.self", inside, levels, peak), [0, 1])
        peak = call("aten.maximum.default", peak, loudest)
        levels = call("aten.maximum.default", levels, call("aten.sub.Scalar", peak, _RANGE))
        features = call("aten.add.Scalar", call("aten.mul.Scalar", levels, 0.25), 1)
        features = call("aten.where.self", inside, features, constant(np.float32(0)))
        return builder.build({"features": features, "loudest": peak})


class Spectrogram:
    """As transformers makes it of the whole recording, which silence pads to `width` frames.

    `run` is that of the mel filters' program.
    """

    def __init__(
        self,
        sound: Recording | Samples,
        run: Callable[..., Sequence[NDArray[Any]]],
        size: int,
        hop: int,
        width: int,
    ) -> None:
        self._sound, self._run, self._size, self._hop, self._width = sound, run, size, hop, width
        self._length = max(len(sound), width * hop)
        self.frames = self._length // hop
        self._peak = np.array([_SILENCE], np.float32)
        # The first window comes last, when the peak is known, and so need not be made again.
        for start in reversed(range(0, self.frames, width)):
            self._opening, self._peak = self._features(start)

    def window(self, start: int = 0) -> Samples:
        """Filters x `width`, from a frame on. Zeros follow the last."""
        return self._features(start)[0] if start else self._opening

    def _features(self, start: int) -> Sequence[NDArray[Any]]:
        size, hop, last = self._size, self._hop, self._length - 1
        places = np.arange((self._width - 1) * hop + size) + start * hop - size // 2
        places = np.abs(last - np.abs(last - np.abs(places)))  # Both ends are mirrored.
        low, high = int(places.min()), int(places.max()) + 1
        samples = self._sound[low:high]
        samples = np.pad(samples, (0, high - low - len(samples)))[places - low]
        return self._run(samples, np.array([self.frames - start], np.int32), self._peak)
