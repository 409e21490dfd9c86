"""Decompositions of our own, for calls that have no kernel and none of torch's that will do."""

from wgtorch.exporter.rewrite.rules import detection, matrices, selection, signals, special
from wgtorch.exporter.rewrite.rules.table import RULES

__all__ = ["RULES", "detection", "matrices", "selection", "signals", "special"]
