"""Compare generation with ONNX Runtime GenAI's WebGPU provider, in one run on one card.

    pip install ".[benchmark]"
    python -m scripts.benchmarks.generation -o results

writes results/generation.json and prints a table. docs/performance.md explains the measures.
With --targets it measures hybrids, batches, schemas and long contexts: see generation_targets.py.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import wgtorch
from scripts.benchmarks.generation_models import model_of
from wgtorch.runtime.gpu.profiling import warm_up

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
MODELS = ("SmolLM2-135M", "Llama-3.2-1B")
WEIGHTS = ("int4", "fp16")
CONTEXT, NEW_TOKENS, REPEATS = 2304, 64, 3
WARM_UP_SECONDS = 1.5
PROMPTS = (100, 128, 1024, 2000)
Figures = dict[str, float]


def export_ours(name: str, weights: str, folder: Path) -> None:
    import torch

    torch.set_num_threads(4)
    model, started = model_of(name), time.perf_counter()
    quantize = None if weights == "fp16" else weights
    wgtorch.export_generator(model, context=CONTEXT, precision="fp16", quantize=quantize).save(
        folder
    )
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    memory = peak / sum(weight.nbytes for weight in model.parameters())
    taken = time.perf_counter() - started
    print(f"Exported {name} {weights} in {taken:.0f} s, in {memory:.2f} times its fp32 weights")


def export_peer(name: str, weights: str, folder: Path) -> None:
    import tokenizers
    import transformers

    with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as cache:
        model_of(name).half().save_pretrained(source)
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, []))
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(source)
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "webgpu"]
        command += ["-i", source, "-c", cache, "-o", str(folder), "-p", weights, "--extra_options"]
        command += ["enable_webgpu_graph=true", "prune_lm_head=true", "hf_token=false"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def _timed(folder: Path, start: Callable[[Any], Iterator[Any]]) -> Figures:
    """No two prompts are alike, so that nothing is found in a cache."""
    random = np.random.default_rng(0)
    figures = {"MB": sum(file.stat().st_size for file in folder.iterdir()) / 1e6}
    warm_up(lambda: list(start(random.integers(3, 40_000, PROMPTS[0], np.int32))), WARM_UP_SECONDS)
    for length in PROMPTS:
        firsts, rates = [], []
        for _ in range(1 + REPEATS):
            tokens = start(random.integers(3, 40_000, length, np.int32))
            began, times = time.perf_counter(), []
            for _ in tokens:
                times.append(time.perf_counter())
            firsts.append(1e3 * (times[0] - began))
            rates.append((len(times) - 4) / (times[-1] - times[3]))
        figures[f"first {length}"] = statistics.median(firsts[1:])
        figures[f"rate {length}"] = statistics.median(rates[1:])
    return figures


def time_ours(folder: Path) -> Figures:
    with wgtorch.Generator(wgtorch.load(folder)) as generator:
        counts = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        return _timed(folder, lambda ids: generator.generate(ids, **counts))


def time_peer(folder: Path) -> Figures:
    import onnxruntime_ep_webgpu as provider
    import onnxruntime_genai as genai

    genai.register_execution_provider_library(provider.get_ep_name(), provider.get_library_path())
    model = genai.Model(str(folder))

    def tokens(generator: Any, ids: Any) -> Iterator[Any]:
        generator.append_tokens(ids)
        for _ in range(NEW_TOKENS):
            generator.generate_next_token()
            yield generator.get_next_tokens()

    def start(ids: Any) -> Iterator[Any]:
        settings, length = genai.GeneratorParams(model), len(ids) + NEW_TOKENS + 1
        settings.set_search_options(min_length=length, max_length=length, do_sample=False)
        return tokens(genai.Generator(model, settings), ids)

    return _timed(folder, start)


def site_of(folder: Path) -> Path:
    if not (site := folder.with_name(f"{folder.name}-site")).exists():
        wgtorch.bundle(wgtorch.load(folder), site, demo=False)
    return site


def time_player(site: Path, node_modules: Path) -> Figures:
    command = ["node", str(Path(__file__).with_name("time_generation.mjs")), str(node_modules)]
    command += [str(site), "--prompts=128", f"--tokens={NEW_TOKENS}", f"--repeats={5 * REPEATS}"]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    (timed,) = json.loads(printed.splitlines()[-1])["prompts"]
    return {"first 128": timed["first_token_ms"], "rate 128": timed["tokens_per_second"]}


def table(results: dict[str, dict[str, Figures]]) -> str:
    lines = [
        "| Model | MB | Tokens a second | | First token after 128, ms | After 1,024 | "
        "Rate at 2,000 over at 100 | generate.js |",
        "|---" * 8 + "|",
    ]
    for name, sides in results.items():
        ours, peer = sides["ours"], sides["peer"]
        pairs = [f"{ours[key]:.0f} / {peer[key]:.0f}" for key in ("MB", "rate 128")]
        pairs += [f"{ours['rate 128'] / peer['rate 128']:.1f}x"]
        pairs += [f"{ours[key]:.1f} / {peer[key]:.1f}" for key in ("first 128", "first 1024")]
        kept = " / ".join(f"{side['rate 2000'] / side['rate 100']:.0%}" for side in (ours, peer))
        rate = sides.get("player", {}).get("rate 128")
        played = f"{rate:.0f} ({rate / ours['rate 128']:.0%})" if rate else "-"
        lines.append(f"| {name} | {' | '.join(pairs)} | {kept} | {played} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("-o", "--output", type=Path, required=True, help="for models and results")
    parser.add_argument("--export-only", action="store_true", help="time nothing")
    parser.add_argument("--player", type=Path, metavar="NODE_MODULES", help="time generate.js too")
    parser.add_argument("--targets", nargs="*", metavar="PART", help="models, peer or families")
    parser.add_argument("--tiny", action="store_true", help="rehearse --targets at tiny sizes")
    options = parser.parse_args()
    if options.targets is not None:
        from scripts.benchmarks import generation_targets

        generation_targets.main(options.output, tiny=options.tiny, only=options.targets)
        return
    subjects = [(name, weights) for name in MODELS for weights in WEIGHTS]
    sides = {"ours": (export_ours, time_ours), "peer": (export_peer, time_peer)}
    spawn = multiprocessing.get_context("spawn")

    def folder(side: str, *subject: str) -> Path:
        return Path(options.output, "-".join((*subject, side)))

    with ProcessPoolExecutor(os.cpu_count(), spawn, max_tasks_per_child=1) as pool:
        jobs = [
            pool.submit(export, *subject, folder(side, *subject))
            for subject in subjects
            for side, (export, _) in sides.items()
            if not folder(side, *subject).exists()
        ]
        for job in jobs:
            job.result()
        played = [subject for subject in subjects if options.player and "int4" in subject]
        sites = dict(
            zip(played, pool.map(site_of, [folder("ours", *s) for s in played]), strict=True)
        )
    if options.export_only:
        return
    results: dict[str, dict[str, Figures]] = {}
    for subject in subjects:
        figures = results[" ".join(subject)] = {}
        for side, (_, measure) in sides.items():
            with ProcessPoolExecutor(1, spawn) as pool:
                figures[side] = pool.submit(measure, folder(side, *subject)).result()
        if subject in sites:
            figures["player"] = time_player(sites[subject], options.player)
        (options.output / "generation.json").write_text(json.dumps(results))
    print(table(results))


if __name__ == "__main__":
    main()
