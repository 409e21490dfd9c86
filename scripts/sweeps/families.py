"""Export one random model of every family in a library, and compare it with eager torch.

    python -m scripts.sweeps.families timm|torchvision|transformers|generators [NAME...]

`generators` takes the causal families of transformers through `export_generator`. `timm` and
`torchvision` run in fp16 too. Nothing is downloaded. The table is printed as Markdown, and then
whatever differs from families_refused.py, in which case the exit status is 1.
"""

from __future__ import annotations

import argparse
import collections
import itertools
import json
import multiprocessing
import os
import re
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch.utils._pytree import tree_leaves

import wgtorch
from scripts.sweeps import family_models as models
from scripts.sweeps.families_refused import NOT_BUILT, REFUSED
from wgtorch.program import steps

LIMIT = 1e-3
"""The largest relative L2 error of a match."""
FP16_LIMIT = 1e-2
"""Random weights can magnify rounding past this. Each call must then be within its tolerance."""
VERDICTS = ("match", "refused", "wrong", "crash", "no answer", "not built")
_PROMPT, _NEW_TOKENS, _CHUNK, _CONTEXT = 13, 12, 8, 40
_SLOW_IMPORTS = ["__main__", "transformers.modeling_utils", "wgtorch.exporter.generation.exporting"]

Row = dict[str, Any]
Trial = Callable[[], Row]
"""All that wgtorch does with a family. What fails before it is the library's own trouble."""


def forward_trial(build: Callable[[str], models.Built], name: str, *, fp16: bool = True) -> Trial:
    model, draw = build(name)
    _wake(model.eval())
    (args, kwargs), (unseen, unseen_kwargs) = draw(), draw()
    with torch.no_grad():
        expected = _tensors(model(*unseen, **unseen_kwargs))
    if not all(tensor.isfinite().all() for tensor in expected):
        raise ValueError("its own result is not finite")

    def trial() -> Row:
        with wgtorch.Runner(program := wgtorch.export(model, args, kwargs=kwargs)) as runner:
            actual = _tensors(runner(*unseen, **unseen_kwargs))
            row = _compared(actual, expected) | {"dispatches": runner.dispatch_count}
        if not fp16 or row["verdict"] != "match":
            return row
        with wgtorch.Runner(halved := wgtorch.to_float16(program, [args])) as runner:
            row["fp16 error"] = _compared(_tensors(runner(*unseen)), expected)["error"]
        if (
            not row["fp16 error"] <= FP16_LIMIT
            and not (report := wgtorch.verify(halved, unseen)).ok
        ):
            row |= {"verdict": "wrong", "reason": f"in fp16, {report}"}
        return row

    return trial


def generator_trial(name: str) -> Trial:
    model = models.causal_model(name)
    _wake(model)
    prompt = torch.randint(5, models.VOCABULARY // 2, (1, _PROMPT))
    own = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=_NEW_TOKENS,
        output_logits=True,
        return_dict_in_generate=True,
    )
    expected = own.sequences[0, _PROMPT:].tolist()

    def trial() -> Row:
        program = wgtorch.export_generator(model, context=_CONTEXT, chunk=_CHUNK)
        with wgtorch.Generator(program) as generator:
            tokens = list(generator.generate(prompt[0].tolist(), max_new_tokens=len(expected)))
        ends = (_CHUNK, *range(_PROMPT, own.sequences.shape[1]))
        with wgtorch.Runner(program) as runner:
            logits = []
            for past, end in itertools.pairwise((0, *ends)):
                piece, rows = (
                    own.sequences[:, past:end].numpy(),
                    [steps.Row.alone(past, end - past)],
                )
                inputs = steps.step_inputs(program.input_names, piece, rows, _CONTEXT, end)
                logits.append(runner.run(*inputs)[0])
        row = _compared([torch.tensor(step) for step in logits[1:]], own.logits)
        if tokens != expected:
            row |= {"verdict": "wrong", "reason": f"it gives {tokens}, not {expected}"}
        return row

    return trial


@dataclass(frozen=True)
class Library:
    families: Callable[[], Sequence[str]]
    trial: Callable[[str], Trial]


LIBRARIES = {
    "timm": Library(models.timm_families, partial(forward_trial, models.timm_model)),
    "torchvision": Library(
        partial(sorted, models.TORCHVISION), partial(forward_trial, models.torchvision_model)
    ),
    "transformers": Library(
        models.transformers_families, partial(forward_trial, models.transformers_model, fp16=False)
    ),
    "generators": Library(models.causal_families, generator_trial),
}


def _wake(model: torch.nn.Module) -> None:
    """A scale that starts at zero would hide its branch, and such a router ties every expert."""
    for parameter in model.parameters():
        if parameter.is_floating_point() and (parameter.abs() < 1e-3).all():
            torch.nn.init.normal_(parameter, std=0.1)


