"""How time and memory grow with the input: each case at its usual size and at ten times that.

    python -m scripts.benchmarks.growth [CASE...]

Each measurement has a process of its own, and starts once the model is loaded. The models are
small and seeded, so that what is round them shows. The table is printed as Markdown. Peak memory is
the resident set's, which Windows does not report in this way.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import multiprocessing
import random
import resource
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import wgtorch
from scripts.benchmarks import growth_pictures as pictures
from scripts.benchmarks import growth_recordings as recordings

Work = Callable[[], str | None]
"""What is measured. It may give a remark for the table."""


@dataclass(frozen=True)
class Case:
    """`prepare(folder, size)` writes files. `load(folder, size)` opens them, in another process."""

    title: str
    usual: int
    unit: str
    prepare: Callable[[Path, int], None]
    load: Callable[[Path, int], Work]


_WORDS = [f"w{n}" for n in range(500)]


def text_models(folder: Path, size: int) -> None:
    """An embedder, which cuts a long text, and the same program with a task that refuses one."""
    if (folder / "embedder").exists():
        return
    import dataclasses

    import torch
    import transformers
    from sentence_transformers import SentenceTransformer

    torch.manual_seed(0)
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_WORDS]
    sizes = {"hidden_size": 64, "intermediate_size": 256, "max_position_embeddings": 128}
    config = transformers.BertConfig(
        vocab_size=len(tokens), num_hidden_layers=2, num_attention_heads=2, **sizes
    )
    transformers.BertModel(config).save_pretrained(source := str(folder / "bert"))
    transformers.BertTokenizer(vocab={t: n for n, t in enumerate(tokens)}).save_pretrained(source)
    SentenceTransformer(source, device="cpu").save(source, create_model_card=False)
    program = wgtorch.export(f"hf:{source}")
    program.save(folder / "embedder")
    task = {name: value for name, value in program.metadata["task"].items() if name != "truncate"}
    dataclasses.replace(program, metadata={"task": task}).save(folder / "refuser")


def _sentences(count: int, longest: int) -> list[str]:
    draw = random.Random(0)
    return [" ".join(draw.choices(_WORDS, k=draw.randint(3, longest))) for _ in range(count)]


def _warm(path: Path) -> wgtorch.Pipeline:
    pipeline = wgtorch.Pipeline(wgtorch.load(path))
    pipeline(_sentences(32, 40))
    return pipeline


def refusing_text(folder: Path, megabytes: int) -> Work:
    pipeline, text = _warm(folder / "refuser"), "w1 w23 w4 " * 10**5 * megabytes

    def work() -> str:
        try:
            pipeline(text)
        except wgtorch.WgtorchError:
            return "refused"
        raise AssertionError("the text was not refused")

    return work


def cutting_text(folder: Path, megabytes: int) -> Work:
    pipeline, text = _warm(folder / "embedder"), "w1 w23 w4 " * 10**5 * megabytes
    return lambda: f"{len(pipeline(text))} numbers"


def embeddings_command(folder: Path, count: int) -> Work:
    from wgtorch.cli import main

    _warm(folder / "embedder").close()
    words = ["run", str(folder / "embedder"), "-o", str(folder / "e.npy"), "--text"]
    words += _sentences(count, 8)

    def work() -> None:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            status = main(words)
        assert not status

    return work


def list_of_texts(folder: Path, count: int) -> Work:
    """By hand, the texts are sorted, tokenised 32 at a time with padding, and given to a Runner."""
    import tokenizers

    pipeline, texts = _warm(folder / "embedder"), _sentences(count, 40)
    tokenizer = tokenizers.Tokenizer.from_str(pipeline.program.metadata["task"]["tokenizer"])
    tokenizer.enable_padding()
    runner = wgtorch.Runner(pipeline.program)

    def by_hand() -> None:
        ordered = sorted(texts, key=len)
        for start in range(0, count, 32):
            batch = tokenizer.encode_batch(ordered[start : start + 32])
            runner.run(
                np.array([e.ids for e in batch]), np.array([e.attention_mask for e in batch])
            )

    return against(by_hand, lambda: pipeline(texts))


def list_of_pictures(folder: Path, count: int) -> Work:
    return against(*pictures.both_ways(folder, count))


def against(by_hand: Callable[[], object], ours: Callable[[], object]) -> Work:
    """Ours, with its best CPU time of three as a multiple of that of batches made by hand."""

    def once(function: Callable[[], object]) -> float:
        start = time.process_time()
        function()
        return time.process_time() - start

    theirs, mine = np.min([(once(by_hand), once(ours)) for _ in range(3)], axis=0)

    def work() -> str:
        ours()
        return f"{mine / theirs:.2f} times the time of batches made by hand"

    return work


CASES = {
    "refusal": Case("Refusing a text", 10, "MB", text_models, refusing_text),
    "cut": Case("Embedding the start of a text", 10, "MB", text_models, cutting_text),
    "embeddings": Case("`run --text`, embeddings", 5000, "texts", text_models, embeddings_command),
    "texts": Case("A list in `Pipeline`", 100, "texts", text_models, list_of_texts),
    "recording": Case(
        "Whisper on 48 kHz stereo", 6, "minutes", recordings.recording, recordings.transcribing
    ),
    "pictures": Case("A list in `Pipeline`", 32, "pictures", pictures.models, list_of_pictures),
    **{
        name: Case(
            f"`run -o`, {name}", 10, "megapixels", pictures.photograph, pictures.drawing(name)
        )
        for name in ("boxes", "mask", "depth")
    },
}


def _peak_megabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e6 if sys.platform == "darwin" else 1e3)


def _measured(case: Case, folder: Path, size: int) -> str:
    warnings.simplefilter("ignore")
    work = case.load(folder, size)
    before, start, cpu = _peak_megabytes(), time.perf_counter(), time.process_time()
    remark = work() or ""
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    peak = _peak_megabytes()
    return f"{seconds:.3f} | {cpu:.3f} | {peak:,.0f} | {peak - before:,.0f} | {remark}"


def _apart(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    names = parser.parse_args().names or list(CASES)
    print("| Case | Size | Seconds | CPU seconds | Peak MB | MB above the loaded model | |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for case in map(CASES.__getitem__, names):
            for size in (case.usual, 10 * case.usual):
                _apart(case.prepare, Path(folder), size)
                figures = _apart(_measured, case, Path(folder), size)
                print(f"| {case.title} | {size:,} {case.unit} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
