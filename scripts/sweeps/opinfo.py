"""Run PyTorch's own OpInfo samples through export and WebGPU, in float32.

    python -m scripts.sweeps.opinfo results.jsonl [--only NAME ...] [--retry wrong refused]

Each entry passes on all its samples, is refused with a WgtorchError on some, or is wrong. Results
are appended as they come, so an interrupted sweep resumes. The exit status is 1 if any is wrong,
or is not as opinfo_refused.py has it.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import gc
import json
import re
import sys
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import torch.utils._pytree as pytree

import wgtorch
from scripts.sweeps.opinfo_refused import DROPPED, REFUSED
from wgtorch.runtime.gpu.device import Device, open_device

BATCH = 32
"""Samples exported as one module, which shares the fixed cost of an export."""
PATIENCE = 6
"""An entry is given up once this many samples have been refused and none has run."""
RELATIVE, ABSOLUTE = 1e-4, 1e-5
UNINITIALISED = ("empty", "new_empty")
"""Entries whose names start so promise a shape and a dtype, but no contents."""


@dataclass
class Outcome:
    """`folded` samples have no tensor that the result depends on, so they test only export.

    `dropped` ones do not run in eager torch as a program's inputs, and are not among `samples`.
    """

    name: str
    samples: int = 0
    passed: int = 0
    folded: int = 0
    refused: int = 0
    wrong: int = 0
    dropped: int = 0
    reason: str = ""

    @property
    def verdict(self) -> str:
        if self.wrong or self.refused:
            return "wrong" if self.wrong else "refused"
        return "passed" if self.passed else "folded" if self.folded else "no samples"

    @property
    def surprise(self) -> str | None:
        """How this differs from what is expected."""
        listed = REFUSED.get(self.name)
        if self.wrong or (self.refused and not listed):
            return f"{self.name} is {self.verdict}: {self.reason}"
        if listed and not self.refused:
            return f"{self.name} is no longer refused: take it off the list"
        if listed and not re.search(listed.pattern, self.reason):
            return f"{self.name} is listed as '{listed.why}', but the error is: {self.reason}"
        if self.dropped != DROPPED.get(self.name, 0):
            return f"{self.name} drops {self.dropped} samples, not {DROPPED.get(self.name, 0)}"
        return None


class Sample:
    """One call of an entry, as a function of its tensors."""

    def __init__(self, entry: Any, sample: Any) -> None:
        self.function, self.summary = entry.op, sample.summary()
        self.leaves, self.layout = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
        self.tensors = [_own(leaf) for leaf in self.leaves if isinstance(leaf, torch.Tensor)]
        self.expected = self([_own(tensor) for tensor in self.tensors])

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        first, args, kwargs = pytree.tree_unflatten(leaves, self.layout)
        results = pytree.tree_leaves(self.function(first, *args, **kwargs))
        return [result for result in results if result is not None]

    def in_float64(self) -> list[Any]:
        try:
            return self([t.double() if t.is_floating_point() else _own(t) for t in self.tensors])
        except RuntimeError:
            return self.expected


def _own(tensor: torch.Tensor) -> torch.Tensor:
    """A row-major copy, as a program's inputs are."""
    if tensor.layout != torch.strided:
        return tensor
    return tensor.detach().clone(memory_format=torch.contiguous_format)


class Batch(torch.nn.Module):
    def __init__(self, samples: Sequence[Sample]) -> None:
        super().__init__()
        self.samples = samples

    def forward(self, *tensors: torch.Tensor) -> list[list[Any]]:
        given = iter(tensors)
        return [sample([next(given) for _ in sample.tensors]) for sample in self.samples]


def _difference(actual: list[Any], sample: Sample, has_contents: bool) -> str | None:
    """Why a result is wrong. Each float may agree with eager torch in float32 or in float64."""
    if len(actual) != len(sample.expected):
        return f"{len(actual)} results, not {len(sample.expected)}"
    for position, (got, wanted) in enumerate(zip(actual, sample.expected, strict=True)):
        got, wanted = torch.as_tensor(got), torch.as_tensor(wanted)
        if got.is_complex() and wanted.is_complex():
            got, wanted = _parts(got), _parts(wanted)
        floats = got.is_floating_point() and wanted.is_floating_point()
        if got.shape != wanted.shape or not (floats or got.dtype == wanted.dtype):
            return f"{got.dtype} {list(got.shape)}, not {wanted.dtype} {list(wanted.shape)}"
        agrees = _close(got, wanted) if floats else got == wanted
        if floats and not agrees.all():
            agrees |= _close(got, _parts(sample.in_float64()[position]))
        if has_contents and not agrees.all():
            return (
                f"result {position}: {got[~agrees][:4].tolist()} for {wanted[~agrees][:4].tolist()}"
            )
    return None


