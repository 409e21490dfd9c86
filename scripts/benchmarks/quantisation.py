"""What quantising costs a language model: KL divergence from fp32, in torch, on held-out text.

    python -m scripts.benchmarks.quantisation [--model NAME] [--text FILE]

The test text is by default the GPL, version 3. Calibration uses Python's own help topics.
"""

from __future__ import annotations

import argparse
import pydoc_data.topics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

import wgtorch
from wgtorch.precision.simulation import run
from wgtorch.reference.flow import Flow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path("/usr/share/common-licenses/GPL-3")
LENGTH, TESTS, CALIBRATIONS = 256, 4, 16


@dataclass(frozen=True)
class Loss:
    weights: str
    divergence: float
    same_top: float
    megabytes: float
    seconds: float


class Logits(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor) -> Any:
        return self.model(ids, use_cache=False).logits


def measure(name: str = MODEL, text: Path = TEXT) -> Iterator[Loss]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()

    def passages(text: str, count: int) -> list[torch.Tensor]:
        ids = tokenizer(" ".join(text.split()), verbose=False).input_ids[: count * LENGTH]
        return list(torch.tensor(ids).view(count, 1, LENGTH))

    tests = passages(text.read_text("utf-8"), TESTS)
    topics = " ".join(topic[:900] for topic in pydoc_data.topics.topics.values())
    calibration = passages(topics, CALIBRATIONS)
    with torch.no_grad():
        wanted = torch.cat([Logits(model)(ids) for ids in tests]).log_softmax(-1)
    program = wgtorch.export(Logits(model), (calibration[0],), check=False)

    for scheme, samples in (("int8", None), ("int4", None), ("int4", calibration)):
        start = time.process_time()
        flow = Flow(wgtorch.quantize(program, scheme, samples))
        seconds = time.process_time() - start
        logits = [run(flow, [ids.numpy()], lambda index, tensor: tensor)[0] for ids in tests]
        got = torch.cat(logits).log_softmax(-1)
        yield Loss(
            scheme + ", calibrated" * bool(samples),
            divergence=float((wanted.exp() * (wanted - got)).sum(-1).mean()),
            same_top=float((got.argmax(-1) == wanted.argmax(-1)).float().mean()),
            megabytes=sum(array.nbytes for array in flow.constants.values()) / 1e6,
            seconds=seconds,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--text", type=Path, default=TEXT)
    options = parser.parse_args()
    print("| Weights | KL from fp32 | Same top token | MB | CPU seconds |\n|---|---|---|---|---|")
    for loss in measure(options.model, options.text):
        figures = f"{loss.divergence:.4f} | {loss.same_top:.1%} | {loss.megabytes:.1f}"
        print(f"| {loss.weights} | {figures} | {loss.seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
