"""Compare generation with ONNX Runtime GenAI's WebGPU provider, in one run on one card.

    pip install ".[benchmark,dawn]"
    python -m scripts.benchmarks.generation -o results

writes results/generation.json and prints tables. docs/performance.md explains the measures. The
models take tens of GB there. A later run with the same folder finds them and adds to the figures.
"""

from __future__ import annotations

import argparse
import functools
import json
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import wgtorch
from scripts.benchmarks import generation_models as models
from scripts.benchmarks import generation_sides as sides
from scripts.benchmarks.generation_sides import Subject
from scripts.benchmarks.processes import apart
from scripts.benchmarks.report import SIDES, each_side, figure_at, shares, table
from scripts.benchmarks.runners import Figures

_ALL = ("peer", "player", "batch", "schema")
SUBJECTS = (
    Subject("Llama-3.2-3B", prompts=(128, 1024, 8192), extras=("peer", "cost")),
    Subject("Llama-3.2-1B", prompts=(128, 1024, 8192), extras=(*_ALL, "cost", "profile")),
    Subject("Qwen3.5-0.8B", extras=("peer", "batch")),
    Subject("LFM2-1.2B", extras=("peer", "batch")),
    Subject("Llama-0.8B"),
    Subject("SmolLM2-135M", extras=_ALL),
    Subject("Qwen3-0.6B", prompts=(128, 1024, 16_384)),
    Subject("Gemma-3-1B", prompts=(128, 1024, 32_000), extras=("default limits",)),
    Subject("Llama-3.2-1B", "fp16"),
    Subject("SmolLM2-135M", "fp16"),
)
EXPORTED_CONTEXT = 2**17
"""The longest, since the cost of export must not depend on it."""


class Results:
    """By subject and column. They are saved as they come, so an interrupted run keeps them."""

    def __init__(self, root: Path) -> None:
        self.root, self._file, self._lock = root, root / "generation.json", threading.Lock()
        self.rows = json.loads(self._file.read_bytes()) if self._file.exists() else {}

    def note(self, subject: Subject, column: str, figures: Figures) -> None:
        with self._lock:
            self.rows.setdefault(label := f"{subject.name} {subject.weights}", {})[column] = figures
            self._file.write_text(json.dumps(self.rows, indent=1))
            print(label, column, json.dumps(figures)[:800], flush=True)


def prepare(subjects: Sequence[Subject], results: Results, ours: list[str], jobs: int) -> None:
    root = results.root

    def checkpoint(subject: Subject) -> None:
        if not (root / subject.name / "expected.npz").exists():
            write = functools.partial(models.write_checkpoint, tiny=subject.tiny)
            if failed := apart(write, subject.name, root / subject.name):
                results.note(subject, "checkpoint", failed)

    def export(subject: Subject, side: str) -> None:
        if subject.folder(root, side).exists():
            return
        written[subject.name].result()
        given = (root / subject.name, subject.weights)
        if side == "peer":
            results.note(subject, "peer export", apart(models.export_peer, *given))
            return
        # Only where its cost is compared does export make its checks. `error` checks every model.
        check = "cost" in subject.extras
        cost = apart(models.export_ours, *given, EXPORTED_CONTEXT, check)
        results.note(subject, "export" if check else "unchecked export", cost)
        if "player" in subject.extras:
            apart(_bundle, subject.folder(root, "ours"), subject.folder(root, "site"))
        for each in ours:  # This fills the caches, side by side.
            short = replace(subject, prompts=subject.prompts[:1])
            apart(sides.ours, short, root, each, True, cache=_cache(root, subject, each))

    with ThreadPoolExecutor(jobs) as pool:
        named = {subject.name: subject for subject in subjects}
        written = {name: pool.submit(checkpoint, subject) for name, subject in named.items()}
        exports = [
            pool.submit(export, subject, side)
            for subject in subjects
            for side in ("ours", "peer")
            if side == "ours" or side in subject.extras
        ]
    for job in exports:
        job.result()


