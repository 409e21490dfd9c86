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
from wgtorch.program.sizing import chosen_sizes, specialised
from wgtorch.program.validation import validate
from wgtorch.program.writer import write_program

# Pickles name the entries' classes as this module's.
__all__ = ["Call", "Entry", "List", "Null", "Program", "Scalar", "Source", "Tensor", "TensorList"]


@dataclass(frozen=True, eq=False, repr=False)
class Program(Contents):
    """One network: a chain of ATen-level calls over a table of values. It is immutable.

    Attributes:
        inputs: The tensors that a caller gives, by name. Each has a `shape` and a `dtype`.
        outputs: The tensors that a run returns, by name.
        input_shapes: The inputs' shapes, by name.
        sizes: The lengths that vary, by name. Each has `min`, `max` and `example`.
        metadata: JSON facts, such as the task and its labels.
    """

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the program and its weights, and return the path of the JSON file."""
        validate(self)
        return save(lambda weights: write_program(self, weights), path)

    def specialise(self, /, **sizes: int) -> Program:
        """The program with fixed shapes. A size that is not given takes the example's value."""
        validate(self)
        return specialised(self, chosen_sizes(self, sizes))

    def __repr__(self) -> str:
        def ports(names: tuple[str, ...], ids: tuple[int, ...]) -> str:
            entries = zip(names, (self.values[index] for index in ids), strict=False)
            return ", ".join(
                f"{name}: {entry.dtype} {list(entry.shape)}" if isinstance(entry, Tensor) else name
                for name, entry in entries
            )

        inputs = ports(self.input_names, self.input_ids)
        outputs = ports(self.output_names, self.output_ids)
        ranges = "".join(f", {s.name} {s.min}..{s.max}" for s in self.sizes.values())
        count = len(self.state)
        state = f", state of {count} tensor{'s' * (count > 1)}" * bool(count)
        match self.metadata:
            case {"generation": {"context": int(context)}} if self.sizes:
                state += f", generates in a context of {context}"
        return f"<Program ({inputs}) -> ({outputs}){ranges}{state}, {len(self.chain)} calls>"
