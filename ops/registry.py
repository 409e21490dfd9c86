"""The table of operators, by name."""

from wgtorch.ops.core.registry import OPERATORS

__all__ = ["OPERATORS"]
