"""Programs to a static folder that runs them in a browser. Needs neither torch nor a GPU."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING

from wgtorch.errors import require
from wgtorch.ops.core.target import Target
from wgtorch.program.files import as_path
from wgtorch.program.generation import generates, with_sampler
from wgtorch.program.messages import located
from wgtorch.program.model import Program
from wgtorch.program.networks import Model, programs_of
from wgtorch.program.vision import sees
from wgtorch.runtime.compiler.plan import Plan
from wgtorch.tasks.task import Task
from wgtorch.web import generating
from wgtorch.web.checks import add_checks
from wgtorch.web.folder import write_folder
from wgtorch.web.page import page_json
from wgtorch.web.scripts import VERSION, script_bytes, script_files, stubs
from wgtorch.web.store import Json, Store, files_in
from wgtorch.web.task_record import task_json
from wgtorch.web.variants import Variant, add_weights, compile_forms, plan_json
from wgtorch.web.webnn import add_graph

if TYPE_CHECKING:
    from wgtorch.verification.recorded import References

_Edition = dict[str, dict[Variant, Json | None]]
"""One precision: the variants of each program, with their checks."""


@dataclass(frozen=True)
class Bundle:
    """`downloads` has the most bytes that a visitor fetches before a first answer, by precision.

    `oversized` has, by program name, the bytes of a tensor that is past WebGPU's default limit.
    """

    folder: Path
    view: str | None
    downloads: dict[str, int]
    size: int
    oversized: dict[str, int]


def bundle(
    programs: Program | Model | Sequence[Program | Model],
    folder: str | os.PathLike[str],
    *,
    name: str = "model",
    view: str | None = None,
    sample: str | os.PathLike[str] | None = None,
    references: Sequence[References] = (),
    demo: bool = True,
    webnn: bool = False,
) -> Bundle:
    """Write a static folder that runs a program in the browser. It needs no torch or GPU.

    Args:
        programs: One program or model, or the fp32 and fp16 forms of one. The first is the
            player's default, and its metadata gives the task.
        folder: Where to write. An earlier bundle there is replaced.
        name: The page's title.
        view: How the page draws the result for a picture, in place of the task: `"labels"`,
            `"mask"`, `"depth"`, `"boxes"` or `"picture"`.
        sample: A picture that the page starts with.
        references: From `record_references`, one for each program. They let a page verify the
            visitor's GPU.
        demo: Whether to include the demo page.
        webnn: Whether a page can also run it on WebNN. A program that cannot is refused.
    """
    programs = programs if isinstance(programs, Sequence) else [programs]
    valid = programs and all(isinstance(program, Program | Model) for program in programs)
    require(valid, "bundle takes a Program, a Model or a list of them: wgtorch.load reads one")
    folder = as_path(folder)
    precisions = [precision_of(program) for program in programs]
    problem = f"a bundle holds one program of each precision, but got {' and '.join(precisions)}"
    require(len(set(precisions)) == len(precisions), problem)
    problem = f"got {len(references)} sets of references for {len(programs)} programs"
    require(len(references) in (0, len(programs)), problem)
    for recorded, program in zip(references, programs, strict=False):
        recorded.require_match(program)
    require(demo or not sample, "a sample needs the demo page")

    store = Store()
    graphs = [add_graph(store, *pair) for pair in zip_longest(programs, references) if webnn]
    generator = generating.json_of(store, programs)
    picture = as_path(sample) if sample else None
    task = task_json(store, programs[0], view, bool(sample))
    page = page_json(store, programs[0], task, picture) if demo else None
    if page and webnn:
        page["webnn"] = True
    editions = [_compiled(store, *pair) for pair in zip_longest(programs, references)]
    interfaces = [_interface(*pair) for pair in zip(programs, editions, strict=True)]
    problem = f"the programs are not the same model: {' against '.join(interfaces)}"
    require(len(set(interfaces)) == 1, problem)
    own = Task.of(programs[0]) if task else None
    beside = (
        _compiled(store, Model(more), None) if own and (more := own.beside(programs[0])) else {}
    )
    store.pack()

    first = programs[0]
    listed: list[Json] = [
        {"precision": precision, **_edition_json(store, edition)}
        for precision, edition in zip(precisions, editions, strict=True)
    ]
    for entry, record in zip(listed, graphs, strict=False):
        entry["webnn"] = record()
    variants = [variant for each in editions for own in each.values() for variant in own]
    manifest: Json = {
        "version": 3 if isinstance(first, Model) or generator else max(map(_version, variants)),
        "wgtorch": VERSION,
        "name": name,
        "labels": first.metadata.get("labels") or [],
        "editions": listed,
        "task": task,
        "demo": page,
        **({"connections": first.connections} if isinstance(first, Model) else {}),
        **({"beside": _edition_json(store, beside)["programs"]} if beside else {}),
        **({"generation": generator} if generator else {}),
    }
    tokenises = any(record and record.get("tokenizer") for record in (generator, task))
    scripts = script_files(demo=demo, generates=bool(generator), tokenises=tokenises, webnn=webnn)
    files = store.files | scripts
    written = write_folder(folder, manifest, files, stubs(tokenises=tokenises, webnn=webnn))

    common = files_in([task, generator, page and page["sample"]])
    overhead = written + script_bytes(scripts, manifest) + sum(common.values())
    overhead += _most_bytes(store, beside, _edition_json(store, beside))
    downloads = {
        entry["precision"]: overhead + _most_bytes(store, edition, entry)
        for edition, entry in zip(editions, listed, strict=True)
    }
    size, oversized = sum(map(len, files.values())), _oversized(editions)
    return Bundle(folder, page["view"] if page else None, downloads, size, oversized)


def precision_of(whole: Program | Model) -> str:
    return "fp16" if any(map(_has_halves, programs_of(whole).values())) else "fp32"


def _has_halves(program: Program) -> bool:
    """Unread results do not count: other exporters declare max-pool's indices as float16."""
    used = {*program.output_ids, *(i for call in program.chain for i in program.reads(call))}
    return any(program.tensor(index).dtype == "float16" for index in used - program.scales)


