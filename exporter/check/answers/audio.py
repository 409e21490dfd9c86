"""Awkward recordings, and the answers that the model's own library gives for them."""

from __future__ import annotations

from wgtorch.exporter.check.answers.reference import Reference


class AudioReference(Reference):
    pass
