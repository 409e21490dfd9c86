"""Compare wgtorch with ONNX Runtime's WebGPU provider, in one run on one card.

    pip install ".[benchmark]"
    python scripts/benchmark.py -o results

writes results/benchmark.json, .md and .png. docs/performance.md explains the measures.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import benchmark_report
import benchmark_runners

FOREIGN = ("selfie-segmentation", "depthart", "yolo26n")
MODELS = (*FOREIGN, "mobilenetv2_100", "resnet50", "vit_base_patch16_224", "MiniLM-L6")
BATCHES = tuple(f"{name} batch 10" for name in MODELS[3:6])
OPERATORS = (
    *(f"mm {n}" for n in (256, 512, 1024, 2048, 4096)),
    *("bmm 12x256", "conv 3x3", "conv 1x1", "conv depthwise"),
    *("max pool", "softmax 1024", "transpose 2048"),
)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="the subjects to run; by default, all")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a folder for the results")
    parser.add_argument(
        "--samples",
        type=Path,
        default=os.environ.get("WGTORCH_SAMPLES", Path(__file__).resolve().parents[2] / "shared"),
        help="the folder whose programs/ holds wgpu-executorch's programs and reference.py",
    )
    options = parser.parse_args()
    names = options.names or [*MODELS, *BATCHES, *OPERATORS]
    if unknown := set(names) - {*MODELS, *BATCHES, *OPERATORS}:
        parser.error(
            f"unknown subjects {sorted(unknown)}: choose from {MODELS + BATCHES + OPERATORS}"
        )
    if not (options.samples / "programs").is_dir():
        print(f"Leaving out {', '.join(FOREIGN)}: {options.samples} has no programs/")
        names = [name for name in names if name not in FOREIGN]
    options.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for rows in measure(names, Path(scratch), options.samples):
            (options.output / "benchmark.json").write_text(json.dumps(rows))
    report = benchmark_report.tables(rows)
    (options.output / "benchmark.md").write_text(report, "utf-8")
    benchmark_report.chart(rows, options.output / "benchmark.png")
    print(report)


def measure(names: Sequence[str], scratch: Path, samples: Path) -> Iterator[list[dict[str, Any]]]:
    """Yields all rows whenever more are filled in, so that an interrupted run keeps them."""
    rows: list[dict[str, Any]] = []
    for name in names:
        kind = "model" if name in MODELS else "batch" if name in BATCHES else "operator"
        for precision in ("fp16",) if kind == "batch" else ("fp32", "fp16"):
            rows.append({"name": name, "precision": precision, "kind": kind})

    def folder(row: dict[str, Any]) -> Path:
        return scratch / f"{row['name']} {row['precision']}"

    print(f"Exporting {len(rows)} programs", flush=True)
    with _processes(os.cpu_count()) as pool:
        jobs = [(r["name"], r["precision"], folder(r), samples, r["kind"] != "batch") for r in rows]
        for job, future in [(job, pool.submit(_prepare, job)) for job in jobs]:
            if error := future.exception():
                print(f"{job[0]} {job[1]} could not be prepared: {error!r}", flush=True)

    # A model has a process to itself, and empty caches, so that its load time is a new user's. A
    # second process then finds the driver's shaders and our Plan there.
    others = [row for row in rows if row["kind"] != "model"]
    for group in [[row] for row in rows if row["kind"] == "model"] + [others]:
        for side in ("ours", "peer"):
            runner = getattr(benchmark_runners, side)
            chosen = [row for row in group if side == "ours" or row["kind"] != "batch"]
            cache = tempfile.mkdtemp(dir=scratch)
            os.environ["__GL_SHADER_DISK_CACHE_PATH"] = os.environ["MESA_SHADER_CACHE_DIR"] = cache
            os.environ["WGTORCH_CACHE"] = cache
            _in_one_process(runner, chosen, side, lambda row: (folder(row), False))
            if group is not others:
                _in_one_process(runner, chosen, f"{side} again", lambda row: (folder(row), True))
            yield rows
    halves = [row for row in rows if row["precision"] == "fp16"]
    reference = benchmark_runners.cuda_graph
    _in_one_process(reference, halves, "cuda", lambda row: (row["name"], "fp16", samples))
    yield rows


def _in_one_process(
    function: Callable[..., Any],
    rows: Sequence[dict[str, Any]],
    column: str,
    arguments: Callable[[dict[str, Any]], tuple[Any, ...]],
) -> None:
    with _processes(1) as pool:
        for row in rows:
            try:
                row[column] = pool.submit(function, *arguments(row)).result()
            except Exception as error:  # The table shows the gap, and the other rows are kept.
                row[column] = {"failure": f"{type(error).__name__}: {error}"}
            shown = {
                k: v for k, v in row[column].items() if k in ("latency", "resident", "failure")
            }
            print(row["name"], row["precision"], column, shown, flush=True)


def _processes(count: int | None) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


def _prepare(job: tuple[Any, ...]) -> None:
    from benchmark_subjects import prepare

    prepare(*job)


if __name__ == "__main__":
    main()
