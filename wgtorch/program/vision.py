"""A model that chats about pictures: how they become tokens, and the two programs that it has.

`vision` turns one tile of a picture into a row of features for each of its tokens. `text` is a
packed step, which reads such a row in place of a token's embedding.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import msgspec

from wgtorch.errors import require
from wgtorch.program.generation import generates
from wgtorch.program.metadata import converted
from wgtorch.program.model import Program
from wgtorch.program.networks import Model
from wgtorch.program.steps import FEATURES

KEY, VISION, TEXT = "vision", "vision", "text"
_Count = Annotated[int, msgspec.Meta(ge=1, le=2**14)]
_Level = Annotated[int, msgspec.Meta(ge=0, le=255)]
Sides = tuple[int, int]
"""A width and a height."""


@dataclass(frozen=True)
class Tiling:
    """Idefics3's. A picture is scaled to `longest`, stretched to whole tiles of `side`, and cut.

    With no `longest` it is not scaled. The text of each tile is `tile`, with its {row} and
    {column}. The whole picture follows as one tile more.
    """

    side: _Count
    longest: _Count | None
    split: bool
    tile: str

    def sizes(self, sides: Sides) -> list[Sides]:
        """What a picture is resized to, in turn, before it is cut."""
        ratio, wide = sides[0] / sides[1], sides[0] >= sides[1]

        def shorter(longer: int) -> int:
            return int(longer / ratio if wide else longer * ratio)

        scaled = sides
        if self.longest:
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
class Patching:
    """Qwen-VL's. A picture is one tile, of `least` to `most` pixels, in whole squares of `side`.

    Each square becomes a token, whose position under M-RoPE is its row and column. The vision
    program takes `squares`, [count, 3, side, side], and `grid`, their rows and columns. If it
    attends within a `window` of so many squares each way, the first axis of `windows`, which is
    empty, counts those.
    """

    side: _Count
    least: Annotated[int, msgspec.Meta(ge=1)]
    most: Annotated[int, msgspec.Meta(ge=1)]
    window: Annotated[int, msgspec.Meta(ge=0)] = 0
    THINNEST: ClassVar[int] = 200

    def grid(self, sides: Sides) -> Sides:
        """The columns and rows of squares, by transformers' `smart_resize`."""
        side, area = self.side, math.prod(sides)
        require(
            max(sides) <= self.THINNEST * min(sides),
            f"the picture is {sides[0]} x {sides[1]}, and the model's processor takes none that is "
            f"over {self.THINNEST} times as long as it is wide",
        )
        columns, rows = (round(n / side) for n in sides)
        if columns * rows * side**2 > self.most:
            columns, rows = (max(int(n / math.sqrt(area / self.most) / side), 1) for n in sides)
        elif columns * rows * side**2 < self.least:
            columns, rows = (math.ceil(n * math.sqrt(self.least / area) / side) for n in sides)
        return columns, rows

    def windows(self, grid: Sides) -> int:
        return math.prod(math.ceil(n / self.window) for n in grid)


@dataclass(frozen=True)
class Vision:
    """A chat template writes a `placeholder` for a picture, and `whole` takes its place.

    That text has `count` of `token`. With `patching` it has one, and is repeated for each square,
    of which there are up to `count`. The tokens attend to each other `both_ways`, or else causally.
    Transparent pixels are laid `on_white`, or else keep their colour. With a `border`, a picture
    is first made square with that colour.
    """

    placeholder: str
    whole: str
    token: int
    count: Annotated[int, msgspec.Meta(ge=1)]
    tiling: Tiling | None = None
    both_ways: bool = False
    on_white: bool = False
    patching: Patching | None = None
    border: tuple[_Level, _Level, _Level] | None = None

    @staticmethod
    def of(step: Program) -> Vision:
        return converted(step.metadata.get(KEY), Vision, f"metadata.{KEY}")

    def as_metadata(self) -> dict[str, Any]:
        return {KEY: msgspec.json.decode(msgspec.json.encode(self))}

    def counts(self, sides: Sides) -> list[int]:
        """The tokens of each tile, for a picture of these sides."""
        if not self.patching:
            return [self.count] * (1 + (math.prod(self.tiling.grid(sides)) if self.tiling else 0))
        count, pixels = math.prod(self.patching.grid(sides)), self.count * self.patching.side**2
        require(
            count <= self.count,
            f"a picture of {sides[0]} x {sides[1]} makes {count:,} tokens, and this export takes "
            f"{self.count:,}. Shrink it, or export with a larger --context, or with --max-pixels "
            f"under {pixels:,}, to which the processor then shrinks every picture",
        )
        return [count]

    def text(self, sides: Sides) -> str:
        """What stands in a prompt for a picture of these sides."""
        if self.patching:
            return self.whole * sum(self.counts(sides))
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
