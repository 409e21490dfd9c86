"""The frame of the sweeps that compare checkpoints' answers with their own libraries'.

Each case saves a tiny seeded checkpoint, which goes through export's loading and its check of
answers. If the task survives, it is judged on inputs that the check has not seen. Nothing is traced
and no GPU is used: the sweeps of families cover the graph.
"""

from __future__ import annotations

import argparse
import collections
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from wgtorch import Program, WgtorchError
from wgtorch.errors import refusing
from wgtorch.exporter.check.answers.comparison import compare, reference_for, with_checked_task
from wgtorch.exporter.check.answers.padding import with_padding
from wgtorch.exporter.check.answers.reference import Reference, Sample
from wgtorch.exporter.sources.loaded_model import LoadedModel
from wgtorch.exporter.sources.loading import load_model
from wgtorch.exporter.trace.flat_call import flat_call
from wgtorch.ops.core.polynomials import Symbol
from wgtorch.ops.core.sizes import Size
from wgtorch.program.model import Tensor

VERDICTS = ("right", "refused", "wrong", "not built")

Case = Callable[[Path], str]
"""Saves a checkpoint in a folder, and gives the MODEL that names it."""
Unseen = Callable[[Reference], Iterable[Sample]]


class Outcome(NamedTuple):
    verdict: str
    detail: str = ""


def stand_in(model: LoadedModel) -> Program:
    """A program with the inputs, outputs and metadata that export would give, but no calls."""
    examples, axes = model.examples(), model.axes()
    inputs = {}
    for name, tensor in examples.items():
        shape: list[Any] = list(tensor.shape)
        for at, length in enumerate(shape):
            if axis := axes.get((name, at)):
                value = (length - axis.offset) // axis.scale
                symbol = Symbol(str(axis.name), axis.min or 1, axis.max or value, value)
                shape[at] = axis.scale * Size.of(symbol) + axis.offset
        inputs[name] = Tensor(tuple(shape), tensor.numpy().dtype.name)
    with refusing(lambda error: f"it fails on the example inputs: {error}"):
        results = model.run({name: tensor.numpy() for name, tensor in examples.items()})
    outputs = {name: Tensor(array.shape, array.dtype.name) for name, array in results.items()}
    values = (*inputs.values(), *outputs.values())
    ids = tuple(range(len(values)))
    ports = ids[: len(inputs)], ids[len(inputs) :], tuple(inputs), tuple(outputs)
    return Program((), values, *ports, metadata=model.metadata)


def judge(case: Case, unseen: Unseen) -> Outcome:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        torch.manual_seed(0)
        try:
            spec = case(Path(folder))
        except Exception as error:  # The library's own trouble, at these tiny sizes.
            return Outcome("not built", f"{type(error).__name__}: {error}")
        try:
            model = load_model(spec)
            if model.checkpoint is None:
                return Outcome("refused", model.refusal or "it has no example inputs")
            call = partial(flat_call, model.module, model.args, model.kwargs, None)
            program = with_checked_task(with_padding(stand_in(model), call), model, check=True)
        except WgtorchError as error:
            return Outcome("refused", str(error))
        reference = reference_for(model, program)
        if not program.metadata.keys() & reference.keys:
            causes = [text for each in said if "no task" in (text := str(each.message))]
            return Outcome("refused", next(iter(causes), "it has no task"))
        results = [compare(reference, sample) for sample in unseen(reference)]
    by_verdict = {each.verdict: each.message for each in results}
    if "wrong" in by_verdict:
        return Outcome("wrong", by_verdict["wrong"])
    return Outcome("right") if "right" in by_verdict else Outcome("refused", results[0].message)


def main(cases: Mapping[str, Case], unseen: Unseen, expected: Mapping[str, str]) -> int:
    """`expected` has the verdict of each case that is not right. Any other verdict gives 1."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", metavar="NAME", help="the cases to run; by default all")
    names = parser.parse_args().names or list(cases)
    counts, surprises = collections.Counter[str](), sorted(expected.keys() - cases.keys())
    print("| Case | Verdict | Cause |\n|---|---|---|")
    for name in names:
        try:
            verdict, detail = judge(cases[name], unseen)
        except Exception as error:  # A bug of ours must not end the sweep, or pass for a refusal.
            verdict, detail = "wrong", f"it crashes: {traceback.format_exception(error)[-2:]}"
        counts[verdict] += 1
        if verdict == "wrong" or verdict != expected.get(name, "right"):
            surprises.append(name)
        print(f"| {name} | {verdict} | {' '.join(detail.split())[:240]} |", flush=True)
    print("\n" + ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS) + ".")
    if surprises:
        print(f"Not as expected: {', '.join(surprises)}")
    return int(bool(surprises))
