"""Compare wgtorch with ONNX Runtime's WebGPU provider, in one run on one card.

    pip install ".[benchmark]"
    python -m scripts.benchmarks.inference -o results

writes results/benchmark.json, .md and .png. For the player beside onnxruntime-web, on Dawn in
Node 24 or later:

    npm install --prefix build webgpu onnxruntime-web
    python -m scripts.benchmarks.inference -o results --player build/node_modules

docs/performance.md explains the measures.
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

import wgtorch
from scripts.benchmarks import report, runners
from scripts.benchmarks.report import Row

FOREIGN = ("selfie-segmentation", "depthart", "yolo26n")
BOTH_PRECISIONS = (*FOREIGN, "mobilenetv2_100", "resnet50", "vit_base_patch16_224", "MiniLM-L6")
KINDS = {
    "model": (
        *BOTH_PRECISIONS,
        *("convnext_tiny", "swin_tiny_patch4_window7_224", "efficientnet_b0", "mobilevit_s"),
        *("densenet121", "whisper-encoder", "upscaler", "vocoder", "lstm"),
    ),
    "untuned": ("wav2vec2", "segformer-b0", "mixer_s16_224"),
    "large": (
        *("vit_large_patch16_224 batch 4", "roberta-base 32x256", "whisper-base-encoder"),
        *("sd15-unet", "sd15-vae-decoder", "real-esrgan"),
    ),
    "batch": tuple(f"{name} batch 10" for name in BOTH_PRECISIONS[3:6]),
    "operator": (
        *(f"mm {n}" for n in (256, 512, 1024, 2048, 4096)),
        *("bmm 12x256", "conv 3x3", "conv 1x1", "conv depthwise"),
        *("max pool", "softmax 1024", "transpose 2048"),
    ),
}
KIND_OF = {name: kind for kind, names in KINDS.items() for name in names}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", help=f"subjects, or kinds of them: {', '.join(KINDS)}")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a folder for the results")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep and find the exports")
    parser.add_argument("--export-only", action="store_true", help="with --keep, time nothing")
    parser.add_argument("--player", type=Path, metavar="NODE_MODULES", help="time it, in fp16")
    parser.add_argument(
        "--samples",
        type=Path,
        default=os.environ.get("WGTORCH_SAMPLES", Path(__file__).resolve().parents[3] / "shared"),
        help="the folder whose programs/ holds wgpu-executorch's programs and reference.py",
    )
    options = parser.parse_args()
    names = [n for each in options.names or ("model", "untuned") for n in KINDS.get(each, [each])]
    if unknown := set(names) - KIND_OF.keys():
        parser.error(f"unknown subjects {sorted(unknown)}: choose from {list(KIND_OF)}")
    if not (options.samples / "programs").is_dir():
        print(f"Leaving out {', '.join(FOREIGN)}: {options.samples} has no programs/")
        names = [name for name in names if name not in FOREIGN]
    options.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        rows = prepared(names, options.keep or Path(scratch), options.samples, bool(options.player))
        if options.export_only:
            return
        if options.player:
            progress = measure_player(rows, options.player)
        else:
            progress = measure(rows, Path(scratch), options.samples)
        for _ in progress:
            (options.output / "benchmark.json").write_text(json.dumps(rows, default=str))
    tables = report.tables(rows)
    (options.output / "benchmark.md").write_text(tables, "utf-8")
    report.chart(rows, options.output / "benchmark.png")
    print(tables)


def prepared(names: Sequence[str], exports: Path, samples: Path, player: bool) -> list[Row]:
    def precisions(name: str) -> list[str]:
        both = name in BOTH_PRECISIONS or KIND_OF[name] == "operator"
        return ["fp32", "fp16"] if both and not player else ["fp16"]

    rows: list[Row] = [
        {"name": name, "precision": p, "kind": KIND_OF[name], "folder": exports / f"{name} {p}"}
        for name in names
        for p in precisions(name)
    ]
    print(f"Preparing {len(rows)} programs", flush=True)
    with _processes(os.cpu_count()) as pool:
        for row, job in [(row, pool.submit(_prepare, row, samples, player)) for row in rows]:
            if error := job.exception():
                print(f"{row['folder'].name} could not be prepared: {error!r}", flush=True)
    return rows


def measure_player(rows: list[Row], node_modules: Path) -> Iterator[None]:
    for row in rows:
        for side in ("ours", "peer"):
            row[side] = runners.on_dawn(row["folder"], node_modules, side == "peer")
            _show(row, side)
            yield


def measure(rows: list[Row], scratch: Path, samples: Path) -> Iterator[None]:
    """Yields whenever more figures are filled in, so that an interrupted run keeps them."""
    # A model has a process to itself, and empty caches, so that its load time is a new user's. A
    # second process then finds the driver's shaders and our Plan there.
    others = [row for row in rows if row["kind"] in ("batch", "operator")]
    for group in [[row] for row in rows if row not in others] + [others]:
        for side in ("ours", "peer"):
            runner = getattr(runners, side)
            chosen = [row for row in group if side == "ours" or row["kind"] != "batch"]
            cache = tempfile.mkdtemp(dir=scratch)
            os.environ["__GL_SHADER_DISK_CACHE_PATH"] = os.environ["MESA_SHADER_CACHE_DIR"] = cache
            os.environ["WGTORCH_CACHE"] = cache
            _in_one_process(runner, chosen, side, lambda row: (row["folder"], False))
            if group is not others and group[0]["name"] in BOTH_PRECISIONS:
                _in_one_process(runner, chosen, f"{side} again", lambda row: (row["folder"], True))
            yield
    halves = [row for row in others if row["precision"] == "fp16" and row["kind"] == "operator"]
    reference = runners.cuda_graph
    _in_one_process(reference, halves, "cuda", lambda row: (row["name"], "fp16", samples))
    yield


def _in_one_process(
    function: Callable[..., Any],
    rows: Sequence[Row],
    column: str,
    arguments: Callable[[Row], tuple[Any, ...]],
) -> None:
    with _processes(1) as pool:
        for row in rows:
            try:
                row[column] = pool.submit(function, *arguments(row)).result()
            except Exception as error:  # The table shows the gap, and the other rows are kept.
                row[column] = {"failure": f"{type(error).__name__}: {error}"}
            _show(row, column)


def _show(row: Row, column: str) -> None:
    shown = {
        k: v for k, v in row[column].items() if k in ("load", "latency", "resident", "failure")
    }
    print(row["name"], row["precision"], column, shown, flush=True)


def _processes(count: int | None) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


def _prepare(row: Row, samples: Path, player: bool) -> None:
    folder = row["folder"]
    if not (folder / "model.onnx").exists():
        from scripts.benchmarks.models import prepare

        prepare(row["name"], row["precision"], folder, samples, row["kind"] != "batch")
    if player and not (folder / "site").exists():
        wgtorch.bundle(wgtorch.load(folder / "program"), folder / "site", demo=False)


if __name__ == "__main__":
    main()
