"""Times one exported language model on one runtime, in ms and in tokens a second."""

from __future__ import annotations

import json
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import wgtorch
from scripts.benchmarks.generation_models import expected_of
from scripts.benchmarks.report import BACKENDS, by_kernel
from scripts.benchmarks.runners import Figures
from wgtorch import Generator
from wgtorch.runtime.gpu.profiling import profile_step, warm_up

Start = Callable[[NDArray[Any], int], Iterator[Any]]
"""From prompts and a count of new tokens, to something that yields once for each of them."""
BATCH, LIKELIEST = 8, 20
REPLIES, ENOUGH_SECONDS = 5, 0.8
_PERSON = {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
_SCHEMA = {"type": "array", "items": _PERSON | {"required": ["name", "age"]}, "minItems": 50}


@dataclass(frozen=True)
class Subject:
    """A model in one form, and what is measured on it. A `tiny` one is a rehearsal."""

    name: str
    weights: str = "int4"
    prompts: tuple[int, ...] = (128, 1024)
    extras: tuple[str, ...] = ()
    """Any of `peer`, `player`, `batch`, `schema`, `cost`, `profile` and `default limits`."""
    tiny: bool = False

    @property
    def context(self) -> int:
        return self.scaled(max(self.prompts)) + (16 if self.tiny else 768)

    def scaled(self, tokens: int) -> int:
        return max(tokens // 256, 4) if self.tiny else tokens

    def folder(self, root: Path, side: str) -> Path:
        return root / self.name / f"{self.weights}-{side}"


def _timed(subject: Subject, start: Start, length: int, rows: int = 1) -> Figures:
    """No two prompts are alike, so that nothing is found in a cache. The first is not counted."""
    random, firsts, rates = np.random.default_rng([length, rows]), list[float](), []
    count, end = 8 if subject.tiny else 64, time.perf_counter() + ENOUGH_SECONDS
    while len(firsts) < 2 or (len(firsts) <= REPLIES and time.perf_counter() < end):
        tokens = start(random.integers(3, 500, (rows, subject.scaled(length)), np.int32), count)
        began = time.perf_counter()
        times = [time.perf_counter() for _ in tokens]
        firsts.append(1e3 * (times[0] - began))
        # In a batch, the last to start has the others for company until its last few tokens.
        rates.append(rows * (count - 5) / (times[-3] - times[2]))
    return {"first": statistics.median(firsts[1:]), "rate": statistics.median(rates[1:])}


def _measure(subject: Subject, folder: Path, start: Start, began: float, whole: bool) -> Figures:
    random = np.random.default_rng(0)

    def reply(count: int) -> object:
        return list(start(random.integers(3, 500, (1, subject.scaled(128)), np.int32), count))

    reply(1)
    figures: Figures = {"load": 1e3 * (time.perf_counter() - began)}
    figures["MB"] = sum(file.stat().st_size for file in folder.iterdir()) / 1e6
    if whole:
        warm_up(lambda: reply(8))
        figures |= {str(length): _timed(subject, start, length) for length in subject.prompts}
    return figures


def _error(folder: Path, likeliest: Callable[[Any], tuple[Sequence[int], Any]]) -> float:
    """The root mean square by which the likeliest first tokens' log-probabilities miss torch's."""
    misses = []
    for prompt, expected in zip(*expected_of(folder.parent), strict=True):
        ids, logprobs = likeliest(prompt)
        misses.append(expected[ids] - logprobs)
    return float(np.sqrt(np.mean(np.square(misses))))


def _starter(generator: Any, **settings: Any) -> Start:
    def start(prompts: NDArray[Any], count: int) -> Iterator[Any]:
        counts = {"min_new_tokens": count, "max_new_tokens": count}
        *others, last = (generator.generate(ids, **counts, **settings) for ids in prompts)
        yield from last
        for other in others:
            list(other)

    return start


def _device(subject: Subject, side: str) -> Any:
    return wgtorch.open_device(strict="default limits" in subject.extras, backend=BACKENDS[side])


def ours(subject: Subject, root: Path, side: str, whole: bool) -> Figures:
    """Unless `whole`, only the load is timed."""
    folder, began = subject.folder(root, "ours"), time.perf_counter()
    device, program = _device(subject, side), wgtorch.load(folder)
    with Generator(program, device, context=subject.context) as generator:

        def likeliest(prompt: Any) -> tuple[Sequence[int], Any]:
            (first,) = generator.generate(prompt, max_new_tokens=1, logprobs=LIKELIEST).logprobs
            return [each.token for each in first.top], [each.logprob for each in first.top]

        figures = _measure(subject, folder, _starter(generator), began, whole)
        if not whole:
            return figures
        figures["error"] = _error(folder, likeliest)
        figures["entries"] = sorted({p.shape[0] for p in generator._decoder.stepper.plan.state})
        if "schema" in subject.extras:
            figures["schema"] = _timed(subject, _starter(generator, schema=_SCHEMA), 128)
    if "batch" in subject.extras:
        with Generator(program, device, context=subject.context, batch=BATCH) as generator:
            figures["batch"] = _timed(subject, _starter(generator), 128, BATCH)
    return figures | {"adapter": f"{device.name}, {device.info.driver}"}


def profiles(subject: Subject, root: Path, side: str) -> Figures:
    """The GPU's time by kernel, in µs. Prefill is a chunk in the middle of the longest prompt."""
    program, device = wgtorch.load(subject.folder(root, "ours")), _device(subject, side)
    middle = subject.scaled(max(subject.prompts) // 2 - 256)
    steps = {"decode": {}, "prefill": {"tokens": subject.scaled(512), "past": middle}}
    if "batch" in subject.extras:
        steps["batch"] = {"rows": BATCH}
    return {
        name: by_kernel(map(vars, profile_step(program, device, **step)))
        for name, step in steps.items()
    }


def peer(subject: Subject, root: Path, whole: bool) -> Figures:
    import onnxruntime_ep_webgpu as provider
    import onnxruntime_genai as genai

    genai.register_execution_provider_library(provider.get_ep_name(), provider.get_library_path())
    folder, began = subject.folder(root, "peer"), time.perf_counter()
    model = genai.Model(str(folder))

    def opened(length: int) -> Any:
        settings = genai.GeneratorParams(model)
        settings.set_search_options(min_length=length, max_length=length, do_sample=False)
        return genai.Generator(model, settings)

    def tokens(generator: Any, ids: Any, count: int) -> Iterator[Any]:
        generator.append_tokens(ids)
        for _ in range(count):
            generator.generate_next_token()
            yield generator.get_next_tokens()

    def start(prompts: NDArray[Any], count: int) -> Iterator[Any]:
        return tokens(opened(prompts.size + count + 1), prompts[0], count)

    def likeliest(prompt: Any) -> tuple[Sequence[int], Any]:
        generator = opened(prompt.size + 2)
        generator.append_tokens(prompt)
        logits = generator.get_logits()[0, -1].astype(np.float64)
        ids = np.argsort(-logits)[:LIKELIEST].tolist()
        return ids, logits[ids] - np.logaddexp.reduce(logits)

    figures = _measure(subject, folder, start, began, whole)
    return figures | ({"error": _error(folder, likeliest)} if whole else {})


def player(subject: Subject, root: Path, node_modules: Path) -> Figures:
    command = ["node", str(Path(__file__).with_name("time_generation.mjs")), str(node_modules)]
    command += [str(subject.folder(root, "site")), f"--prompts={subject.scaled(128)}"]
    command += [f"--tokens={8 if subject.tiny else 64}", f"--repeats={3 * REPLIES}"]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    (timed,) = json.loads(printed.splitlines()[-1])["prompts"]
    return {"128": {"first": timed["first_token_ms"], "rate": timed["tokens_per_second"]}}
