"""Compare wgtorch on WebNN with onnxruntime-web's WebNN provider, in one run in one browser.

    pip install ".[benchmark]" playwright && npm install --prefix build onnxruntime-web
    export WGTORCH_WEBNN_BROWSER=$(python scripts/webnn_browser.py)
    python -m scripts.benchmarks.webnn build/node_modules

The two sides take turns, so that a busy machine slows both alike. Each time is the best turn's.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import tempfile
import threading
from pathlib import Path

import numpy as np
from playwright.sync_api import Browser, sync_playwright

import wgtorch
from wgtorch.web.server import Server

NAMES = ("resnet18", "mobilenetv2_100", "convnext_atto", "vit_tiny_patch16_224", "MiniLM-L6")
FLAGS = ["--enable-features=WebMachineLearningNeuralNetwork", "--disable-background-networking"]
SIDES = ("ours", "peer")
STARTS = 3
MOST_ERROR = {"fp32": 1e-4, "fp16": 2e-2}


def prepare(name: str, precision: str, folder: Path) -> None:
    if not (folder / "model.onnx").exists():
        from scripts.benchmarks import models

        models.prepare(name, precision, folder, Path(), peer=True)
    wgtorch.bundle(wgtorch.load(folder / "program"), folder / "site", demo=False, webnn=True)
    (x,) = np.load(folder / "inputs.npz").values()
    expected = np.load(folder / "expected.npy").ravel().tolist()
    case = {"type": x.dtype.name, "shape": x.shape, "x": x.ravel().tolist(), "expected": expected}
    (folder / "case.json").write_text(json.dumps(case))


def in_new_tab(browser: Browser, url: str, function: str, *arguments: object) -> dict:
    """It shares no cache with another."""
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(url)
        script = "async ([name, rest]) => (await import('/time_webnn.mjs'))[name](...rest)"
        return page.evaluate(script, [function, arguments])


def row(browser: Browser, url: str, name: str, precision: str) -> str:
    folder = f"/{name} {precision}/"
    starts = [
        {side: in_new_tab(browser, url, "firstResult", folder, side) for side in SIDES}
        for _ in range(STARTS)
    ]
    runs = in_new_tab(browser, url, "latencies", folder)
    errors = [max(each[side]["error"] for each in starts) for side in SIDES]
    if not errors[0] < MOST_ERROR[precision]:
        raise SystemExit(f"{name} in {precision} is wrong: its error is {errors[0]}")
    cells = [
        *(f"{min(runs[side]):.1f}" for side in SIDES),
        *(f"{min(each[side]['time'] for each in starts):.0f}" for side in SIDES),
        *(f"{error:.0e}" for error in errors),
    ]
    return f"| {' | '.join([name, precision, *cells])} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("node_modules", type=Path, help="the folder that has onnxruntime-web")
    parser.add_argument("names", nargs="*", default=NAMES, help="subjects of models.py")
    parser.add_argument("--precisions", nargs="+", default=list(MOST_ERROR), choices=MOST_ERROR)
    parser.add_argument("--keep", type=Path, help="a folder in which to keep and find the exports")
    options = parser.parse_args()
    subjects = [(name, precision) for name in options.names for precision in options.precisions]
    with tempfile.TemporaryDirectory() as scratch:
        root = options.keep or Path(scratch)
        for name, precision in subjects:
            prepare(name, precision, root / f"{name} {precision}")
        peer = options.node_modules / "onnxruntime-web/dist"
        for file in (*peer.glob("*.jsep.*"), peer / "ort.all.min.mjs"):
            shutil.copy(file, root)
        shutil.copy(Path(__file__).with_name("time_webnn.mjs"), root)
        (root / "index.html").write_text('<link rel="icon" href="data:,">')
        with Server(root, port=0) as server, sync_playwright() as playwright:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            path = os.environ["WGTORCH_WEBNN_BROWSER"]
            browser = playwright.chromium.launch(executable_path=path, args=FLAGS)
            print("| Model | | Latency, ms | Peer's | First result, ms | Peer's | Error | Peer's |")
            print("|---" * 8 + "|")
            for subject in subjects:
                print(row(browser, server.url, *subject), flush=True)
            server.shutdown()


if __name__ == "__main__":
    main()
