"""Generating tokens and text from a program that `export_generator` made."""

from wgtorch.tasks.generation.decoding import Outcome
from wgtorch.tasks.generation.generator import Generator

__all__ = ["Generator", "Outcome"]
