"""Generating tokens and text from a program that `export_generator` made."""

from wgtorch.tasks.generation.decoding import Outcome
from wgtorch.tasks.generation.generator import Generator
from wgtorch.tasks.generation.reply import Logprob, Reply

__all__ = ["Generator", "Logprob", "Outcome", "Reply"]
