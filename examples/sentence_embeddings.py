"""Rank sentences by meaning with MiniLM on WebGPU, pooling included.

python examples/sentence_embeddings.py "How do I keep bread fresh?"
"""

import sys

import torch
import torch.nn.functional as F
from torch.export import Dim
from transformers import AutoModel, AutoTokenizer

import wgtorch

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "Store a loaf in a paper bag at room temperature.",
    "The train to the coast leaves every hour.",
    "Compute shaders run on the graphics card.",
]


class Embedder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = AutoModel.from_pretrained(NAME)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        tokens = self.encoder(input_ids, attention_mask).last_hidden_state
        return F.normalize((tokens * attention_mask[..., None]).sum(1))


tokenizer = AutoTokenizer.from_pretrained(NAME)


def tokens(texts: list[str]) -> tuple[torch.Tensor, torch.Tensor]:
    batch = tokenizer(texts, padding=True, truncation=True, max_length=512, return_tensors="pt")
    return batch.input_ids, batch.attention_mask


# One program takes any batch and length in these ranges, and does only the work that they need.
axes = {0: Dim("batch", min=1, max=32), 1: Dim("length", min=1, max=512)}
program = wgtorch.export(Embedder().eval(), tokens(SENTENCES), dynamic_shapes=(axes, axes))

query = sys.argv[1] if sys.argv[1:] else "How do I keep bread fresh?"
with wgtorch.Runner(program) as runner:
    scores = runner(*tokens(SENTENCES)) @ runner(*tokens([query]))[0]
for score, sentence in sorted(zip(scores, SENTENCES, strict=True), reverse=True):
    print(f"{score:5.2f}  {sentence}")
