"""WGSL for reading and writing tensors. Kernels know nothing of layouts and storage types."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from wgtorch.ops.core.layout import Layout, Shape, Strided, is_vectorisable
from wgtorch.ops.core.sizes import surely, varies
from wgtorch.ops.core.value import Value
from wgtorch.runtime.compiler.plan import Storage

Texts = dict[str, str]
"""WGSL definitions, by name."""


@dataclass
class Slot:
    """One binding. It is an array of vec4 if `vector`; `packed` f16 is read without shader-f16."""

    name: str
    storage: Storage
    packed: bool
    writable: bool = False
    vector: bool = False
    condition: str = ""
    """It is written only while this WGSL expression holds."""

    @property
    def element(self) -> str:
        """The type that kernels see."""
        return "i32" if self.storage == "int32" else "f32"

    @property
    def stored(self) -> str:
        """The type of one entry of the array."""
        if self.packed:
            return "vec2<u32>" if self.vector else "u32"
        scalar = "f16" if self.storage == "float16" else self.element
        return f"vec4<{scalar}>" if self.vector else scalar

    def declaration(self, binding: int) -> str:
        access = "read_write" if self.writable else "read"
        variable = f"var<storage, {access}> {self.name}: array<{self.stored}>;"
        return f"@group(0) @binding({binding}) {variable}"


def coordinates(rank: int) -> list[str]:
    return [f"i{axis}" for axis in range(rank)]


def function(name: str, rank: int, body: Sequence[str], result: str = "", extra: str = "") -> str:
    """A function of one coordinate for each axis."""
    parameters = [f"{index}: i32" for index in coordinates(rank)] + [extra] * bool(extra)
    lines = "".join(f"  {line}\n" for line in body)
    return f"fn {name}({', '.join(parameters)}){f' -> {result}' if result else ''} {{\n{lines}}}"


def loaders(name: str, slot: Slot, layout: Layout) -> Texts:
    """`load_<name>`, `load4_<name>`, and the latter's two `halves`."""
    shape, element = layout[0].shape, slot.element
    rank, four = len(shape), f"vec4<{slot.element}>"
    if layout[0].size == 0:
        made = {f"load_{name}": function(f"load_{name}", rank, [f"return {element}();"], element)}
        return made | unsplit(name, rank, [f"return {four}();"], four)
    one = [*_address(layout), f"return {element}({_read_one(slot)});"]
    made = {f"load_{name}": function(f"load_{name}", rank, one, element)}
    if not (slot.vector and is_vectorisable(layout)):
        many = four_loads(name, four, shape, repeated=not layout[0].strides[-1]) if rank else []
        return made | unsplit(name, rank, many, four)
    address = _address(layout, 4)
    wide = "unpack2x16float(entry.x), unpack2x16float(entry.y)" if slot.packed else "entry"
    many = [*address, f"let entry = {slot.name}[address];", f"return {four}({wide});"]
    made[f"load4_{name}"] = function(f"load4_{name}", rank, many, four)
    fetch = [*address, f"return {slot.name}[address];"]
    return made | halves(name, rank, fetch, slot.stored, f"{four}({wide})", four)


def leading(name: str, slot: Slot, value: Value) -> Texts:
    """`leading_<name>()`: the length of the first axis, as far as the bound buffer has room."""
    length = f"{value.shape[0]}"
    if value.is_whole and value.size and not varies(*value.shape):
        each = 4 if slot.vector else 2 if slot.packed else 1
        length = f"i32(arrayLength(&{slot.name}) * {each}u / {value.size // value.shape[0]}u)"
    return {f"leading_{name}": function(f"leading_{name}", 0, [f"return {length};"], "i32")}


def halves(name: str, rank: int, fetch: Sequence[str], held: str, wide: str, four: str) -> Texts:
    """`load4_<name>` in two: `fetch4_<name>` gives a `Held_<name>`, for `widen_<name>`.

    A GPU waits for a load when it first uses it, even if only to turn f16 into f32.
    """
    widen = f"fn widen_{name}(entry: Held_{name}) -> {four} {{\n  return {wide};\n}}"
    return {
        f"Held_{name}": f"alias Held_{name} = {held};",
        f"fetch4_{name}": function(f"fetch4_{name}", rank, fetch, f"Held_{name}"),
        f"widen_{name}": widen,
        f"is_half_{name}": f"const is_half_{name} = {str('f16' in held).lower()};",
    }


