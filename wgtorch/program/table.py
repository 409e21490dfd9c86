"""A growing table of values in which equal constants and literals share one entry."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wgtorch.program.contents import Entry, Tensor

_SAMPLES = 1024


class Table:
    """Starts from `entries` as they are. What `add` is given is shared from then on."""

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self.entries = list(entries)
        self._literals: dict[str, int] = {}
        self._constants: dict[Hashable, list[tuple[int, NDArray[Any]]]] = {}

    def add(self, entry: Entry) -> int:
        """The index of an entry like this one. Only variable tensors are always new."""
        index = fresh = len(self.entries)
        if not isinstance(entry, Tensor):
            # The text tells 1 from 1.0 and True, which promote differently, and 0.0 from -0.0.
            index = self._literals.setdefault(repr(entry), fresh)
        elif entry.data is not None:
            index = self._find_constant(entry.data, fresh)
        if index == fresh:
            self.entries.append(entry)
        return index

    def _find_constant(self, data: NDArray[Any], fresh: int) -> int:
        # A sample tells nearly all weights apart, so few are read in full. Bits are compared.
        bits = data.reshape(-1).view(f"u{data.itemsize}")
        sample = bits[:: bits.size // _SAMPLES | 1].tobytes()
        alike = self._constants.setdefault((data.shape, data.dtype.name, sample), [])
        for index, other in alike:
            if np.array_equal(bits, other):
                return index
        alike.append((fresh, bits))
        return fresh
