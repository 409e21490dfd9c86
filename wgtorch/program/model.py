"""The Program that users hold: its contents, and what can be done with them."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from wgtorch.program.contents import (
    Call,
    Contents,
    Entry,
    List,
    Null,
    Scalar,
    Source,
    Tensor,
    TensorList,
)
from wgtorch.program.saving import save

# Pickles name the entries' classes as this module's.
__all__ = ["Call", "Entry", "List", "Null", "Program", "Scalar", "Source", "Tensor", "TensorList"]


@dataclass(frozen=True, eq=False, repr=False)
class Program(Contents):
    """A chain of ATen-level calls over a table of values. It is immutable."""

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the program and its weights, and return the path of the JSON file."""
        return save(self, path)

    def __repr__(self) -> str:
        return f"<Program: {len(self.chain)} calls, {self.input_names} -> {self.output_names}>"
