"""How a program's model was called when it was exported, as kept in `metadata.origin`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass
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
    """

    method: str | None = None
    arguments: Any = None
    positional: int = 0
    graph: str | None = None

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
                return Origin(method, arguments, positional, graph)
        raise WgtorchError("the program's metadata.origin is not as export writes it")

    def as_metadata(self) -> dict[str, Any]:
        facts = {key: value for key, value in asdict(self).items() if value}
        return {"origin": facts} if facts else {}

    def named(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """Each recorded argument by its parameter's name, holding these inputs."""
        return {} if self.arguments is None else dict(rebuild(self.arguments, inputs))
