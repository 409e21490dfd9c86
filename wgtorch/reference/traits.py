"""What the operator of a call says of its arithmetic."""

from __future__ import annotations

from wgtorch.ops.core.registry import find
from wgtorch.ops.core.traits import Traits
from wgtorch.program.model import Call


def traits(call: Call) -> Traits:
    return find(call.name).traits


def selects(call: Call) -> bool:
    """Whether the last result holds indices, which ties leave open."""
    return find(call.name).along is not None


def aten_name(call: Call) -> str:
    """`add` for every overload of `aten.add`, and nothing for an operator of another namespace."""
    namespace, _, rest = call.name.partition(".")
    return rest.partition(".")[0] if namespace == "aten" else ""
