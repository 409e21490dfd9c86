"""Writes one dispatch's shader: a kernel between generated loads and a fused `store`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from wgtorch.ops.core.graph import Kernel, Node, each
from wgtorch.ops.core.layout import Layout, Shape, Strided, is_vectorisable
from wgtorch.ops.core.sizes import ceil_div, largest, varies
from wgtorch.ops.core.target import MATRIX_FEATURE, Target
from wgtorch.ops.core.value import Block, Value
from wgtorch.runtime.compiler import accessors, templates
from wgtorch.runtime.compiler.accessors import Slot, function
from wgtorch.runtime.compiler.formulas import Formula, type_of
from wgtorch.runtime.compiler.fusion import RESTORE, Group, seen_through
from wgtorch.runtime.compiler.memory import Region
from wgtorch.runtime.compiler.plan import MAX_GROUPS
from wgtorch.runtime.compiler.shader_reuse import Blanks

_REPORT = """fn report(code: u32) {
  // Later faults may only follow from the first.
  if (atomicLoad(&status[0]) == 0u) { atomicMax(&status[0], code); }
}"""
# Tint wants fragments' places to be the same for a workgroup, where a subgroup is enough.
_MATRIX_DIRECTIVES = """enable chromium_experimental_subgroup_matrix;
diagnostic(off, chromium.subgroup_matrix_uniformity);"""


@dataclass(frozen=True)
class Shader:
    """`bindings` are (block, writable) pairs in binding order; None is the status buffer.

    `sizes` are the texts of those that it reads from a uniform buffer, which is bound last.
    """

    source: str
    bindings: list[tuple[Block | None, bool]]
    groups: tuple[int, int, int]
    features: frozenset[str]
    sizes: list[str]


def write(
    group: Group,
    kernel: Kernel | None,
    regions: Mapping[Block, Region],
    target: Target,
    fault_code: Callable[[Node], int],
    guarded: Collection[Block],
    render: templates.Renderer,
    blanks: Blanks | None = None,
) -> Shader:
    """`kernel` is the chosen candidate of the group's launch, if it has one."""
    epilogue = Formula(group, "", blanks)
    prologues = {name: Formula(each, f"{name}_", blanks) for name, each in group.feeders.items()}
    loads = {name: value.located() for value, name in epilogue.operands.items()}
    updated = group.launch.updated if group.launch else {}
    names = epilogue.results | {value.block: name for name, value in updated.items()}
    stores = {names[block]: block.whole.located() for block in group.stored}

    shape = group.shape
    if group.launch and kernel:
        for name, value in group.launch.inputs.items():
            if name in prologues:
                operands = prologues[name].operands
                loads |= {own: seen_through(value, each) for each, own in operands.items()}
            else:
                loads[name] = value.located()
    else:
        shape = _collapse(loads, stores)
        kernel = each("pointwise", "", shape, 0, vector=shape[-1] % 4 == 0)
    ragged = not shape or shape[-1] % 4 != 0
    if blanks:
        kernel, shape = blanks.kernel(kernel), (*shape[:-1], *map(blanks.number, shape[-1:]))
        loads = {name: blanks.value(value) for name, value in loads.items()}
        stores = {name: blanks.value(value) for name, value in stores.items()}
    body, definitions = render(kernel)
    body = _with_bounded_lane(body, kernel.threads)
    whole_vectors = not ragged and "store" not in templates.words(body)

    slots = _slots(loads, stores, regions, target, whole_vectors, updated)
    watched = [names[block] for block in group.narrowed]
    # One that reports overflows cannot read the status too, and its writes are undone instead.
    for block in () if watched else slots.keys() & guarded:
        restores = any(step.name == RESTORE for step in group.steps)
        slots[block].condition = f"earlier_status {'!=' if restores else '=='} 0u"
    definitions |= templates.library()
    for name, value in loads.items():
        definitions |= accessors.loaders(name, slots[value.block], value.layout)
    for name, value in stores.items():
        definitions |= accessors.writers(
            name, slots[value.block], value.layout, watched=name in watched
        )
    for name, value in updated.items():
        definitions[f"update4_{name}"] = _updater(name, value)
    for name, value in group.launch.inputs.items() if group.launch else ():
        if name in loads and value.rank:
            definitions |= accessors.leading(name, slots[loads[name].block], value.located())
    for formula in (epilogue, *prologues.values()):
        definitions |= formula.functions(fault_code)
    for name, formula in prologues.items():
        definitions |= formula.loaders(name, loads[next(iter(formula.operands.values()))].shape)
    for width in (1, 4):
        statements = epilogue.writes(len(shape), width)
        if width == 4 and ragged:
            statements = _lane_by_lane(shape, bool(group.launch))
        name, element = ("store4", "vec4<Element>") if width == 4 else ("store", "Element")
        value_parameter = f"result0: {element}" if group.launch else ""
        definitions[name] = function(name, len(shape), statements, extra=value_parameter)
    definitions |= {
        "Element": f"alias Element = {type_of(group.nodes[0].result.whole)};",
        "report": _REPORT,
        "fault": "fn fault() {\n  report(fault_code);\n}",
        "fault_code": "var<private> fault_code: u32;",
        "status": "",
        "earlier_status": "",
        "unseen_zero": "var<private> unseen_zero: u32;",
        **{slot.name: "" for slot in slots.values()},
    }

    # Stores do not branch: one test, as the invocation ends, covers them all. See `Faults`.
    closing = [
        f"if (overflowed(excess_{name})) {{ report(arrayLength(&status) - {before_last}u); }}"
        for before_last, name in enumerate(reversed(watched))
    ]
    used = templates.needed("\n".join([body, *closing]), definitions)
    bound = {block: slot for block, slot in slots.items() if slot.name in used}
    declarations = [slot.declaration(n) for n, slot in enumerate(bound.values())]
    bindings: list[tuple[Block | None, bool]] = [(b, slot.writable) for b, slot in bound.items()]
    # A dispatch is one workgroup deep. Negated, that zero has no bit that a compiler could know.
    opening = ["unseen_zero = 0u - id.z;"] if "unseen_zero" in used else []
    if "earlier_status" in used:
        variable = "var<storage, read> earlier_status: u32;"
        declarations.append(f"@group(0) @binding({len(bindings)}) {variable}")
        bindings.append((None, False))
    if "status" in used:
        variable = "var<storage, read_write> status: array<atomic<u32>>;"
        declarations.append(f"@group(0) @binding({len(bindings)}) {variable}")
        bindings.append((None, True))
        if "fault_code" in used and group.launch and group.launch.fault:
            code = fault_code(group.launch)
            opening.append(f"fault_code = {blanks.number(code) if blanks else code}u;")

    features = {"subgroups"} if "subgroup_lane" in body else set()
    if "subgroup_index" in body:
        features |= {"subgroups", MATRIX_FEATURE, "shader-f16"}
        declarations.insert(0, _MATRIX_DIRECTIVES)
        opening.append("subgroup_index = own_subgroup;")
    if "f16" in templates.words(body) or any("f16" in slot.stored for slot in bound.values()):
        features.add("shader-f16")
        declarations.insert(0, "enable f16;")
    main, groups = _entry_point(kernel, opening, closing, "subgroup_lane" in body)
    parts = ["\n".join(declarations), *(definitions[name] for name in reversed(used)), body, main]
    source, sizes = templates.with_uniforms("\n\n".join(filter(None, parts)))
    if sizes:
        members = ", ".join(f"n{position}: i32" for position in range(len(sizes)))
        variable = f"@group(0) @binding({len(bindings)}) var<uniform> sizes: Sizes;"
        source += f"\nstruct Sizes {{ {members} }}\n{variable}\n"
    return Shader(source, bindings, groups, frozenset(features), sizes)


