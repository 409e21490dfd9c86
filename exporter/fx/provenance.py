"""Where in the user's model a graph node or an exception came from."""

from __future__ import annotations

import contextlib
import functools
import re
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.fx import Node

from wgtorch import errors, importing
from wgtorch.program.model import Source

ROOT = "wgtorch_root"
"""The attribute under which the user's module is traced."""

_FRAME = re.compile(r'File "(.+)", line (\d+), in .*\n(?: {2,}(?!File ")(\S.*))?')
_OWN = (
    *(Path(torch.__file__).parent, Path(__file__).parents[1]),
    *(Path(str(module.__file__)) for module in (contextlib, errors, importing)),
)


@dataclass(frozen=True)
class Place:
    """A module path, and the innermost line that is not torch's own."""

    module: str = ""
    file: str = ""
    line: int = 0
    code: str = ""

    def source(self, *nodes: str) -> Source:
        # A program gets published, so it names the file but not the author's folders.
        line = f"{Path(self.file).name}:{self.line}" if self.file else ""
        return Source(self.module, nodes, line)

    @property
    def quote(self) -> str:
        return f"{self.file}:{self.line}: {self.code}".rstrip(": ") if self.file else ""

    def __str__(self) -> str:
        module = f"module '{self.module}'" if self.module else "the top-level module"
        return f"{module}, at {self.quote}" if self.file else module


def place_of(node: Node) -> Place:
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    module = module_path(stack[-1][0]) if stack else ""
    return place_in_text(node.meta.get("stack_trace") or "", module)


def place_in_text(stack: str, module: str = "") -> Place:
    frames = _FRAME.findall(stack)
    return _innermost(module, ((file, int(line), code) for file, line, code in frames))


def place_of_caller() -> Place:
    frames = traceback.extract_stack()
    return _innermost("", ((f.filename, f.lineno or 0, f.line or "") for f in frames))


def place_of_error(error: BaseException) -> Place:
    frames = traceback.extract_tb(error.__traceback__)
    return _innermost("", ((f.filename, f.lineno or 0, f.line or "") for f in frames))


def module_path(traced: str) -> str:
    """A path within the traced wrapper, as a path within the user's module."""
    return re.sub(rf"^(L\['self'\]\.?)?({ROOT}\.?)?", "", traced)


@functools.cache
def is_own(file: Path) -> bool:
    """Whether code is torch's or ours, and so no part of the model."""
    made = str(file).startswith(("<eval", "<frozen", "<string>"))
    return made or any(file.is_relative_to(place) for place in _OWN)


def _innermost(module: str, frames: Iterable[tuple[str, int, str]]) -> Place:
    for file, line, code in reversed(list(frames)):
        if not is_own(Path(file)):
            return Place(module, file, line, code)
    return Place(module)