def _compiled(store: Store, whole: Program | Model, references: References | None) -> _Edition:
    """It also adds their weights and references to the store."""
    edition: _Edition = {}
    task = Task.of(whole) if isinstance(whole, Model) else None
    for name, program in programs_of(whole).items():
        with located(f"program '{name}'") if name else nullcontext():
            if generates(program):
                problem = "it generates text, and so needs a bundle of its own"
                require(not name or sees(whole), problem)
                program = with_sampler(program)
            forms = list(compile_forms(task.forms(name, program) if task else [program]))
            for form, variants in forms:
                add_weights(store, variants, form)
        own = references and (references.programs or {"": references})[name]
        edition[name] = {
            each: add_checks(store, (each, "checks"), form, each.plan, own)
            if own and not each.form  # The references have the first form's shapes.
            else None
            for form, variants in forms
            for each in variants
        }
    return edition


def _interface(whole: Program | Model, edition: _Edition) -> str:
    parts = [f"{name} {_ports(next(iter(own)).plan)}".strip() for name, own in edition.items()]
    connections = whole.connections.items() if isinstance(whole, Model) else ()
    return "; ".join([*parts, *sorted(f"{port} from {source}" for port, source in connections)])


def _ports(plan: Plan) -> str:
    shapes = (str([list(port.shape) for port in ports]) for ports in (plan.inputs, plan.outputs))
    sizes = (f", {s.name} {s.min}..{s.max} ({s.example} in the example)" for s in plan.sizes)
    return " -> ".join(shapes) + "".join(sizes)


def _oversized(editions: Sequence[_Edition]) -> dict[str, int]:
    """The most that any precision or Plan of a last form binds. A lone program has no name."""
    needs = [
        (variant.limits.get("maxStorageBufferBindingSize", 0), name)
        for edition in editions
        for name, variants in edition.items()
        for variant in variants
        if variant.form == max(each.form for each in variants)
    ]
    return {name: size for size, name in sorted(needs) if size}


def _version(variant: Variant) -> int:
    """The oldest that a player can have and not misread the plan."""
    large = variant.target.binding_bytes > Target.binding_bytes
    return 2 if variant.plan.sizes or variant.plan.state or large else 1


def _most_bytes(store: Store, edition: _Edition, listed: Json) -> int:
    """Of plans and weights. A file that programs share counts once."""
    files: dict[str, int] = {}
    for variants, program in zip(edition.values(), listed.get("programs", [listed]), strict=True):
        pairs = zip(variants, program["variants"], strict=True)
        largest, entry = max(pairs, key=lambda pair: pair[1]["bytes"])
        files |= files_in([entry["plan"], store.transfers(largest)])
    return sum(files.values())


def _edition_json(store: Store, edition: _Edition) -> Json:
    programs: list[Json] = [
        {"name": name, "variants": [_variant_json(store, *each) for each in variants.items()]}
        for name, variants in edition.items()
    ]
    return {"variants": programs[0]["variants"]} if "" in edition else {"programs": programs}


def _variant_json(store: Store, variant: Variant, checks: Json | None) -> Json:
    weights, references = store.transfers(variant), store.transfers((variant, "checks"))
    plan = store.add_json(plan_json(variant, weights))
    if checks is not None:
        checks = store.add_json(checks | {"references": references})
    return {
        "software": variant.target.software,
        "cores": variant.target.cores,
        **({"fragment": vars(variant.target.fragment)} if variant.target.fragment else {}),
        **({"form": variant.form} if variant.form else {}),
        "limits": variant.limits,
        "features": sorted(variant.plan.features),
        "bytes": plan["size"] + sum(transfer["file"]["size"] for transfer in weights),
        "plan": plan,
        "checks": checks,
        "referenceBytes": sum(transfer["file"]["size"] for transfer in references),
    }
