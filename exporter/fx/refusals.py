"""The kinds of refusal, which carry as data whatever a later stage acts on."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from wgtorch.errors import WgtorchError
from wgtorch.program.messages import first_few

_MODULES_NAMED = 6


class ExportError(WgtorchError):
    """A problem, and advice that a caller who knows better may replace.

    The model might export if some of `sizes` were fixed. None stands for any size.
    """

    def __init__(self, problem: str, advice: str = "", sizes: Collection[str] | None = ()) -> None:
        super().__init__(problem)
        self.problem, self.advice, self.sizes = problem, advice, sizes

    def __str__(self) -> str:
        return f"{self.problem}\n{self.advice}".rstrip()


class RangeError(ExportError):
    """The graph is right at only some of the sizes in a range."""


class TraceError(ExportError):
    """torch failed on the model."""


class ExamplesError(TraceError):
    """It may be the example inputs that are at fault. The advice is for whoever chose them."""


@contextlib.contextmanager
def sizes_suspected() -> Iterator[None]:
    """Around work whose refusals may be due to any size that varies."""
    try:
        yield
    except WgtorchError as error:
        raise ExportError(str(error), sizes=None) from error


@dataclass(frozen=True)
class Refusal:
    """`line` is the user's source line, ready to print."""

    operator: str
    reason: str
    module: str
    line: str


def refuse(refusals: Sequence[Refusal], headline: str, advice: str) -> ExportError:
    """One error for all the refusals, grouped by operator and then by source line."""
    groups: dict[tuple[str, str], dict[str, dict[str, None]]] = defaultdict(dict)
    for refusal in refusals:
        lines = groups[refusal.operator, refusal.reason]
        lines.setdefault(refusal.line, {})[refusal.module] = None
    text = [f"{headline}:"]
    for (operator, reason), lines in groups.items():
        text.append(f"  {operator}: {reason}")
        for line, modules in lines.items():
            names = [f"'{module}'" if module else "the top-level module" for module in modules]
            text.append(f"    in {first_few(names, _MODULES_NAMED)}")
            if line:
                text.append(f"      at {line}")
    return ExportError("\n".join(text), advice)
