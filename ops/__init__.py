"""Operators: signatures, shape rules and kernels. Imports neither torch nor wgpu.

Importing this package registers every operator in its modules.
"""

import importlib
import pkgutil

from wgtorch.ops.core.graph import Graph, Kernel, each
from wgtorch.ops.core.registry import BUILT_IN, OPERATORS, operator
from wgtorch.ops.core.value import Value

__all__ = ["Graph", "Kernel", "Value", "each", "operator"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
BUILT_IN.update(OPERATORS)