def _with_bounded_lane(body: str, threads: int) -> str:
    """Chromium clamps each index whose range it cannot prove within the function that has it.

    Each clamped index takes a register, which can cost a product a fifth of its speed.
    """
    bounded = f"  let lane = i32(min(u32(any_lane), {threads - 1}u));"
    header = "fn kernel(group: i32, {}: i32) {{\n"
    return body.replace(header.format("lane"), f"{header.format('any_lane')}{bounded}\n")


def _slots(
    loads: dict[str, Value],
    stores: dict[str, Value],
    regions: Mapping[Block, Region],
    target: Target,
    whole_vectors: bool,
    updated: Collection[str],
) -> dict[Block, Slot]:
    """One binding for each block, however many views of it are read and written."""
    slots: dict[Block, Slot] = {}
    for name, value in (loads | stores).items():
        # An empty view is never read, and may have no memory.
        storage = regions[value.block].storage if value.size else "float32"
        storage = storage if value.is_float else "int32"
        if value.block not in slots or value.size:
            packed = storage == "float16" and not target.f16
            vector = value.block in slots and slots[value.block].vector
            slots[value.block] = Slot(f"{name}_data", storage, packed, vector=vector)
        slots[value.block].vector |= is_vectorisable(value.layout)
    for name, value in stores.items():
        slot = slots[value.block]
        slot.writable = True
        # Writing one lane of a vector may rewrite the others, which other invocations own.
        slot.vector &= (whole_vectors or name in updated) and is_vectorisable(value.layout)
    return slots