def unsplit(name: str, rank: int, body: Sequence[str], four: str) -> Texts:
    """A `load4_<name>` that is more than one read, and so is all in its first half."""
    fetch = [f"return load4_{name}({', '.join(coordinates(rank))});"]
    whole = {f"load4_{name}": function(f"load4_{name}", rank, body, four)}
    return whole | halves(name, rank, fetch, four, "entry", four)


def writers(name: str, slot: Slot, layout: Layout, *, watched: bool) -> Texts:
    """`write_<name>`, and `write4_<name>` for four elements that are all in range.

    If `watched`, they keep the least `excess_over_half` of what they write in `excess_<name>`.
    """
    rank = len(layout[0].shape)
    assignment = f"{slot.name}[address] = {slot.stored}(value);"
    if slot.condition:
        assignment = f"if ({slot.condition}) {{ {assignment} }}"

    def watch(four: str) -> list[str]:
        return [f"excess_{name} = min(excess_{name}, excess_over_half{four}(value));"] * watched

    if slot.vector:
        many = [*_address(layout, 4), assignment, *watch("4")]
    else:
        many = [f"write_{name}({lane(rank, n)}, value[{n}]);" for n in range(4)]
    one = [*_address(layout), assignment, *watch("")]
    element = slot.element
    return {
        f"excess_{name}": f"var<private> excess_{name}: u32 = 0xffffffffu;",
        f"write_{name}": function(f"write_{name}", rank, one, extra=f"value: {element}"),
        f"write4_{name}": function(f"write4_{name}", rank, many, extra=f"value: vec4<{element}>"),
    }


def lane(rank: int, step: int) -> str:
    """The coordinates of the element `step` further along the last axis."""
    return ", ".join(coordinates(rank)) + (f" + {step}" if step else "")


def _read_one(slot: Slot) -> str:
    if slot.packed:
        word = "[address >> 2u][(address >> 1u) & 1u]" if slot.vector else "[address >> 1u]"
        return f"unpack2x16float({slot.name}{word})[address & 1u]"
    return f"{slot.name}[address >> 2u][address & 3u]" if slot.vector else f"{slot.name}[address]"


def four_loads(name: str, four: str, shape: Shape, *, repeated: bool = False) -> list[str]:
    """The body of `load4_<name>`, an element at a time. Those past the end are zero."""
    rank, length = len(shape), shape[-1]
    *others, last = coordinates(rank)
    lanes = []
    for step in range(4):
        if not varies(length) and step >= length:
            lanes.append("0")
        elif step == 0 or length % 4 == 0 or surely(step < length % 4):
            lanes.append(f"load_{name}({lane(rank, 0 if repeated else step)})")
        else:
            clamped = ", ".join([*others, f"min({last} + {step}, {length - 1})"])
            lanes.append(f"select(0, load_{name}({clamped}), {last} + {step} < {length})")
    return [f"return {four}({', '.join(lanes)});"]


def _address(layout: Layout, unit: int = 1) -> list[str]:
    """Statements that leave the element's position in `address`, counted in `unit` elements."""
    lines: list[str] = []
    level, indices = layout[0], coordinates(len(layout[0].shape))
    for depth, inner in enumerate(layout[1:]):
        lines.append(f"let position{depth} = u32({_sum(level, indices, 1)});")
        level = inner.collapsed()
        pitches = Strided.dense(level.shape).strides
        indices = [
            f"i32(position{depth} / {pitch}u % {length}u)"
            for pitch, length in zip(pitches, level.shape, strict=True)
        ]
    return [*lines, f"let address = u32({_sum(level, indices, unit)});"]


def _sum(level: Strided, indices: Sequence[str], unit: int) -> str:
    terms = [str(level.offset // unit)] if level.offset else []
    for index, length, stride in zip(indices, level.shape, level.strides, strict=True):
        if length == 1 or stride == 0:
            continue
        if stride % unit:
            terms.append(f"({index} >> 2u)")
        else:
            terms.append(index if stride == unit else f"{index} * {stride // unit}")
    return " + ".join(terms) or "0"
