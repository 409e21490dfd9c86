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
    from wgtorch.exporter.custom_ops.nms import nms
    from wgtorch.exporter.custom_ops.seeded import rand, randn
    from wgtorch.exporter.generation.exporting import export_generator
    from wgtorch.precision.float16 import to_float16
    from wgtorch.precision.quantization import quantize
    from wgtorch.program.builder import Builder
    from wgtorch.program.loading import load
    from wgtorch.program.model import Program
    from wgtorch.program.networks import Model
    from wgtorch.runtime.gpu.device import open_device
    from wgtorch.runtime.gpu.resident import GpuTensor
    from wgtorch.runtime.gpu.runner import Runner
    from wgtorch.tasks.generation.generator import Generator
    from wgtorch.tasks.generation.reply import Reply
    from wgtorch.tasks.inputs.images import load_image
    from wgtorch.tasks.pipeline import Pipeline
    from wgtorch.verification.checks.verify import verify
    from wgtorch.verification.recorded import record_references
    from wgtorch.verification.report import Report
    from wgtorch.verification.testing import assert_verifies
    from wgtorch.verification.tolerance import Tolerance
    from wgtorch.web.bundle import bundle

__all__ = [
    "Builder",
    "Generator",
    "GpuTensor",
    "Model",
    "Pipeline",
    "Program",
    "Reply",
    "Report",
    "Runner",
    "SoftwareAdapterWarning",
    "Tolerance",
    "WgtorchError",
    "assert_verifies",
    "bundle",
    "export",
    "export_generator",
    "load",
    "load_image",
    "nms",
    "open_device",
    "quantize",
    "rand",
    "randn",
    "record_references",
    "to_float16",
    "verify",
]

_HOMES = {
    "Builder": "wgtorch.program.builder",
    "Generator": "wgtorch.tasks.generation.generator",
    "GpuTensor": "wgtorch.runtime.gpu.resident",
    "Model": "wgtorch.program.networks",
    "Pipeline": "wgtorch.tasks.pipeline",
    "Program": "wgtorch.program.model",
    "Reply": "wgtorch.tasks.generation.reply",
    "Report": "wgtorch.verification.report",
    "Runner": "wgtorch.runtime.gpu.runner",
    "Tolerance": "wgtorch.verification.tolerance",
    "assert_verifies": "wgtorch.verification.testing",
    "bundle": "wgtorch.web.bundle",
    "export": "wgtorch.exporter",
    "export_generator": "wgtorch.exporter.generation.exporting",
    "load": "wgtorch.program.loading",
    "load_image": "wgtorch.tasks.inputs.images",
    "nms": "wgtorch.exporter.custom_ops.nms",
    "open_device": "wgtorch.runtime.gpu.device",
    "quantize": "wgtorch.precision.quantization",
    "rand": "wgtorch.exporter.custom_ops.seeded",
    "randn": "wgtorch.exporter.custom_ops.seeded",
    "record_references": "wgtorch.verification.recorded",
    "to_float16": "wgtorch.precision.float16",
    "verify": "wgtorch.verification.checks.verify",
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
