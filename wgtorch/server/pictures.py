"""A request's pictures. They come within it, so a client can name no file and no host."""

from __future__ import annotations

import base64
import binascii
import io
from typing import Any

from wgtorch.errors import WgtorchError, require
from wgtorch.program.messages import located
from wgtorch.tasks.inputs.image_files import opened

MOST_PIXELS = 2**27
"""Of a request's pictures together. A few kilobytes of PNG can hold as many."""


def with_pictures(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """OpenAI's `image_url` parts, as a `Generator` takes pictures. Only their headers are read."""
    pixels = 0

    def taken(part: Any) -> Any:
        nonlocal pixels
        kind = part.get("type", "text") if isinstance(part, dict) else None
        require(kind in ("text", "image_url"), "a part's type must be text or image_url")
        if kind == "text":
            return part
        given = part.get("image_url")
        file = _file_in(given.get("url") if isinstance(given, dict) else given)
        with opened(file) as header:
            pixels += header.width * header.height
        problem = f"the pictures have over {MOST_PIXELS:,} pixels together: send smaller ones"
        require(pixels <= MOST_PIXELS, problem)
        return {"type": "image", "image": file}

    changed = []
    for number, message in enumerate(messages):
        parts = message.get("content")
        with located(f"message {number}"):
            own = {"content": [*map(taken, parts)]} if isinstance(parts, list) else {}
        changed.append(message | own)
    return changed


def _file_in(url: Any) -> Any:
    head, _, data = url.partition(",") if isinstance(url, str) else ("", "", "")
    require(
        head.lower().startswith("data:") and head.lower().endswith(";base64"),
        "no URL is fetched: send the picture itself, as data:image/jpeg;base64,...",
    )
    try:
        return io.BytesIO(base64.b64decode(data))
    except (binascii.Error, ValueError) as error:
        raise WgtorchError(f"the picture is not in base64: {error}") from None
