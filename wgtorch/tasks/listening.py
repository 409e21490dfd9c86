"""What the tasks on recordings share: some samples become a row of a batch."""

from __future__ import annotations

import os
import warnings
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from wgtorch.errors import require
from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.tasks.inputs.audio import Samples, load_audio, name_of, standardised
from wgtorch.tasks.inputs.lengths import holding, lengths_of
from wgtorch.tasks.rows import roles_of
from wgtorch.tasks.session import Session
from wgtorch.tasks.task import Count, Shape, Task


@dataclass(frozen=True, kw_only=True)
class AudioTask(Task):
    rate: Count | None = None
    standardise: bool = False
    padding: Literal["right", "left", "none"] | None = None
    """`none` refuses a length that the program does not take. Silence follows it otherwise."""

    @property
    def reads(self) -> str:
        return "audio" if self.rate else super().reads

    def check(self, program: Program | Model) -> None:
        if self.rate:
            roles_of(program)
            require(self.padding != "left", "a recording is padded on the right, or not at all")
        super().check(program)

    def vet(self, session: Session, given: Any) -> None:
        self.clip(session, given)

    def clip(self, session: Session, given: Any) -> Samples:
        """A recording that must fit in one input."""
        room, rate = lengths_of(session.input.shape)[1][-1], self.rate or 1
        samples = load_audio(given, rate, enough=room)
        require(
            len(samples) <= room,
            f"{name_of(given)} lasts longer than the {room / rate:.1f} s that this model takes: "
            "shorten or split it",
        )
        return samples

    def listen(self, session: Session, samples: Samples) -> NDArray[Any]:
        """The first output for some samples."""
        values = self._padded(samples, lengths_of(session.input.shape)[1])
        require(
            self.padding != "none" or len(values) == len(samples),
            f"the recording, or its last window, has {len(samples):,} samples, and padding it to "
            f"{len(values):,} would change this model's answer. Export it with a length "
            "that varies",
        )
        rows = {"values": values, "mask": np.arange(len(values)) < len(samples)}
        ports = zip(roles_of(session.program), session.program.inputs.values(), strict=True)
        zeros = np.zeros_like(values)
        return session.run(*(rows.get(role, zeros).astype(port.dtype) for role, port in ports))[0]

    def first_window(self, path: os.PathLike[str], shape: Shape, device: Any = None) -> Samples:
        """A recording as one input of this shape, for the commands that run a model just once."""
        lengths = lengths_of(shape)[-1]
        return self._padded(self.opening(path, lengths[-1]), lengths)[None]

    def opening(self, path: os.PathLike[str], room: int) -> Samples:
        samples = load_audio(path, self.rate or 0, enough=room)
        if len(samples) > room:
            fits = f"only its first {room / (self.rate or 1):.1f} s fit in one input"
            warnings.warn(f"{name_of(path)}: {fits}", stacklevel=2)
        return samples[:room]

    def _padded(self, samples: Samples, lengths: range) -> Samples:
        samples = standardised(samples) if self.standardise else samples
        return np.pad(samples, (0, holding(lengths, len(samples)) - len(samples)))
