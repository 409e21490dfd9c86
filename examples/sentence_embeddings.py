"""Rank sentences by meaning with MiniLM on WebGPU, pooling included.

python examples/sentence_embeddings.py "How do I keep bread fresh?"
"""

import sys

import torch
import torch.nn.functional as F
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


query = sys.argv[1] if sys.argv[1:] else "How do I keep bread fresh?"
# A program's shapes are fixed, so every text is padded or cut to one length.
batch = AutoTokenizer.from_pretrained(NAME)(
    [query, *SENTENCES], padding="max_length", max_length=32, truncation=True, return_tensors="pt"
)
inputs = batch.input_ids, batch.attention_mask

with wgtorch.Runner(wgtorch.export(Embedder().eval(), inputs)) as runner:
    vectors = runner(*inputs)
for score, sentence in sorted(zip(vectors[1:] @ vectors[0], SENTENCES, strict=True), reverse=True):
    print(f"{score:5.2f}  {sentence}")
