"""A model that chats about pictures: how they become tokens, and the two programs that it has.

`vision` turns one tile of a picture into a row of features for each of its tokens. `text` is a
packed step, which reads such a row in place of a token's embedding.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from wgtorch.errors import WgtorchError, require
from wgtorch.program.generation import generates
from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.program.steps import FEATURES

KEY, VISION, TEXT = "vision", "vision", "text"
_Count = Annotated[int, msgspec.Meta(ge=1, le=2**14)]
Sides = tuple[int, int]
"""A width and a height."""


@dataclass(frozen=True)
class Tiling:
    """Idefics3's. A picture is scaled to `longest`, stretched to whole tiles of `side`, and cut.

    The text of each tile is `tile`, with its {row} and {column}. The whole picture follows as one
    tile more.
    """

    side: _Count
    longest: _Count
    split: bool
    tile: str

    def sizes(self, sides: Sides) -> list[Sides]:
        """What a picture is resized to, in turn, before it is cut."""
        ratio, wide = sides[0] / sides[1], sides[0] >= sides[1]

        def shorter(longer: int) -> int:
            return int(longer / ratio if wide else longer * ratio)

        short = shorter(self.longest)
        short = max(short + short % 2, 1)
        scaled = (self.longest, short) if wide else (short, self.longest)
        ratio, wide = scaled[0] / scaled[1], scaled[0] >= scaled[1]
        long = math.ceil(max(scaled) / self.side) * self.side
        short = max(math.ceil(shorter(long) / self.side), 1) * self.side
        return [scaled, *[(long, short) if wide else (short, long)] * self.split]

    def grid(self, sides: Sides) -> Sides:
        """The columns and rows of tiles. There are none if the picture fits in one."""
        width, height = self.sizes(sides)[-1]
        cut = self.split and max(width, height) > self.side
        return (width // self.side, height // self.side) if cut else (0, 0)


@dataclass(frozen=True)
class Vision:
    """A chat template writes a `placeholder` for a picture, and `whole` takes its place.

    That text has `count` of `token`. They attend to each other `both_ways`, or else causally.
    Transparent pixels are laid `on_white`, or else keep their colour.
    """

    placeholder: str
    whole: str
    token: int
    count: _Count
    tiling: Tiling | None = None
    both_ways: bool = False
    on_white: bool = False

    @staticmethod
    def of(step: Program) -> Vision:
        try:
            return msgspec.convert(step.metadata.get(KEY), Vision)
        except msgspec.ValidationError as error:
            raise WgtorchError(f"metadata.{KEY}: {error}") from None

    def as_metadata(self) -> dict[str, Any]:
        return {KEY: msgspec.json.decode(msgspec.json.encode(self))}

    def text(self, sides: Sides) -> str:
        """What stands in a prompt for a picture of these sides."""
        columns, rows = self.tiling.grid(sides) if self.tiling else (0, 0)
        tile = self.tiling.tile if self.tiling else ""
        lines = [
            "".join(
                tile.replace("{row}", str(row)).replace("{column}", str(column))
                for column in range(1, columns + 1)
            )
            for row in range(1, rows + 1)
        ]
        return "\n".join([*lines, "", self.whole]) if lines else self.whole


def sees(whole: Any) -> bool:
    """Whether it is such a model."""
    if not isinstance(whole, Model) or list(whole.programs) != [VISION, TEXT]:
        return False
    step = whole.programs[TEXT]
    return generates(step) and FEATURES in step.inputs


def step_of(whole: Program | Model) -> Program:
    """The program that generates."""
    if not isinstance(whole, Model):
        return whole
    require(sees(whole), f"this model of {', '.join(whole.programs)} does not generate text")
    return whole.programs[TEXT]