def _collapse(*accesses: dict[str, Value]) -> Shape:
    """Merge, in place, the axes that every access walks as one, and return the new shape."""
    tops = [value.layout[0] for access in accesses for value in access.values()]
    shape: list[int] = []
    axes: list[int] = []
    for axis, length in enumerate(tops[0].shape):
        if length == 1:
            continue
        if axes and all(top.strides[axes[-1]] == top.strides[axis] * length for top in tops):
            shape[-1], axes[-1] = shape[-1] * length, axis
        else:
            shape.append(length)
            axes.append(axis)
    for access in accesses:
        for name, value in access.items():
            top = value.layout[0]
            strides = tuple(top.strides[axis] for axis in axes) or (0,)
            layout: Layout = (Strided(tuple(shape) or (1,), strides, top.offset), *value.layout[1:])
            access[name] = dataclasses.replace(value, layout=layout)
    return tuple(shape) or (1,)


def _updater(name: str, state: Value) -> str:
    body = [f"write4_{name}({accessors.lane(state.rank, 0)}, result0);"]
    if state.shape[-1] % 4 != 0:
        body = _lane_by_lane(state.shape, True, f"write_{name}")
    return function(f"update4_{name}", state.rank, body, extra=f"result0: vec4<{type_of(state)}>")


def _lane_by_lane(shape: Shape, has_value: bool, write: str = "store") -> list[str]:
    rank = len(shape)
    return [
        f"if (i{rank - 1} + {n} < {shape[-1]}) "
        f"{{ {write}({accessors.lane(rank, n)}{f', result0[{n}]' if has_value else ''}); }}"
        for n in range(min(4, largest(shape[-1])) if shape else 0)
    ]


def _entry_point(
    kernel: Kernel, opening: list[str], closing: list[str], subgroups: bool
) -> tuple[str, tuple[int, int, int]]:
    rows = ceil_div(largest(kernel.groups), MAX_GROUPS)
    columns = ceil_div(kernel.groups, rows)
    builtins = [
        "@builtin(workgroup_id) id: vec3<u32>",
        "@builtin(local_invocation_index) lane: u32",
    ]
    lines = [*opening, "let group = i32(id.x);"]
    if rows > 1:
        lines[-1] = f"let group = i32(id.y * {columns}u + id.x);"
    if rows > 1 or varies(kernel.groups):  # A host may start more than a varying count.
        surplus = f"id.x >= {columns}u || " * (rows > 1 and varies(columns))
        lines.append(f"if ({surplus}group >= {kernel.groups}) {{ return; }}")
    if subgroups:
        builtins += ["@builtin(subgroup_invocation_id) own: u32", "@builtin(subgroup_size) n: u32"]
        lines += ["subgroup_lane = i32(own);", "subgroup_width = i32(n);"]
    if any("own_subgroup" in line for line in opening):
        builtins.append("@builtin(subgroup_id) own_subgroup: u32")
    body = "".join(f"  {line}\n" for line in [*lines, "kernel(group, i32(lane));", *closing])
    header = f"@compute @workgroup_size({kernel.threads})\nfn main({', '.join(builtins)})"
    return f"{header} {{\n{body}}}\n", (columns, rows, 1)
