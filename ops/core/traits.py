"""What kind of arithmetic an operator does: all that verification and fp16 need to know of it."""

from __future__ import annotations

from dataclasses import dataclass, fields

from wgtorch.errors import require


@dataclass(frozen=True)
class Traits:
    """An operator with none is approximate, and may be off by a fixed amount near its zeros."""

    exact: bool = False
    """Nothing is rounded."""
    moves: bool = False
    """The results hold only elements of the arguments."""
    view: bool = False
    """The results hold only elements of the first argument, at fixed places."""
    rounds: bool = False
    """The result jumps from one value to the next, so the least error can change it."""
    ranks: bool = False
    """The indices that it gives for one line are all different."""
    relative: bool = False
    """The error shrinks with the values."""
    homogeneous: bool = False
    """A positive factor on the first argument becomes the same factor on the result."""
    resamples: bool = False
    """It reads between elements, so the error follows the largest value and not the mean."""
    trigonometric: bool = False
    """WGSL promises only 11 bits of such functions."""

    @staticmethod
    def named(text: str) -> Traits:
        """The traits that these words name, and those that they imply."""
        known, words = [field.name for field in fields(Traits)], text.split()
        for word in words:  # The list grows as it is read.
            require(word in known, f"{word!r} is not a trait: there are {', '.join(known)}")
            words += _IMPLIED.get(word, ())
        return Traits(**dict.fromkeys(words, True))


_IMPLIED = {
    "moves": ("exact",),
    "view": ("moves", "homogeneous"),
    "rounds": ("exact",),
    "ranks": ("exact",),
    "resamples": ("relative", "homogeneous"),
}
