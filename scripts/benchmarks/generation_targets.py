"""Hybrids, batches, schemas, long contexts and export's memory, in one run on one card.

`python -m scripts.benchmarks.generation -o results --targets` runs this. Every model is exported
at once, each in a process of its own, which takes about 60 GB. A part that fails is reported, and
the others go on.
"""

from __future__ import annotations

import json
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import wgtorch
from scripts.benchmarks import generation
from scripts.benchmarks.generation_models import SHAPES, model_of, tokenizer_of

Figures = dict[str, Any]
LLAMA, GEMMA, LONG = "Llama-3.2-1B", "Gemma-3-1B", "Qwen3-0.6B"
HYBRIDS = {"Qwen3.5-0.8B": "Llama-0.8B", "LFM2-1.2B": LLAMA}
"""Each with the Llama of its size."""
PUBLISHED = ("SmolLM2-135M", LLAMA)
BATCH = 8
_PERSON = {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
_SCHEMA = {"type": "array", "items": _PERSON | {"required": ["name", "age"]}, "minItems": 50}


@dataclass(frozen=True)
class Trial:
    """A `tiny` one is a rehearsal, whose figures mean nothing."""

    folder: Path
    tiny: bool

    def scaled(self, tokens: int) -> int:
        return max(tokens // 128, 4) if self.tiny else tokens

    def export(self, name: str, weights: str) -> Figures:
        """Only the one whose memory is a target has its checks, and the longest context."""
        import torch

        torch.set_num_threads(4 if (checked := (name, weights) == (LLAMA, "int4")) else 2)
        model, started = model_of(name, tiny=self.tiny), time.perf_counter()
        wgtorch.export_generator(
            model,
            context=model.config.max_position_embeddings if checked else generation.CONTEXT,
            tokenizer=tokenizer_of(model.config.vocab_size) if name in PUBLISHED else None,
            precision="fp16",
            quantize=None if weights == "fp16" else weights,
            chunk=8 if self.tiny else None,
            check=checked,
        ).save(self.folder / f"{name}-{weights}")
        return {
            "seconds": time.perf_counter() - started,
            "peak GB": 1024e-9 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
            "weights GB": 1e-9 * sum(weight.nbytes for weight in model.parameters()),
        }

    def measure(self, name: str, weights: str) -> Figures:
        program = wgtorch.load(self.folder / f"{name}-{weights}")
        context = self.scaled({GEMMA: 32_768, LONG: 17_408}.get(name, generation.CONTEXT))
        device = wgtorch.open_device(strict=name == GEMMA)
        with wgtorch.Generator(program, device, context=context) as generator:
            figures = {"128": self._timed(generator, 128), "1024": self._timed(generator, 1024)}
            if name in (GEMMA, LONG):
                figures["long"] = self._timed(generator, 32_000 if name == GEMMA else 16_384, 1)
                state = generator._decoder.stepper.plan.state
                figures["entries"] = {"cache": sorted({port.shape[0] for port in state})}
            if name in PUBLISHED and weights == "int4":
                figures["schema"] = _or_failure(self._timed, generator, 128, schema=_SCHEMA)
        if name in (*PUBLISHED, *HYBRIDS) and weights == "int4":
            with wgtorch.Generator(program, context=context, batch=BATCH) as generator:
                figures["batch"] = self._timed(generator, 128)
        return figures

    def _timed(self, generator: Any, length: int, repeats: int = 5, **settings: Any) -> Figures:
        """The first run, which warms the GPU, counts only if it is the only one."""
        random, firsts, rates = np.random.default_rng(length), [], []
        count = 6 if self.tiny else generation.NEW_TOKENS
        settings |= {"min_new_tokens": count, "max_new_tokens": count}
        for _ in range(1 if self.tiny else repeats):
            prompts = random.integers(3, 500, (generator.batch, self.scaled(length)))
            began = time.perf_counter()
            *others, last = (generator.generate(prompt, **settings) for prompt in prompts)
            times = [time.perf_counter() for _ in last]
            for other in others:
                list(other)
            firsts.append(1e3 * (times[0] - began))
            # The last to start has the others for company until its last few tokens.
            rates.append(generator.batch * (count - 5) / (times[-3] - times[2]))
        return {
            "first": statistics.median(firsts[1:] or firsts),
            "rate": statistics.median(rates[1:] or rates),
        }


def _or_failure(action: Callable[..., Any], *args: Any, **kwargs: Any) -> Figures:
    try:
        return action(*args, **kwargs) or {}
    except Exception as error:
        traceback.print_exc(limit=-3)
        return {"failure": f"{type(error).__name__}: {error}"[:200]}


def _rows(results: dict[str, Figures]) -> dict[str, Callable[[], str]]:
    def of(name: str, part: str = "128", figure: str = "rate") -> float:
        return float(results[f"{name} int4"][part][figure])

    def versus(ours: float, other: float) -> str:
        return f"{ours:,.1f} / {other:,.1f} = {ours / other:.2f}"

    def memory() -> str:
        own = results[f"export {LLAMA} int4"]
        limit = 1.5 * own["weights GB"] + 2
        return f"{own['peak GB']:.1f} GB of {limit:.1f} allowed, in {own['seconds']:.0f} s"

    rows: dict[str, Callable[[], str]] = {}

    def add(label: str, ours: tuple[str, ...], other: tuple[str, ...]) -> None:
        rows[label] = lambda: versus(of(*ours), of(*other))

    for name, llama in HYBRIDS.items():
        peer = f"peer {name}"
        rows[f"{name} decode / the peer's"] = lambda n=name, p=peer: versus(
            of(n), results[p]["rate 128"]
        )  # type: ignore[misc]
        add(f"{name} decode / {llama}'s", (name,), (llama,))
        add(
            f"{name} prefill of 1,024 / {llama}'s, ms",
            (name, "1024", "first"),
            (llama, "1024", "first"),
        )
    for name in (*PUBLISHED, *HYBRIDS):
        add(f"{name} batch of {BATCH} / of 1", (name, "batch"), (name,))
    for name in PUBLISHED:
        add(f"{name} with a schema / free", (name, "schema"), (name,))
    add(f"{LONG} decode after 16,384 / after 128", (LONG, "long"), (LONG,))
    add(f"{GEMMA} in default limits, after 32,000 / after 128", (GEMMA, "long"), (GEMMA,))
    rows[f"{GEMMA} entries of its caches"] = lambda: str(
        results[f"{GEMMA} int4"]["entries"]["cache"]
    )
    rows[f"{LLAMA} export at 131,072"] = memory
    for key in (f"{name} {weights}" for name in PUBLISHED for weights in generation.WEIGHTS):
        rows[f"{key} decode"] = lambda key=key: f"{results[key]['128']['rate']:,.0f}"  # type: ignore[misc]
    return rows


def table(results: dict[str, Figures]) -> str:
    lines = ["| Measure, in tokens a second unless stated | |", "|---|---|"]
    for label, text in _rows(results).items():
        try:
            lines.append(f"| {label} | {text()} |")
        except KeyError:
            lines.append(f"| {label} | not measured |")
    return "\n".join(lines)


def main(folder: Path, *, tiny: bool, only: list[str]) -> None:
    """`only` may name models, `peer` and `families`."""
    trial, spawn = Trial(folder, tiny), multiprocessing.get_context("spawn")
    wanted = only or [*SHAPES, "peer", "families"]
    subjects = [(name, "int4") for name in SHAPES if name in wanted]
    subjects += [(name, "fp16") for name in PUBLISHED if name in wanted]
    peers = {name: folder / f"{name}-peer" for name in HYBRIDS if {name, "peer"} <= {*wanted}}
    folder.mkdir(parents=True, exist_ok=True)
    results: dict[str, Figures] = {}

    def note(key: str, job: Future[Figures]) -> None:
        results[key] = _or_failure(job.result)
        print(key, json.dumps(results[key]), flush=True)
        (folder / "targets.json").write_text(json.dumps(results, indent=1))

    with ProcessPoolExecutor(os.cpu_count(), spawn, max_tasks_per_child=1) as pool:
        jobs = {f"export {' '.join(each)}": pool.submit(trial.export, *each) for each in subjects}
        for name, place in peers.items():
            jobs[f"export peer {name}"] = pool.submit(generation.export_peer, name, "int4", place)
        for key, job in jobs.items():
            note(key, job)
    # Each is alone on the card, and starts afresh.
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for each in subjects:
            note(" ".join(each), pool.submit(trial.measure, *each))
    for name, place in peers.items():
        with ProcessPoolExecutor(1, spawn) as pool:
            if "failure" not in results[f"export peer {name}"]:
                note(f"peer {name}", pool.submit(generation.time_peer, place))
    print(table(results), flush=True)
    if "families" in wanted:
        sweep = [sys.executable, "-m", "scripts.sweeps.families", "generators"]
        subprocess.run([*sweep, "--results", str(folder / "families.json")], check=False)
