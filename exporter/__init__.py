"""From PyTorch and ExecuTorch models to programs. torch is imported here."""

from wgtorch.exporter.pipeline import export

__all__ = ["export"]
