"""`wgtorch inspect`: what a program holds, and whether this machine can run it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table

from wgtorch.cli.console import console, format_bytes, plain, print_json, say
from wgtorch.cli.options.running import DeviceOption, JsonOption
from wgtorch.cli.options.shapes import SizesOption, given_sizes
from wgtorch.cli.progress import step
from wgtorch.errors import WgtorchError, require
from wgtorch.ops.core.registry import OPERATORS
from wgtorch.ops.core.sizes import Point, shape_at, varies
from wgtorch.program import generation, steps
from wgtorch.program.loading import load
from wgtorch.program.memory import byte_size
from wgtorch.program.messages import first_few
from wgtorch.program.model import Program, Source, Tensor
from wgtorch.program.networks import Model, programs_of
from wgtorch.program.sizing import chosen_sizes


def inspect(
    program: Annotated[
        Path | None,
        typer.Argument(metavar="PROGRAM", help="A program's folder, or its program*.json."),
    ] = None,
    calls: Annotated[bool, typer.Option("--calls", help="List every call.")] = False,
    operators: Annotated[
        bool, typer.Option("--operators", help="List the supported operators instead.")
    ] = False,
    sizes: SizesOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Describe a program, and say whether it runs on this adapter."""
    require((program is None) == operators, "give either a PROGRAM or --operators")
    if program is None:
        _list_operators(as_json)
        return
    with step("Loading"):
        loaded = load(program)
    point = chosen_sizes(loaded, given_sizes(loaded, sizes))
    reports = {}
    with step("Compiling"):
        for name, each in programs_of(loaded).items():
            reports[name] = {**_contents(each, point), "device": _on_device(each, device)}
            reports[name]["webnn"] = _on_webnn(loaded)
            reports[name] |= {"chain": _chain(each, point)} if calls else {}
    if isinstance(loaded, Model):
        (print_json if as_json else _print_model)(_model(loaded) | {"programs": reports})
    else:
        (print_json if as_json else _print_report)(reports[""])


def _model(model: Model) -> dict[str, Any]:
    ports = {"inputs": list(model.inputs), "outputs": list(model.outputs)}
    return {**ports, "connections": model.connections, "metadata": model.metadata}


def _print_model(report: Mapping[str, Any]) -> None:
    connections = [f"{source} -> {port}" for port, source in report["connections"].items()]
    rows = {"Inputs": report["inputs"], "Outputs": report["outputs"], "Connections": connections}
    _print_rows(rows | _metadata_rows(report["metadata"]))
    for name, each in report["programs"].items():
        console.rule(plain(name, "bold"), align="left")
        _print_report(each)


def _list_operators(as_json: bool) -> None:
    signatures = {
        name: [f"{parameter.kind} {parameter.name}" for parameter in operator.parameters]
        for name, operator in sorted(OPERATORS.items())
    }
    if as_json:
        print_json(signatures)
    else:
        print("\n".join(f"{name}({', '.join(items)})" for name, items in signatures.items()))


def _value(program: Program, index: int, point: Point) -> dict[str, Any]:
    """`shape` is always numbers. `axes` has the expression of each that varies."""
    entry = program.values[index]
    if isinstance(entry, Tensor):
        axes = {str(axis): repr(n) for axis, n in enumerate(entry.shape) if varies(n)}
        value = {"shape": list(shape_at(entry.shape, point)), "dtype": entry.dtype}
        return value | {"axes": axes} if axes else value
    return {"shape": [], "dtype": "fixed scalar"}


def _contents(program: Program, point: Point) -> dict[str, Any]:
    weights: Counter[str] = Counter()
    for entry in program.values:
        if isinstance(entry, Tensor) and entry.data is not None:
            weights[entry.dtype] += byte_size(entry)
    inputs = zip(program.input_names, program.input_ids, strict=True)
    outputs = zip(program.output_names, program.output_ids, strict=True)
    return {
        "inputs": [{"name": name, **_value(program, index, point)} for name, index in inputs],
        "outputs": [{"name": name, **_value(program, index, point)} for name, index in outputs],
        "state": [
            {"name": each.name, **_value(program, each.read, point)} for each in program.state
        ],
        "generation": _generation(program) if generation.generates(program) else None,
        "sizes": {
            name: {"min": s.min, "max": s.max, "example": s.example, "shown": point[name]}
            for name, s in program.sizes.items()
        },
        "calls": len(program.chain),
        "operators": dict(Counter(call.name for call in program.chain).most_common()),
        "weightBytes": dict(weights.most_common()),
        "poolBytes": sum(program.pools.values()),
        "metadata": dict(program.metadata),
    }


def _generation(program: Program) -> dict[str, Any]:
    facts, usual = generation.Generation.of(program), vars(generation.Settings())
    return {
        "context": facts.context,
        "chunk": program.sizes["length"].max,
        "vocabulary": generation.vocabulary_of(program),
        "encoder": steps.SOURCE in program.input_names,
        "tokenizer": facts.tokenizer is not None,
        "chatTemplate": bool(facts.tokenizer and facts.tokenizer.chat_template),
        "endTokens": list(facts.end_tokens),
        "languages": list(facts.languages),
        "settings": {name: n for name, n in vars(facts.settings).items() if n != usual[name]},
    }


def _chain(program: Program, point: Point) -> list[dict[str, Any]]:
    return [
        {
            "name": call.name,
            **vars(call.source or Source()),
            "results": [_value(program, index, point) for index in program.writes(call)],
        }
        for call in program.chain
    ]


