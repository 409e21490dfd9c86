"""What fp16 conversion and quantising did to a program, as kept in its metadata."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from wgtorch.errors import WgtorchError
from wgtorch.program.model import Program


@dataclass(frozen=True)
class Conversion:
    """`scales` says by what power of two each graph node's value differs from the module's."""

    error: float
    samples: int
    decisions: list[str]
    scales: dict[str, int]

    @staticmethod
    def of(program: Program) -> Conversion | None:
        match program.metadata.get("float16"):
            case None:
                return None
            case {
                "error": int() | float() as error,
                "samples": int(samples),
                "decisions": list(decisions),
                "scales": dict(scales),
            } if all(type(n) is int and abs(n) < 300 for n in scales.values()):
                return Conversion(error, samples, [str(line) for line in decisions], scales)
        raise WgtorchError("the program's metadata.float16 is not as fp16 conversion writes it")

    @property
    def loss(self) -> str:
        samples = f"{self.samples} sample" + "s" * (self.samples != 1)
        return f"fp16 changes the outputs by about {self.error:.1e} (relative L2, {samples})."


@dataclass(frozen=True)
class Quantization:
    """`error` was measured on `samples` inputs of the kind that `inputs` names.

    `spread` is how far weights were moved, in levels. `costliest` pairs layers with their share
    of the squared error.
    """

    scheme: str
    error: float | None
    samples: int
    inputs: str
    spread: float
    costliest: list[list[Any]]
    decisions: list[str]

    @staticmethod
    def of(program: Program) -> Quantization | None:
        # Version 1 had no quantised weights, and left the key free for its users.
        match program.metadata.get("quantization") if program.is_quantized else None:
            case None:
                return None
            case {
                "scheme": str(scheme),
                "error": int() | float() | None as error,
                "samples": int(samples),
                "inputs": str(inputs),
                "spread": int() | float() as spread,
                "costliest": list(costliest),
                "decisions": list(decisions),
            } if 0 <= spread < 256 and all(map(_is_share, costliest)):
                lines = [str(line) for line in decisions]
                return Quantization(scheme, error, samples, inputs, spread, costliest, lines)
        raise WgtorchError("the program's metadata.quantization is not as quantising writes it")

    def describe(self) -> list[str]:
        """What was done and what it cost, a sentence a line."""
        lines = list(self.decisions)
        if self.costliest:
            listed = ", ".join(f"{name} ({share:.0%})" for name, share in self.costliest)
            lines.append(f"The layers that cost most, by share of the squared error: {listed}.")
        if not self.samples:
            return [*lines, f"The model's own {self.scheme} weights stay packed, as they were."]
        if self.error is None:
            return [*lines, f"The loss from {self.scheme} was not measured: no output is a float."]
        samples = f"{self.samples} {self.inputs} sample" + "s" * (self.samples != 1)
        change = f"change the outputs by about {self.error:.1e} (relative L2, {samples})"
        return [*lines, f"{self.scheme} weights {change}."]


def _is_share(pair: object) -> bool:
    match pair:
        case [str(), int() | float()]:
            return True
    return False
