"""Export PyTorch models to WebGPU, run them, and verify every layer.

Names are imported on first use, so that running a program never imports torch, and reading one
never starts a GPU driver.
"""

import importlib
from typing import TYPE_CHECKING, Any, NoReturn

from wgtorch.errors import SoftwareAdapterWarning, WgtorchError
from wgtorch.extras import explain_missing

if TYPE_CHECKING:
    from wgtorch.exporter import export
    from wgtorch.numerics.precision import to_float16
    from wgtorch.numerics.references import record_references
    from wgtorch.numerics.report import Report
    from wgtorch.numerics.testing import assert_verifies
    from wgtorch.numerics.tolerance import Tolerance
    from wgtorch.numerics.verification import verify
    from wgtorch.program.builder import Builder
    from wgtorch.program.images import load_image
    from wgtorch.program.model import Program
    from wgtorch.program.storage import load
    from wgtorch.runtime.device import open_device
    from wgtorch.runtime.resident import GpuTensor
    from wgtorch.runtime.runner import Runner
    from wgtorch.web.bundle import bundle

__all__ = [
    "Builder",
    "GpuTensor",
    "Program",
    "Report",
    "Runner",
    "SoftwareAdapterWarning",
    "Tolerance",
    "WgtorchError",
    "assert_verifies",
    "bundle",
    "export",
    "load",
    "load_image",
    "open_device",
    "record_references",
    "to_float16",
    "verify",
]

_HOMES = {
    "Builder": "wgtorch.program.builder",
    "GpuTensor": "wgtorch.runtime.resident",
    "Program": "wgtorch.program.model",
    "Report": "wgtorch.numerics.report",
    "Runner": "wgtorch.runtime.runner",
    "Tolerance": "wgtorch.numerics.tolerance",
    "assert_verifies": "wgtorch.numerics.testing",
    "bundle": "wgtorch.web.bundle",
    "export": "wgtorch.exporter",
    "load": "wgtorch.program.storage",
    "load_image": "wgtorch.program.images",
    "open_device": "wgtorch.runtime.device",
    "record_references": "wgtorch.numerics.references",
    "to_float16": "wgtorch.numerics.precision",
    "verify": "wgtorch.numerics.verification",
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # A module's __getattr__ would make type checkers accept any misspelling.

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("wgtorch")
        if name not in _HOMES:
            raise AttributeError(f"module 'wgtorch' has no attribute {name!r}")
        try:
            return getattr(importlib.import_module(_HOMES[name]), name)
        except ModuleNotFoundError as error:
            if (advice := explain_missing(error)) is None:
                raise

        # Complain on the call, so that help() and `import *` work in a plain installation.
        def unavailable(*args: Any, **kwargs: Any) -> NoReturn:
            raise advice

        return unavailable
