"""How a program's model was called when it was exported, as kept in `metadata.origin`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from wgtorch.errors import WgtorchError
from wgtorch.program.model import Program
from wgtorch.program.structure import rebuild


@dataclass(frozen=True)
class Origin:
    """The defaults describe a module's `forward`, given each input by position.

    `arguments` is a structure whose numbers are inputs: a dict by parameter name, of which the
    first `positional` were given by position. `graph` is a digest of a graph that someone else
    exported, whose node names need not mean what a fresh trace's do.

    Where the call was more than tensors, `parameters` names the function's parameters in order,
    and `fixed` is a structure of those that held no tensor, given or left at their defaults.
    `spellings` has the `repr` of those that JSON has no form for: dtypes, enums and infinities.
    """

    method: str | None = None
    arguments: Any = None
    positional: int = 0
    graph: str | None = None
    parameters: Sequence[str] = ()
    fixed: Any = None
    spellings: Mapping[str, str] = field(default_factory=dict)

    @staticmethod
    def of(program: Program) -> Origin:
        facts = program.metadata.get("origin", {})
        match asdict(Origin()) | facts if isinstance(facts, dict) else None:
            case {
                "method": str() | None as method,
                "arguments": {"kind": "dict"} | None as arguments,
                "positional": int(positional),
                "graph": str() | None as graph,
            }:
                origin = Origin(method, arguments, positional, graph)
            case _:
                raise WgtorchError("the program's metadata.origin is not as export writes it")
        # Version 1 left the other keys free, so any of another form are the author's.
        match asdict(origin) | facts:
            case {
                "parameters": [*parameters],
                "fixed": {"kind": "dict"} | None as fixed,
                "spellings": dict(spellings),
            } if all(isinstance(name, str) for name in parameters):
                return replace(origin, parameters=parameters, fixed=fixed, spellings=spellings)
        return origin

    def as_metadata(self) -> dict[str, Any]:
        facts = {key: value for key, value in asdict(self).items() if value}
        return {"origin": facts} if facts else {}

    def named(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """Each recorded argument by its parameter's name, holding these inputs."""
        return {} if self.arguments is None else dict(rebuild(self.arguments, inputs))

    def fixed_values(self) -> dict[str, Any]:
        return {} if self.fixed is None else dict(rebuild(self.fixed, []))