def _bundle(program: Path, site: Path) -> None:
    wgtorch.bundle(wgtorch.load(program), site, demo=False)


def _cache(root: Path, subject: Subject, side: str) -> Path:
    return subject.folder(root, f"{side}-cache")


def measure(subject: Subject, results: Results, side: str) -> None:
    root = results.root
    runner: Callable[..., Figures] = functools.partial(sides.ours, subject, root, side)
    if side == "peer":
        runner = functools.partial(sides.peer, subject, root)
    with tempfile.TemporaryDirectory() as empty:
        cache = Path(empty) if "cost" in subject.extras else _cache(root, subject, side)
        if "cost" in subject.extras:
            results.note(subject, f"{side} cold", apart(runner, False, cache=cache))
        results.note(subject, side, apart(runner, True, cache=cache))
        if side != "peer" and "profile" in subject.extras:
            profiles = apart(sides.profiles, subject, root, side, cache=cache)
            results.note(subject, f"{side} profile", profiles)


def tables(rows: dict[str, Figures]) -> str:
    speed = [
        [
            name,
            length,
            each_side(row, ",.1f", length, "first"),
            each_side(row, ",.0f", length, "rate"),
        ]
        for name, row in rows.items()
        for length in filter(str.isdigit, next((row[s] for s in SIDES if s in row), ()))
    ]
    others = [
        [
            name,
            *(each_side(row, ",.0f", part, "rate") for part in ("batch", "schema")),
            f"{figure_at(row, 'player', '128', 'rate'):,.0f}",
            each_side(row, ".3f", "error"),
        ]
        for name, row in rows.items()
    ]
    costs = [
        [
            name,
            each_side(row, ",.0f", "MB"),
            *(each_side(row, ",.0f", "load", suffix=suffix) for suffix in (" cold", "")),
            *(
                " / ".join(
                    f"{figure_at(row, side, part):.1f}" for side in ("export", "peer export")
                )
                for part in ("seconds", "peak GB")
            ),
        ]
        for name, row in rows.items()
    ]
    profiles = [
        [name, column.split()[0], step, shares(times)]
        for name, row in rows.items()
        for column, steps in row.items()
        if column.endswith("profile") and "failure" not in steps
        for step, times in steps.items()
    ]
    return "\n".join(
        [
            f"Figures are {' / '.join(SIDES)}. Times are in ms, and rates in tokens a second.\n",
            table("Model; Prompt; First token; Rate", speed),
            table(f"Model; Batch of {sides.BATCH}; With a schema; generate.js; Error", others),
            table("Model; MB; First load; Later load; Export, s; Its peak, GB", costs),
            table("Model; Side; Step; GPU time by kernel", profiles),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="MODEL", help=", ".join(models.SHAPES))
    parser.add_argument("-o", "--output", type=Path, required=True, help="for models and results")
    parser.add_argument("--sides", nargs="*", choices=SIDES, default=SIDES, help="those to time")
    parser.add_argument("--player", type=Path, metavar="NODE_MODULES", help="time generate.js too")
    parser.add_argument("--jobs", type=int, default=1, help="exports at once")
    parser.add_argument("--export-only", action="store_true", help="time nothing else")
    parser.add_argument("--tiny", action="store_true", help="rehearse at tiny sizes")
    options = parser.parse_args()
    if unknown := set(options.names) - models.SHAPES.keys():
        parser.error(f"unknown models {sorted(unknown)}")
    subjects = [
        replace(subject, tiny=options.tiny)
        for subject in SUBJECTS
        if not options.names or subject.name in options.names
    ]
    options.output.mkdir(parents=True, exist_ok=True)
    results = Results(options.output)
    prepare(subjects, results, [s for s in options.sides if s != "peer"], options.jobs)
    for subject in [] if options.export_only else subjects:
        for side in options.sides:
            if side != "peer" or side in subject.extras:
                measure(subject, results, side)
        if options.player and "player" in subject.extras:
            played = apart(sides.player, subject, options.output, options.player)
            results.note(subject, "player", played)
    print(tables(results.rows))


if __name__ == "__main__":
    main()
