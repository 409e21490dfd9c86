"""What fp16 conversion did to a program, as kept in its metadata."""

from __future__ import annotations

from dataclasses import dataclass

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
