"""Awkward pictures, and the answers that the model's own library gives for them."""

from __future__ import annotations

from wgtorch.exporter.check.answers.reference import Reference


class PictureReference(Reference):
    keys = ("task", "image")
