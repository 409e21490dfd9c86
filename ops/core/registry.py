"""The table of operators: each one's signature, and the function that lowers it.

Lowering is also the shape rule. Checking a call lowers it into a graph that is thrown away, so
the shapes that validation accepts are the shapes that the kernels produce.
"""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from wgtorch.errors import WgtorchError, require
from wgtorch.ops.core.graph import Graph
from wgtorch.ops.core.layout import Shape
from wgtorch.ops.core.sizes import Size
from wgtorch.ops.core.target import Target
from wgtorch.ops.core.traits import Traits
from wgtorch.ops.core.value import Value

Lowering = Callable[..., Value | Sequence[Value]]
_Function = TypeVar("_Function", bound=Lowering)
_REQUIRED: Any = object()

_ACCEPTS: dict[str, Callable[[Any], bool]] = {
    "Tensor": lambda argument: isinstance(argument, Value),
    "Scalar": lambda argument: isinstance(argument, int | float | Size),
    "Operand": lambda argument: isinstance(argument, Value | int | float | Size),
    "int": lambda argument: type(argument) in (int, Size) and -(2**63) <= argument < 2**63,
    "float": lambda argument: type(argument) in (int, float),
    "bool": lambda argument: isinstance(argument, bool),
    "str": lambda argument: isinstance(argument, str),
    "Ignored": lambda argument: not isinstance(argument, Value),
}


@dataclass(frozen=True)
class TensorType:
    shape: Shape
    dtype: str


@dataclass(frozen=True)
class Parameter:
    """`kind` is a key of `_ACCEPTS`, then any of `?` (may be null) and `[]` (a list of)."""

    kind: str
    name: str
    default: Any = _REQUIRED

    def bind(self, argument: Any) -> Any:
        """Check an argument. A null where none is allowed stands for the default."""
        if argument is _REQUIRED or (argument is None and not _matches(self.kind, None)):
            require(self.default is not _REQUIRED, f"argument '{self.name}' is missing")
            argument = self.default
        if not _matches(self.kind, argument):
            got = "a tensor" if isinstance(argument, Value) else repr(argument)[:60]
            raise WgtorchError(f"argument '{self.name}' must be {self.kind}, not {got}")
        return float(argument) if self.kind in ("float", "float?") and argument else argument


def _matches(kind: str, argument: Any) -> bool:
    if kind.endswith("?"):
        return argument is None or _matches(kind[:-1], argument)
    if kind.endswith("[]"):
        return isinstance(argument, list | tuple) and all(_matches(kind[:-2], a) for a in argument)
    return _ACCEPTS[kind](argument)


@dataclass(frozen=True)
class Operator:
    name: str
    parameters: tuple[Parameter, ...]
    lowering: Lowering
    traits: Traits = field(default_factory=Traits)
    terms: Callable[..., int] | None = None
    along: Callable[..., Sequence[int]] | None = None
    reference: Callable[..., Any] | None = None

    def taken(self, arguments: Sequence[Any]) -> list[Any]:
        """A sound call's arguments as its functions take them, whatever stands for a tensor."""
        padded = itertools.zip_longest(self.parameters, arguments, fillvalue=_REQUIRED)
        return [
            parameter.bind(argument) if argument is None or argument is _REQUIRED else argument
            for parameter, argument in padded
            if parameter.kind != "Ignored"
        ]

    def bind(self, arguments: Sequence[Any]) -> list[Any]:
        """Checked arguments, with defaults for those left off the end."""
        missing = len(self.parameters) - len(arguments)
        require(missing >= 0, f"expected {len(self.parameters)} arguments, got {len(arguments)}")
        padded = [*arguments, *[_REQUIRED] * missing]
        return [p.bind(a) for p, a in zip(self.parameters, padded, strict=True)]

    def lower(self, graph: Graph, arguments: Sequence[Any]) -> Value | Sequence[Value]:
        bound = zip(self.parameters, self.bind(arguments), strict=True)
        return self.lowering(graph, *(a for p, a in bound if p.kind != "Ignored"))

    def infer(
        self, arguments: Sequence[Any], result_dtype: str | None = None
    ) -> TensorType | list[TensorType]:
        """The result's type, from arguments in which a tensor is anything with a shape and dtype.

        Every float result is reported as float32: how it is stored is the program's choice.
        """
        graph = Graph(Target())
        graph.result_dtype = result_dtype

        def placeholder(argument: Any) -> Any:
            if isinstance(argument, list | tuple):
                return [placeholder(item) for item in argument]
            if hasattr(argument, "shape"):
                return graph.input(argument.shape, str(argument.dtype))
            return argument

        result = self.lower(graph, placeholder(arguments))
        if isinstance(result, Value):
            return TensorType(result.shape, result.dtype)
        return [TensorType(value.shape, value.dtype) for value in result]


OPERATORS: dict[str, Operator] = {}
BUILT_IN: dict[str, Operator] = {}
"""Those that come with wgtorch, and not from its users."""


def operator(
    name: str,
    signature: str,
    *,
    traits: str = "",
    terms: Callable[..., int] | None = None,
    along: Callable[..., Sequence[int]] | None = None,
    reference: Callable[..., Any] | None = None,
) -> Callable[[_Function], _Function]:
    """Register a lowering under an ATen-style signature: `"Tensor self, int[] dim=[]"`.

    The function takes the graph and then each argument, except those of kind `Ignored`
    (dtype, layout, device, memory format). `Operand` is a tensor or a number.

    The rest is for verification and fp16. Each function here takes the same arguments, without
    the graph.

    Args:
        traits: Words for the kind of arithmetic: the fields of `Traits`.
        terms: How many terms are added up for each element of the result. By default, the size
            of the largest argument over that of the result.
        along: If the last result holds indices into the first argument, which ties leave open:
            the axes that they count along.
        reference: What the call should give, where torch has no operator of this name. It takes
            the `torch` module first, so that the operator's file need not import it.
    """
    named = Traits.named(traits)
    parameters = []
    for text in filter(None, re.split(r",\s*(?![^\[]*\])", signature)):
        match = re.fullmatch(r"((\w+)[?\[\]]*) (\w+)(?:=(.+))?", text.strip())
        if match is None or match[2] not in _ACCEPTS:
            raise WgtorchError(f"{name}: cannot read the parameter {text!r}")
        omitted = None if match[2] == "Ignored" else _REQUIRED
        default = ast.literal_eval(match[4]) if match[4] else omitted
        parameters.append(Parameter(match[1], match[3], default))

    def register(lowering: _Function) -> _Function:
        require(name not in OPERATORS, f"operator {name} is already registered")
        OPERATORS[name] = Operator(
            name, tuple(parameters), lowering, named, terms, along, reference
        )
        return lowering

    return register


def find(name: str) -> Operator:
    require(name in OPERATORS, f"unknown operator {name[:100]!r}")
    return OPERATORS[name]