def _tensors(result: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def _compared(actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> Row:
    if [a.shape for a in actual] != [b.shape for b in expected]:
        return {"verdict": "wrong", "reason": "its outputs have other shapes"}
    pairs = ((a.double(), b.double()) for a, b in zip(actual, expected, strict=True))
    error = float(np.max([(a - b).norm() / (b.norm() or 1) for a, b in pairs]))
    if error <= LIMIT:
        return {"verdict": "match", "error": error}
    return {"verdict": "wrong", "error": error, "reason": f"its error is {error:.2g}"}


def judge(library: str, name: str) -> Row:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        trial = LIBRARIES[library].trial(name)
    except Exception as error:
        return {"verdict": "not built", "reason": f"{type(error).__name__}: {error}"[:300]}
    start = time.perf_counter()
    try:
        return trial() | {"seconds": round(time.perf_counter() - start, 1)}
    except Exception as error:
        verdict = "refused" if isinstance(error, wgtorch.WgtorchError) else "crash"
        cause = traceback.format_exception(error.__cause__ or error, limit=-12, chain=False)
        return {"verdict": verdict, "reason": str(error)[:1000], "trace": "".join(cause)[:5000]}


def judge_apart(library: str, seconds: float, name: str) -> Row:
    """In a process of its own, which may run out of memory or time."""
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        try:
            return pool.apply_async(judge, (library, name)).get(seconds)
        except multiprocessing.TimeoutError:
            return {"verdict": "no answer", "reason": f"it died, or took over {seconds:g} s"}


def table(rows: dict[str, Row]) -> str:
    counts = collections.Counter(row["verdict"] for row in rows.values())
    built = len(rows) - counts["not built"]
    others = ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS[1:])
    lines = [f"{counts['match']} of {built} match. {others}.", ""]
    lines += ["| Family | Verdict | Reason |", "|---|---|---|"]
    for verdict in VERDICTS[1:-1]:
        for name, row in rows.items():
            if row["verdict"] == verdict:
                reason = " ".join(row["reason"].replace("|", r"\|").split())[:200]
                lines.append(f"| {name} | {verdict} | {reason} |")
    return "\n".join(lines)


def surprises(library: str, rows: dict[str, Row], *, whole: bool) -> list[str]:
    """How the verdicts differ from those expected, for better or worse."""
    found = []
    for name, row in rows.items():
        listed, reason = REFUSED[library].get(name), " ".join(row.get("reason", "").split())
        if listed and not (row["verdict"] == "refused" and re.search(listed.pattern, reason)):
            found.append(f"{name}: expected refused ({listed.why}), got {row['verdict']} {reason}")
        elif not listed and row["verdict"] not in ("match", "not built"):
            found.append(f"{name}: expected match, got {row['verdict']} {reason}")
    unbuilt = [name for name, row in rows.items() if row["verdict"] == "not built"]
    if whole and len(unbuilt) != NOT_BUILT[library]:
        found.append(f"expected {NOT_BUILT[library]} not built, got {len(unbuilt)}: {unbuilt}")
    if whole and (gone := REFUSED[library].keys() - rows.keys()):
        found.append(f"listed as refused, but no such family: {sorted(gone)}")
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("library", choices=LIBRARIES)
    parser.add_argument("names", nargs="*", metavar="NAME", help="every family by default")
    parser.add_argument("--results", type=Path, help="a JSON file for each family's verdict")
    parser.add_argument("--resume", action="store_true", help="add to the verdicts in that file")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes at once")
    parser.add_argument("--seconds", type=float, default=180, help="the limit for one family")
    options = parser.parse_args()
    families = LIBRARIES[options.library].families()
    if unknown := set(options.names) - set(families):
        parser.error(f"no such family: {', '.join(sorted(unknown))}")

    os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
    multiprocessing.set_forkserver_preload(_SLOW_IMPORTS)
    resumes = options.resume and options.results is not None and options.results.exists()
    rows: dict[str, Row] = json.loads(options.results.read_bytes()) if resumes else {}
    names = options.names or [name for name in families if name not in rows]
    with ThreadPoolExecutor(options.jobs) as threads:
        jobs = {threads.submit(judge_apart, options.library, options.seconds, n): n for n in names}
        for job in as_completed(jobs):
            rows = dict(sorted({**rows, jobs[job]: job.result()}.items()))
            print(f"{jobs[job]}: {job.result()['verdict']}", file=sys.stderr, flush=True)
            if options.results is not None:
                options.results.write_text(json.dumps(rows, indent=1))
    print(table(rows))
    found = surprises(options.library, rows, whole=rows.keys() >= {*families})
    print(f"\n{len(found)} differences from what is expected.", *found, sep="\n")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
