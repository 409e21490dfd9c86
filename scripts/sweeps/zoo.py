"""Export each model of the zoo, run it on WebGPU, and compare it with eager torch.

    python -m scripts.sweeps.zoo [NAME...] [--fp16] [--verify] [--small] [--results FILE]

Errors are the largest relative L2 over the outputs, on inputs that export never saw. The table
is printed as Markdown. The exit status is 1 if a model fails or misses a limit.
"""

from __future__ import annotations

import argparse
import json
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

import wgtorch
from scripts.sweeps.zoo_models import MODELS, Subject
from wgtorch.exporter.fx.pytrees import flatten_result
from wgtorch.program.model import Tensor

LIMITS = {"fp32": 1e-4, "time": 2.0}
PRETRAINED_LIMITS = {"fp16": 1e-2, "share": 0.55}


def error_of(program: wgtorch.Program, subject: Subject, device: Any = None) -> float:
    with torch.no_grad():
        expected = flatten_result(subject.module(**subject.unseen))[0]
    with wgtorch.Runner(program, device) as runner:
        outputs = runner.run(**{name: tensor.numpy() for name, tensor in subject.unseen.items()})
    pairs = zip(outputs, (tensor.double().numpy() for tensor in expected.values()), strict=True)
    return float(np.max([np.linalg.norm(a - b) / (np.linalg.norm(b) or 1) for a, b in pairs]))


def weight_bytes(program: wgtorch.Program) -> int:
    tensors = (entry for entry in program.values if isinstance(entry, Tensor))
    return sum(tensor.data.nbytes for tensor in tensors if tensor.data is not None)


def measure(name: str, options: argparse.Namespace) -> dict[str, Any]:
    subject = MODELS[name].build(small=options.small)
    # CPU time, which other work on the machine disturbs less than it does the clock.
    start = time.process_time()
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.export.export(subject.module, (), subject.inputs).run_decompositions()
    middle = time.process_time()
    program = wgtorch.export(subject.module, kwargs=subject.inputs)
    seconds = time.process_time() - middle
    row: dict[str, Any] = {
        "pretrained": MODELS[name].checkpoint is not None and not options.small,
        "calls": len(program.chain),
        "bytes": weight_bytes(program),
        "seconds": seconds,
        "time": seconds / (middle - start),
    }
    programs = {"fp32": program}
    if options.fp16:
        programs["fp16"] = wgtorch.to_float16(program, [subject.inputs])
        row["share"] = weight_bytes(programs["fp16"]) / row["bytes"]
    for precision, variant in programs.items():
        row[precision] = error_of(variant, subject, options.device)
        if options.verify:
            report = wgtorch.verify(
                variant, (), kwargs=subject.unseen, module=subject.module, device=options.device
            )
            row[f"verify {precision}"] = report.ok
            if not report.ok:
                print(report, file=sys.stderr)
    return row


def misses(row: dict[str, Any]) -> list[str]:
    if "failure" in row:
        return [row["failure"]]
    limits = LIMITS | (PRETRAINED_LIMITS if row["pretrained"] else {})
    over = [f"{key} is over {most}" for key, most in limits.items() if not row.get(key, 0) <= most]
    return over + [
        f"{key} fails" for key in ("verify fp32", "verify fp16") if row.get(key) is False
    ]


def table(rows: dict[str, dict[str, Any]]) -> str:
    def cell(row: dict[str, Any], key: str, form: str) -> str:
        return format(row[key], form) if key in row else ""

    lines = [
        "| Model | Weights | Calls | fp32 MB | fp32 error | fp16 size | fp16 error | Export, s "
        "| Against torch | Verifies |",
        "|---|---|--:|--:|--:|--:|--:|--:|--:|---|",
    ]
    for name, row in rows.items():
        if "failure" not in row:
            checked = [p for p in ("fp32", "fp16") if f"verify {p}" in row]
            cells = (
                name,
                f"`{MODELS[name].checkpoint}`" if row["pretrained"] else "random",
                str(row["calls"]),
                f"{row['bytes'] / 1e6:.1f}",
                *(cell(row, *c) for c in (("fp32", ".1e"), ("share", ".1%"), ("fp16", ".1e"))),
                f"{row['seconds']:.1f}",
                f"{row['time']:.2f}x",
                ", ".join(p if row[f"verify {p}"] else f"not {p}" for p in checked),
            )
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--fp16", action="store_true", help="convert to fp16 as well")
    parser.add_argument("--verify", action="store_true", help="run wgtorch.verify on each program")
    parser.add_argument("--small", action="store_true", help="use the small versions")
    parser.add_argument("--device", help="part of an adapter's name")
    parser.add_argument("--results", type=Path, help="a JSON file to add each result to")
    options = parser.parse_args()
    if unknown := set(options.names) - MODELS.keys():
        parser.error(f"no such model: {', '.join(sorted(unknown))}")

    saved = options.results is not None and options.results.exists()
    rows = json.loads(options.results.read_text()) if saved else {}
    # The first export in a process pays for torch's lazy imports, which would flatter the second.
    wgtorch.export(torch.nn.Linear(2, 2), torch.ones(2))
    for name in options.names or MODELS:
        try:
            rows[name] = measure(name, options)
        except (wgtorch.WgtorchError, ImportError, OSError) as error:
            rows[name] = {"failure": str(error)}
        print(name, rows[name], file=sys.stderr, flush=True)
        if options.results is not None:
            options.results.write_text(json.dumps(rows, indent=1))
    print(table({name: rows[name] for name in MODELS if name in rows}))
    problems = [f"{name}: {miss}" for name, row in rows.items() for miss in misses(row)]
    print(*problems, sep="\n", file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
