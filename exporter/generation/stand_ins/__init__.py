"""Functions that stand in for transformers' own while a step runs, where those cannot be traced.

Each takes the `Run` and the original function, and then that function's arguments, by its names.
The check of a step against the model's own `generate` holds them to the originals.
"""

from wgtorch.exporter.generation.stand_ins import attention, experts, packed, recurrent
from wgtorch.exporter.generation.stand_ins.run import STAND_INS, Run

__all__ = ["STAND_INS", "Run", "attention", "experts", "packed", "recurrent"]
