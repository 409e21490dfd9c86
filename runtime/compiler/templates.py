"""Renders kernel templates, and finds the definitions that a piece of WGSL needs."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping
from importlib import resources
from typing import Any

import jinja2
import numpy as np

from wgtorch.errors import require
from wgtorch.ops.core.graph import Kernel, Number
from wgtorch.ops.core.sizes import Size

_WORD = re.compile(r"[A-Za-z_]\w*")
_COMMENT_OR_SIZE = re.compile(r"//.*|`([^`\n]+)`(u\b)?")


def literal(number: Number) -> str:
    """A number as a WGSL expression: f32 for a float, and i32 otherwise."""
    if isinstance(number, Size):
        return str(number)
    if not isinstance(number, float):
        require(-(2**31) <= number < 2**31, f"{number} does not fit the 32 bits of an integer here")
        return f"i32({int(number)})" if number < 0 else f"{int(number)}i"
    with np.errstate(over="ignore"):
        rounded = float(np.float32(number))
    if math.isnan(rounded):
        return "nan()"
    text = "infinity()" if math.isinf(rounded) else f"{abs(rounded)!r}f"
    return f"(-{text})" if math.copysign(1, rounded) < 0 else text


_environment = jinja2.Environment(
    loader=jinja2.PackageLoader("wgtorch.ops", "kernels"),
    undefined=jinja2.StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.globals["literal"] = literal


@functools.lru_cache(maxsize=256)
def _template(source: str) -> jinja2.Template:
    if source.endswith(".wgsl"):
        return _environment.get_template(source)
    return _environment.from_string(source)


def preload() -> None:
    """Parse the templates that nearly every model needs, which takes a tenth of a second."""
    for name in ("gemm_frame", "gemm", "convolution", "each", "matmul", "team", "depthwise"):
        _template(f"{name}.wgsl")


def render(kernel: Kernel) -> tuple[str, dict[str, str]]:
    """The kernel's text, and a definition for each of its capitalised constants."""
    constants: dict[str, Any] = {"THREADS": kernel.threads, **kernel.constants}
    if constants.get("body"):
        constants["body"] = _template(constants["body"]).render(constants)
    definitions = {
        name: f"const {name} = {str(value).lower() if type(value) is bool else literal(value)};"
        for name, value in constants.items()
        if name.isupper() and isinstance(value, int | float)
    }
    text = _template(kernel.template).render(constants)
    if sizes := {n: str(v) for n, v in constants.items() if n.isupper() and isinstance(v, Size)}:
        text = _WORD.sub(lambda word: sizes.get(word[0], word[0]), text)
    return text, definitions


def is_ours(kernel: Kernel) -> bool:
    """Whether its WGSL is a file of this package."""
    return bool((kernel.constants.get("body") or kernel.template).endswith(".wgsl"))


class Renderer:
    """`render` for one program, whose layers mostly have the same kernels."""

    def __init__(self) -> None:
        self._done: dict[str, tuple[Kernel, tuple[str, dict[str, str]]]] = {}

    def __call__(self, kernel: Kernel) -> tuple[str, dict[str, str]]:
        if not is_ours(kernel):  # A user's own constants need not be comparable.
            return render(kernel)
        # The text tells 1 from 1.0 and True, and equality tells apart what prints alike.
        key = repr(kernel)
        if key not in self._done or self._done[key][0] != kernel:
            self._done[key] = kernel, render(kernel)
        text, definitions = self._done[key][1]
        return text, dict(definitions)


def with_uniforms(source: str) -> tuple[str, list[str]]:
    """The source with each quoted size read from `sizes`, and the text of each of its members."""
    members: dict[str, int] = {}

    def member(found: re.Match[str]) -> str:
        if found[1] is None:
            return found[0]
        read = f"sizes.n{members.setdefault(found[1], len(members))}"
        return f"u32({read})" if found[2] else read

    return _COMMENT_OR_SIZE.sub(member, source), list(members)


@functools.cache
def library() -> dict[str, str]:
    """The top-level functions that any shader may call, by name."""
    folder = resources.files("wgtorch.ops") / "kernels"
    files = [file for file in folder.iterdir() if file.name.startswith(("bits.", "library"))]
    text = "\n".join(file.read_text("utf-8") for file in files)
    return {m[1]: m[0] for m in re.finditer(r"^fn (\w+).*?^}", text, re.MULTILINE | re.DOTALL)}


@functools.lru_cache(maxsize=1024)
def words(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_WORD.findall(_COMMENT_OR_SIZE.sub("", text))))


def needed(text: str, definitions: Mapping[str, str]) -> list[str]:
    """The names of the definitions that the text uses, directly or not, and does not make."""
    own = set(re.findall(r"^(?:fn|const|alias) (\w+)", text, re.MULTILINE))
    found: dict[str, None] = {}
    pending = [text]
    while pending:
        for word in words(pending.pop()):
            if word in definitions and word not in found and word not in own:
                found[word] = None
                pending.append(definitions[word])
    return list(found)
