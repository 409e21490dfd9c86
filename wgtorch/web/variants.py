"""The plans that one program needs to run well in every browser, and their JSON."""

from __future__ import annotations

import re
from collections.abc import Hashable
from dataclasses import dataclass

from wgtorch.errors import WgtorchError
from wgtorch.ops.core.target import Target
from wgtorch.program.model import Program
from wgtorch.runtime.compiler.compilation import compile_program
from wgtorch.runtime.compiler.plan import Plan
from wgtorch.runtime.compiler.weights import pack
from wgtorch.web.sizing import port_json, with_sizing
from wgtorch.web.store import Json, Store

_FEATURE_SETS = ({"shader-f16", "subgroups"}, {"shader-f16"}, {"subgroups"}, set[str]())
_PLAYED = {"buffers": ("role", "size"), "dispatches": ("shader", "bindings", "groups")}
_SUBGROUP_BUILTIN = re.compile(r"\b(subgroup[A-Z_]|quad(Broadcast|Swap)|num_subgroups)")


@dataclass(frozen=True, eq=False)
class Variant:
    plan: Plan
    software: bool


def compile_variants(program: Program) -> list[Variant]:
    """Plans for WebGPU's default limits. A device takes the first whose features it has."""
    variants: list[Variant] = []
    answered: list[tuple[frozenset[str], set[str]]] = []
    for offered in _FEATURE_SETS:
        # A plan that was offered more features, and used only these, serves here too.
        if not any(used <= offered <= wider for used, wider in answered):
            target = Target(f16="shader-f16" in offered, subgroups="subgroups" in offered)
            plan = compile_program(program, target)
            answered.append((plan.features, offered))
            variants.append(Variant(plan, software=False))
    try:
        plan = compile_program(program, Target(software=True))
    except WgtorchError:
        # That target refuses very long loops, for the sake of a driver that no browser uses.
        plan = variants[-1].plan
    return [*variants, Variant(plan, software=True)]


def for_browser(shader: str) -> str:
    """Browsers require a directive that wgpu rejects."""
    uses_subgroups = _SUBGROUP_BUILTIN.search(re.sub("//.*", "", shader))
    return f"enable subgroups;\n{shader}" if uses_subgroups else shader


def add_weights(store: Store, reader: Hashable, plan: Plan, program: Program) -> None:
    for index, buffer in enumerate(plan.buffers):
        for weight in buffer.weights:
            store.add_array(reader, pack(weight, program), index, weight.offset)


def plan_json(plan: Plan, weights: list[Json]) -> Json:
    """What the player reads of the plan's document. Its weights come packed, in files."""
    document = plan.to_json()
    for part, keys in _PLAYED.items():
        document[part] = [{key: item[key] for key in keys} for item in document[part]]
    del document["sizes"], document["smaller"], document["load"], document["state"]
    document |= {
        "shaders": list(map(for_browser, plan.shaders)),
        "weights": weights,
        "inputs": list(map(port_json, plan.inputs)),
        "outputs": list(map(port_json, plan.outputs)),
    }
    return with_sizing(document, plan) if plan.sizes else document
