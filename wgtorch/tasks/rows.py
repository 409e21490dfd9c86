"""What the tasks on texts and recordings share: what fills each input of their model."""

from __future__ import annotations

from wgtorch.errors import require
from wgtorch.program.model import Program
from wgtorch.program.networks import Model


def roles_of(program: Program | Model) -> list[str]:
    """What fills each input of a model of text or audio: `values`, their `mask`, or `types`."""
    shapes, roles = program.input_shapes, list[str]()
    require(shapes, "this model takes no tensors")
    for name, shape in shapes.items():
        others = "mask" if "mask" in name else "types" if "type" in name else None
        role = others if roles else "values"
        require(
            role and len(shape) == 2 and shape == next(iter(shapes.values())),
            "a model of text or audio takes [batch, length], and then only inputs of that shape "
            f"with 'mask' or 'type' in their names, but this one takes {name}: {list(shape)}",
        )
        roles.append(str(role))
    return roles
