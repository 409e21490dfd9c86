"""Compare wgtorch with ONNX Runtime's WebGPU provider, in one run on one card.

    pip install ".[benchmark,dawn]"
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
import os
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import wgtorch
from scripts.benchmarks import report, runners
from scripts.benchmarks.processes import apart
from scripts.benchmarks.report import SIDES, Row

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
    parser.add_argument("--jobs", type=int, default=1, help="exports at once")
    parser.add_argument("--fp16", action="store_true", help="leave out fp32")
    parser.add_argument("--sides", nargs="*", choices=SIDES, default=SIDES, help="those to time")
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
        rows = rows_of(names, options.keep or Path(scratch), options.fp16 or bool(options.player))
        prepare(rows, options.samples, bool(options.player), options.jobs)
        if options.export_only:
            return
        if options.player:
            progress = measure_player(rows, options.sides, options.player)
        else:
            progress = measure(rows, options.sides, options.samples)
        for _ in progress:
            (options.output / "benchmark.json").write_text(json.dumps(rows, default=str))
    tables = report.tables(rows)
    (options.output / "benchmark.md").write_text(tables, "utf-8")
    report.chart(rows, options.output / "benchmark.png")
    print(tables)


def rows_of(names: Sequence[str], exports: Path, only_fp16: bool) -> list[Row]:
    def precisions(name: str) -> list[str]:
        both = name in BOTH_PRECISIONS or KIND_OF[name] == "operator"
        return ["fp32", "fp16"] if both and not only_fp16 else ["fp16"]

    return [
        {"name": name, "precision": p, "kind": KIND_OF[name], "folder": exports / f"{name} {p}"}
        for name in names
        for p in precisions(name)
    ]


def prepare(rows: list[Row], samples: Path, player: bool, jobs: int) -> None:
    needed = "site" if player else "model.onnx"
    missing = [row for row in rows if not (row["folder"] / needed).exists()]
    print(f"Preparing {len(missing)} programs", flush=True)
    with ThreadPoolExecutor(jobs) as pool:
        results = pool.map(lambda row: apart(_prepare, row, samples, player), missing)
        for row, failed in zip(missing, results, strict=True):
            if failed:
                print(f"{row['folder'].name} could not be prepared: {failed}", flush=True)


def _burst(row: Row) -> int:
    return 4 if row["kind"] == "large" else 20


def measure_player(rows: list[Row], sides: Sequence[str], node_modules: Path) -> Iterator[None]:
    for row in rows:
        for side in sides:
            _note(row, side, runners.in_node(row["folder"], side, _burst(row), node_modules))
            yield


def measure(rows: list[Row], sides: Sequence[str], samples: Path) -> Iterator[None]:
    """Yields whenever more figures are filled in, so that an interrupted run keeps them."""
    for row in rows:
        for side in (side for side in sides if side != "peer" or row["kind"] != "batch"):
            # The caches are empty, so that the load time is a new user's. A second process then
            # finds the driver's shaders and our Plan there.
            with tempfile.TemporaryDirectory() as empty:
                given, cache = (runners.in_python, row["folder"], side), Path(empty)
                _note(row, side, apart(*given, _burst(row), cache=cache))
                if row["name"] in BOTH_PRECISIONS:
                    _note(row, f"{side} again", apart(*given, 0, cache=cache))
            yield
        if (row["kind"], row["precision"]) == ("operator", "fp16"):
            _note(row, "cuda", apart(runners.cuda_graph, row["name"], _burst(row), samples))
            yield


def _note(row: Row, column: str, figures: runners.Figures) -> None:
    row[column], brief = figures, ("load", "latency", "resident", "error", "failure")
    shown = {key: value for key, value in figures.items() if key in brief}
    print(row["name"], row["precision"], column, shown, flush=True)


def _prepare(row: Row, samples: Path, player: bool) -> None:
    folder = row["folder"]
    if not (folder / "model.onnx").exists():
        from scripts.benchmarks import models

        models.prepare(row["name"], row["precision"], folder, samples, row["kind"] != "batch")
    if player and not (folder / "site").exists():
        wgtorch.bundle(wgtorch.load(folder / "program"), folder / "site", demo=False)


if __name__ == "__main__":
    main()