def _on_device(program: Program, choice: str | None) -> dict[str, Any]:
    """Compiling checks the program against the device's limits, and allocates nothing on it."""
    from wgtorch.runtime.compiler.compilation import compile_program
    from wgtorch.runtime.gpu.device import open_device

    report: dict[str, Any] = {"adapter": None}
    try:
        device = open_device(choice)
        report["adapter"] = device.name
        plan = compile_program(program, device.target)
    except WgtorchError as error:
        if choice is not None and report["adapter"] is None:
            raise
        return {**report, "runs": False, "reason": str(error)}
    return {
        **report,
        "runs": True,
        "dispatches": len(plan.dispatches),
        "bytes": {"weights": plan.bytes_of("weights"), "activations": plan.activation_bytes}
        | ({"state": plan.bytes_of("state")} if plan.state else {}),
    }


def _on_webnn(program: Program | Model) -> dict[str, Any]:
    from wgtorch.runtime.compiler.webnn.lowering import lone, lower

    try:
        lower(lone(program))
    except WgtorchError as error:
        return {"runs": False, "reason": str(error)}
    return {"runs": True}


def _type(value: Mapping[str, Any]) -> str:
    axes = value.get("axes", {})
    lengths = ", ".join(axes.get(str(axis), str(n)) for axis, n in enumerate(value["shape"]))
    return f"{value['dtype']} [{lengths}]" + f" = {value['shape']}" * bool(axes)


def _print_report(report: Mapping[str, Any]) -> None:
    if "chain" in report:
        chain = Table("#", "operator", "module", "result", box=None, pad_edge=False)
        for column in chain.columns:
            column.overflow, column.no_wrap = "fold", column.header in ("#", "operator")
        for position, call in enumerate(report["chain"]):
            results = ", ".join(map(_type, call["results"]))
            chain.add_row(*map(plain, (position, call["name"], call["module"], results)))
        console.print(chain, "")
    weights = [f"{format_bytes(size)} {dtype}" for dtype, size in report["weightBytes"].items()]
    rows = {
        "Sizes": [
            f"{name}: {size['min']} to {size['max']}, shown at {size['shown']}"
            for name, size in report["sizes"].items()
        ],
        "Inputs": [f"{port['name']}: {_type(port)}" for port in report["inputs"]],
        "Outputs": [f"{port['name']}: {_type(port)}" for port in report["outputs"]],
        "State": _state_rows(report["state"]),
        "Generates": _generation_rows(report["generation"]) if report["generation"] else [],
        "Weights": [", ".join(weights) or "none"],
        "Pools": [format_bytes(report["poolBytes"])],
        f"{report['calls']} calls": [f"{n:<4} {name}" for name, n in report["operators"].items()],
        **_metadata_rows(report["metadata"]),
    }
    _print_rows(rows)
    device = report["device"]
    if device["runs"]:
        sizes = ", ".join(
            f"{format_bytes(size)} of {role}" for role, size in device["bytes"].items()
        )
        verdict = f"Runs on {device['adapter']}: {device['dispatches']} dispatches; {sizes}."
    else:
        verdict = f"Does not run on {device['adapter'] or 'this machine'}: {device['reason']}"
    say(verdict, "green" if device["runs"] else "red")
    webnn = report["webnn"].get("reason", "It can be bundled for WebNN, with --webnn.")
    say(webnn)


def _print_rows(rows: Mapping[str, Sequence[str]]) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    for title, lines in rows.items():
        if lines:
            table.add_row(title, plain("\n".join(lines)))
    console.print(table, "")


def _state_rows(state: Sequence[Mapping[str, Any]]) -> list[str]:
    """A cache has two tensors for every layer, so those of one type share a line."""
    by_type = defaultdict(list)
    for each in state:
        by_type[_type(each)].append(each["name"])
    return [f"{first_few(names, 2)}: {kind}" for kind, names in by_type.items()]


def _generation_rows(facts: Mapping[str, Any]) -> list[str]:
    has = {"encoder": "an encoder", "tokenizer": "a tokenizer", "chatTemplate": "a chat template"}
    parts = [text for key, text in has.items() if facts[key]]
    parts += [f"{len(facts['languages'])} languages"] * bool(facts["languages"])
    lines = [
        f"a context of {facts['context']:,} tokens, read up to {facts['chunk']:,} at a time",
        f"a vocabulary of {facts['vocabulary']:,}, with the end tokens {facts['endTokens']}",
        f"has {', '.join(parts)}" * bool(parts),
        ", ".join(f"{name} {value}" for name, value in facts["settings"].items()),
    ]
    return [line for line in lines if line]


def _metadata_rows(metadata: Mapping[str, Any]) -> dict[str, list[str]]:
    rows = {}
    match metadata:
        case {"task": {"answer": answer, **settings}}:
            long = ("tokenizer", "more_tokenizers", "mel", "evaluations", "vocabulary")
            said = (k if k in long else f"{k} {v}" for k, v in settings.items())
            rows["Task"] = [", ".join((str(answer), *said))]
    if image := metadata.get("image"):
        rows["Images"] = [", ".join(f"{key} {value}" for key, value in image.items())]
    if labels := metadata.get("labels"):
        rows["Labels"] = [f"{len(labels)}, from {labels[0]!r} to {labels[-1]!r}"]
    match metadata:
        case {"float16": {"decisions": [*decisions]}}:
            rows["fp16"] = [str(decision) for decision in decisions]
    match metadata:
        case {"quantization": {"scheme": scheme, "decisions": [*decisions]}}:
            rows["Quantised"] = [str(line) for line in (scheme, *decisions)]
    return rows
