"""Programs to a static folder that runs them in a browser. Needs neither torch nor a GPU."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from wgtorch.errors import require
from wgtorch.ops.core.target import Target
from wgtorch.program.generation import with_sampler
from wgtorch.program.model import Program
from wgtorch.web import generating
from wgtorch.web.checks import add_checks
from wgtorch.web.folder import write_folder
from wgtorch.web.page import page_json
from wgtorch.web.scripts import script_files
from wgtorch.web.store import Json, Store
from wgtorch.web.task_record import task_json
from wgtorch.web.variants import Variant, add_weights, compile_variants, plan_json

if TYPE_CHECKING:
    from wgtorch.verification.recorded import References


@dataclass(frozen=True)
class Bundle:
    """`downloads` has the most bytes of plan and weights that a visitor fetches, by precision."""

    folder: Path
    view: str | None
    downloads: dict[str, int]
    size: int


def bundle(
    programs: Program | Sequence[Program],
    folder: str | os.PathLike[str],
    *,
    name: str = "model",
    view: str | None = None,
    sample: str | os.PathLike[str] | None = None,
    references: Sequence[References] = (),
    demo: bool = True,
) -> Bundle:
    """Write a static folder that runs a program in the browser. It needs no torch or GPU.

    Args:
        programs: One program, or the fp32 and fp16 forms of one. The first is the player's
            default, and its metadata gives the task.
        folder: Where to write. An earlier bundle there is replaced.
        name: The page's title.
        view: How the page draws the result for a picture, in place of the task: `"labels"`,
            `"mask"`, `"depth"`, `"boxes"` or `"picture"`.
        sample: A picture that the page starts with.
        references: From `record_references`, one for each program. They let a page verify the
            visitor's GPU.
        demo: Whether to include the demo page.
    """
    programs = programs if isinstance(programs, Sequence) else [programs]
    valid = programs and all(isinstance(program, Program) for program in programs)
    require(valid, "bundle takes a Program or a list of them: wgtorch.load reads one from disk")
    require(isinstance(folder, str | os.PathLike), f"expected a path, not {type(folder).__name__}")
    precisions = [precision_of(program) for program in programs]
    problem = f"a bundle holds one program of each precision, but got {' and '.join(precisions)}"
    require(len(set(precisions)) == len(precisions), problem)
    problem = f"got {len(references)} sets of references for {len(programs)} programs"
    require(len(references) in (0, len(programs)), problem)
    for recorded, program in zip(references, programs, strict=False):
        recorded.require_match(program)
    require(demo or not sample, "a sample needs the demo page")

    store = Store()
    generator = generating.json_of(store, programs)
    picture = Path(sample) if sample else None
    task = task_json(store, programs[0], view, bool(sample))
    page = page_json(store, programs[0], task, picture) if demo else None
    if generator:
        programs = [with_sampler(program) for program in programs]
    editions = [compile_variants(program) for program in programs]
    interfaces = [_interface(variants[0]) for variants in editions]
    problem = f"the programs are not the same model: {' against '.join(interfaces)}"
    require(len(set(interfaces)) == 1, problem)

    checks: dict[Variant, Json] = {}
    for position, variants in enumerate(editions):
        add_weights(store, variants, programs[position])
        for variant in variants:
            if references:
                checks[variant] = add_checks(
                    store,
                    (variant, "checks"),
                    programs[position],
                    variant.plan,
                    references[position],
                )
    store.pack()

    listed: list[Json] = []
    downloads: dict[str, int] = {}
    for precision, variants in zip(precisions, editions, strict=True):
        entries = [_variant_json(store, variant, checks.get(variant)) for variant in variants]
        listed.append({"precision": precision, "variants": entries})
        downloads[precision] = max(entry["bytes"] for entry in entries)
    manifest = {
        "version": max(_version(variant) for variants in editions for variant in variants),
        "name": name,
        "labels": programs[0].metadata.get("labels") or [],
        "editions": listed,
        "task": task,
        "demo": page,
        **({"generation": generator} if generator else {}),
    }
    tokenises = any(record and record.get("tokenizer") for record in (generator, task))
    files = store.files | script_files(demo=demo, generates=bool(generator), tokenises=tokenises)
    write_folder(Path(folder), manifest, files)
    size = sum(map(len, files.values()))
    return Bundle(Path(folder), page["view"] if page else None, downloads, size)


def precision_of(program: Program) -> str:
    """Unread results do not count: other exporters declare max-pool's indices as float16."""
    used = {*program.output_ids, *(i for call in program.chain for i in program.reads(call))}
    used -= program.scales
    return "fp16" if any(program.tensor(index).dtype == "float16" for index in used) else "fp32"


def _interface(variant: Variant) -> str:
    plan = variant.plan
    shapes = (str([list(port.shape) for port in ports]) for ports in (plan.inputs, plan.outputs))
    sizes = (f", {s.name} {s.min}..{s.max} ({s.example} in the example)" for s in plan.sizes)
    return " -> ".join(shapes) + "".join(sizes)


def _version(variant: Variant) -> int:
    """The oldest that a player can have and not misread the plan."""
    large = variant.target.binding_bytes > Target.binding_bytes
    return 2 if variant.plan.sizes or variant.plan.state or large else 1


def _variant_json(store: Store, variant: Variant, checks: Json | None) -> Json:
    weights, references = store.transfers(variant), store.transfers((variant, "checks"))
    plan = store.add_json(plan_json(variant, weights))
    if checks is not None:
        checks = store.add_json(checks | {"references": references})
    return {
        "software": variant.target.software,
        "cores": variant.target.cores,
        "limits": variant.limits,
        "features": sorted(variant.plan.features),
        "bytes": plan["size"] + sum(transfer["file"]["size"] for transfer in weights),
        "plan": plan,
        "checks": checks,
        "referenceBytes": sum(transfer["file"]["size"] for transfer in references),
    }
