"""The plans that one program needs to run well in every browser, and their JSON."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from wgtorch.errors import WgtorchError
from wgtorch.ops.core.target import MATRIX_FEATURE, Target
from wgtorch.ops.matrix_units import APPLE, INTEL, NVIDIA
from wgtorch.program.model import Program
from wgtorch.runtime.compiler.compilation import Compilation
from wgtorch.runtime.compiler.memory import TooLargeError
from wgtorch.runtime.compiler.plan import Plan, Weight, item_bytes
from wgtorch.runtime.compiler.weights import pack
from wgtorch.web.sizing import port_json, with_tables
from wgtorch.web.store import Json, Store

_FEATURE_SETS = ({"shader-f16", "subgroups"}, {"shader-f16"}, {"subgroups"}, set[str]())
_DEFAULT = Target()
_WIDE = Target(cores=128, workgroup_bytes=2**15)
"""A GPU of that many cores offers that much memory in every browser."""
_MATRIX_UNITS = tuple(
    replace(_WIDE, f16=True, subgroups=True, fragment=fragment, cores=cores)
    for fragment, cores in ((NVIDIA, _WIDE.cores), (APPLE, _DEFAULT.cores), (INTEL, _DEFAULT.cores))
)
_MOST_BINDING_BYTES = 2**31 - 16
"""Shaders compute addresses in i32."""
_QUICK_START_SAVES = 50_000
"""Bytes of WGSL. A GPU's driver compiles about 100,000 a second."""
_PLAYED = {"buffers": ("role", "size"), "dispatches": ("shader", "bindings", "groups")}
_SUBGROUP_BUILTIN = re.compile(r"\b(subgroup[A-Z_]|quad(Broadcast|Swap)|num_subgroups)")


@dataclass(frozen=True, eq=False)
class Variant:
    """`quick` does what `plan` does, in the same buffers, while the shaders of `plan` compile.

    `form` is its place among the forms that a task gives its program.
    """

    plan: Plan
    target: Target
    quick: Plan | None = None
    form: int = 0

    @property
    def limits(self) -> dict[str, int]:
        """What it needs beyond WebGPU's defaults, under the browser's names."""
        dispatches = [each for tier in self.plan.tiers for each in tier.dispatches]
        bound = max((binding.size for each in dispatches for binding in each.bindings), default=0)
        largest = max((buffer.size for buffer in self.plan.buffers), default=0)
        needs = (
            ("maxStorageBufferBindingSize", bound, _DEFAULT.binding_bytes),
            ("maxBufferSize", largest, _DEFAULT.buffer_bytes),
            (
                "maxComputeWorkgroupStorageSize",
                self.target.workgroup_bytes,
                _DEFAULT.workgroup_bytes,
            ),
        )
        return {name: needed for name, needed, default in needs if needed > default}


def compile_forms(forms: Iterable[Program]) -> Iterator[tuple[Program, list[Variant]]]:
    """Each with its variants, down to the first that every device has room for."""
    for form, program in enumerate(listed := list(forms)):
        try:
            variants = [replace(each, form=form) for each in compile_variants(program)]
        except TooLargeError:
            if program is listed[-1]:
                raise
            continue
        yield program, variants
        if not any("maxStorageBufferBindingSize" in each.limits for each in variants):
            return


def compile_variants(program: Program) -> list[Variant]:
    """Of those for its number of cores, a device takes the first that it can run.

    The wide ones come later, where a player that knows nothing of cores never looks, and last
    those for matrix units.
    """
    narrow = list(_for_each_feature_set(program, _DEFAULT))
    try:
        software = _variant(program, Target(software=True))
    except WgtorchError:
        # That target refuses very long loops, for the sake of a driver that no browser uses.
        software = Variant(narrow[-1].plan, replace(narrow[-1].target, software=True))
    wide = list(_for_each_feature_set(program, _WIDE))
    differs = [variant.plan for variant in wide] != [variant.plan for variant in narrow]
    in_half = "shader-f16" in wide[0].plan.features
    matrix = [_variant(program, target) for target in _MATRIX_UNITS if in_half]
    matrix = [variant for variant in matrix if MATRIX_FEATURE in variant.plan.features]
    return [*narrow, software, *wide * differs, *matrix]


def _for_each_feature_set(program: Program, target: Target) -> Iterator[Variant]:
    answered: list[tuple[frozenset[str], set[str]]] = []
    for offered in _FEATURE_SETS:
        # A plan that was offered more features, and used only these, serves here too.
        if not any(used <= offered <= wider for used, wider in answered):
            f16, subgroups = "shader-f16" in offered, "subgroups" in offered
            variant = _variant(program, replace(target, f16=f16, subgroups=subgroups))
            answered.append((variant.plan.features, offered))
            yield variant


def _variant(program: Program, target: Target) -> Variant:
    """Within the default limits if it can be. Weights are cut to fit, but activations cannot be."""
    try:
        compilation = Compilation(program, target, fuse=True, on_shader=lambda source: None)
    except TooLargeError as error:
        if error.size > _MOST_BINDING_BYTES:
            raise
        roomier = replace(target, binding_bytes=error.size, buffer_bytes=error.size)
        return _variant(program, roomier)
    plan = compilation.plan()
    # With state, the moment of changing kernels would show in the rounding of all later runs.
    if target.software or target.fragment or plan.state or _length(plan) < _QUICK_START_SAVES:
        return Variant(plan, target)
    quick = compilation.shared(plan)
    return Variant(
        plan, target, quick if _length(plan) - _length(quick) >= _QUICK_START_SAVES else None
    )


def _length(plan: Plan) -> int:
    return sum(map(len, plan.shaders))


def for_browser(shader: str) -> str:
    """Browsers require a directive that wgpu rejects."""
    uses_subgroups = _SUBGROUP_BUILTIN.search(re.sub("//.*", "", shader))
    return f"enable subgroups;\n{shader}" if uses_subgroups else shader


def add_weights(store: Store, variants: Sequence[Variant], program: Program) -> None:
    """Variants mostly want the same packings, and each is made once."""
    kept: dict[Weight, list[bytes]] = {}
    for variant in variants:
        for index, buffer in enumerate(variant.plan.buffers):
            for weight in buffer.weights:
                if (recipe := replace(weight, offset=0)) not in kept:
                    kept[recipe] = store.keep(pack(weight, program))
                store.want(variant, kept[recipe], index, weight.offset)


def plan_json(variant: Variant, weights: list[Json]) -> Json:
    """What the player reads of the plan's document. Its weights come packed, in files."""
    plan, quick = variant.plan, variant.quick
    document = plan.to_json()
    for part, keys in _PLAYED.items():
        document[part] = [{key: item[key] for key in keys} for item in document[part]]
    del document["sizes"], document["smaller"], document["load"]
    document |= {
        "shaders": list(map(for_browser, plan.shaders)),
        "weights": weights,
        "inputs": list(map(port_json, plan.inputs)),
        "outputs": list(map(port_json, plan.outputs)),
        "state": [
            {
                "name": port.name,
                "buffer": port.buffer,
                "entryBytes": math.prod(port.shape[1:]) * item_bytes(port.storage),
            }
            for port in plan.state
        ],
    }
    document = with_tables(document, plan, quick)
    if quick:
        document["quick"]["shaders"] = list(map(for_browser, quick.shaders))
    return document
