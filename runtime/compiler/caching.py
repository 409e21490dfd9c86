"""Keeps the Plans of programs loaded from files, so that a second load compiles nothing."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import msgspec

from wgtorch import cache
from wgtorch.interpreter import collecting_rarely, with_deep_stack
from wgtorch.ops.core.target import Target
from wgtorch.program.loading import identity
from wgtorch.program.model import Program
from wgtorch.runtime.compiler.compilation import compile_program
from wgtorch.runtime.compiler.lowering import packs_f16
from wgtorch.runtime.compiler.plan import Plan


@collecting_rarely()
@with_deep_stack
def plan_for(
    program: Program, target: Target, *, fuse: bool, on_shader: Callable[[str], None]
) -> Plan:
    """`compile_program`, or what it gave before."""
    if (known := identity(program)) is None:
        return compile_program(program, target, fuse=fuse, on_shader=on_shader)
    settings = dataclasses.replace(target, choices=dict(sorted(target.choices.items())))
    name = cache.key(known, repr((settings, fuse, packs_f16())).encode())
    if (text := cache.read(name)) is None:
        plan = compile_program(program, target, fuse=fuse, on_shader=on_shader)
        cache.write(name, msgspec.json.encode(plan.to_json()))
        return plan
    plan = Plan.from_json(text, program.sizes.values())
    for source in plan.shaders:
        on_shader(source)
    return plan
