"""Carries values between Python and JavaScript, and compares what the two make of them."""

import base64
import dataclasses
import io

import numpy as np
import pytest
from PIL import Image

from wgtorch.web.store import in_camel_case

# The other side of `sent`, and of `plain`.
CONVERSIONS = """
    const revived = (value) => {
        if (Array.isArray(value)) return value.map(revived);
        if (value?.file) {
            return new Blob([Uint8Array.from(atob(value.file), (each) => each.charCodeAt(0))]);
        }
        if (value?.typed) return Object.assign(globalThis[value.typed].from(value.data), value.has);
        if (!value || typeof value !== "object") return value;
        return Object.fromEntries(Object.entries(value).map(([k, v]) => [k, revived(v)]));
    };
    const plain = (value) => {
        if (!value || typeof value !== "object") return value;
        if (Symbol.iterator in value) return Array.from(value, plain);
        if (value.colorSpace) return { width: value.width, pixels: [...value.data] };
        return Object.fromEntries(Object.entries(value).map(([k, v]) => [k, plain(v)]));
    };
"""


def sent(value):
    """A picture or bytes become a Blob, `(samples, rate)` an object, and an array a typed one."""
    match value:
        case Image.Image():
            value.save(file := io.BytesIO(), "PNG")
            return sent(file.getvalue())
        case bytes():
            return {"file": base64.b64encode(value).decode()}
        case tuple((np.ndarray() as samples, int(rate))):
            return {"samples": sent(samples), "rate": rate}
        case np.ndarray():
            typed = "Float32Array" if value.dtype.kind == "f" else "Int32Array"
            return {"typed": typed, "data": value.ravel().tolist(), "has": {"shape": value.shape}}
        case range():
            return {"min": value[0], "max": value[-1], "step": value.step}
    return _inside(value, sent)


def plain(value):
    """A Python answer, as JavaScript's arrives here."""
    match value:
        case Image.Image():
            pixels = np.asarray(value.convert("RGBA")).ravel().tolist()
            return {"width": value.width, "pixels": pixels}
        case np.ndarray() if value.dtype == bool:
            return plain(value.astype(int))
        case np.ndarray() | np.generic():
            return value.ravel().tolist() if value.ndim else value.item()
    return _inside(value, plain)


def _inside(value, convert):
    if dataclasses.is_dataclass(value):
        value = vars(value)
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {name: convert(each) for name, each in in_camel_case(value).items()}
    listed = hasattr(value, "__iter__") and not isinstance(value, str)
    return [convert(each) for each in value] if listed else value


def near(value, tolerance):
    """Equal to whatever has this structure, with every number within the tolerance."""
    if isinstance(value, dict):
        return {name: near(each, tolerance) for name, each in value.items()}
    if isinstance(value, list) and not all(type(each) in (int, float) for each in value):
        return [near(each, tolerance) for each in value]
    return pytest.approx(value, abs=tolerance) if type(value) in (int, float, list) else value