def _parts(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _close(got: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """Sums cancel, so the absolute tolerance grows with the result's typical size."""
    finite = wanted[wanted.isfinite()].double().abs()
    typical = max(float(finite.median()), 1.0) if finite.numel() else 1.0
    return torch.isclose(got.double(), wanted.double(), RELATIVE, ABSOLUTE * typical, True)


def _check(samples: Sequence[Sample], device: Device, outcome: Outcome) -> None:
    """Run samples together, and if that is refused, find which of them are."""
    tensors = tuple(tensor for sample in samples for tensor in sample.tensors)
    try:
        program = wgtorch.export(Batch(samples), tensors)
        with wgtorch.Runner(program, device) as runner:
            results = runner(*tensors)
    except wgtorch.WgtorchError as error:
        if len(samples) == 1:
            outcome.refused += 1
            outcome.reason = outcome.reason or " ".join(str(error).split())[:300]
            return
        size = 1 if len(samples) <= 8 else 8
        for start in range(0, len(samples), size):
            if not _given_up(outcome):
                _check(samples[start : start + size], device, outcome)
        return
    reads_inputs = {*program.output_ids, *(i for c in program.chain for i in program.reads(c))}
    for sample, actual in zip(samples, results, strict=True):
        difference = _difference(actual, sample, not outcome.name.startswith(UNINITIALISED))
        if difference is not None:
            outcome.wrong += 1
            outcome.reason = f"{difference} on {sample.summary}"[:500]
        elif reads_inputs & set(program.input_ids):
            outcome.passed += 1
        else:
            outcome.folded += 1


def _given_up(outcome: Outcome) -> bool:
    return outcome.refused >= PATIENCE and not outcome.passed + outcome.wrong


def entries() -> dict[str, Any]:
    """The entries that support float32 on the CPU, by name."""
    from torch.testing._internal.common_methods_invocations import op_db

    on_cpu = (entry for entry in op_db if not entry.name.startswith("jiterator"))
    return {e.full_name: e for e in on_cpu if torch.float32 in e.supported_dtypes("cpu")}


def sample_count(entry: Any) -> int:
    return sum(1 for _ in entry.sample_inputs("cpu", torch.float32))


def check_entry(name: str, entry: Any, device: Device) -> Outcome:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        samples, drawn = [], list(entry.sample_inputs("cpu", torch.float32))
        for sample in drawn:
            with contextlib.suppress(RuntimeError):
                samples.append(Sample(entry, sample))
        outcome = Outcome(name, len(samples), dropped=len(drawn) - len(samples))
        for start in range(0, len(samples), BATCH):
            if not _given_up(outcome):
                _check(samples[start : start + BATCH], device, outcome)
    return outcome


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("results", type=Path, help="a JSON Lines file to resume and append to")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="run these entries, even if done")
    parser.add_argument("--retry", nargs="+", default=[], help="verdicts to run again")
    options = parser.parse_args()

    lines = options.results.read_text().splitlines() if options.results.exists() else []
    outcomes = {outcome.name: outcome for outcome in (Outcome(**json.loads(x)) for x in lines)}
    device, table = open_device(strict=True), entries()
    done = {name for name, outcome in outcomes.items() if outcome.verdict not in options.retry}
    gc.freeze()  # Tracing makes much garbage, and each collection would walk all of torch.
    pending = options.only or [name for name in table if name not in done]
    for name in sorted(pending, key=lambda name: sample_count(table[name])):
        try:
            outcome = check_entry(name, table[name], device)
        except Exception as error:  # Anything but a WgtorchError is a fault of ours.
            outcome = Outcome(name, wrong=1, reason=f"{type(error).__name__}: {error}"[:500])
        outcomes[name] = outcome
        with options.results.open("a") as file:
            print(json.dumps(asdict(outcome)), file=file)
        print(f"{outcome.verdict:8} {name} {outcome.reason[:200]}", flush=True)

    verdicts = collections.Counter(outcome.verdict for outcome in outcomes.values())
    samples = sum(outcome.passed for outcome in outcomes.values())
    dropped = sum(outcome.dropped for outcome in outcomes.values())
    print(f"{len(outcomes)} entries: {dict(verdicts)}.")
    print(f"{samples} samples ran and matched. {dropped} were dropped, since torch fails on them.")
    surprises = [outcome.surprise for outcome in outcomes.values() if outcome.surprise]
    print(*surprises, sep="\n")
    return int(bool(surprises))


if __name__ == "__main__":
    sys.exit(main())
