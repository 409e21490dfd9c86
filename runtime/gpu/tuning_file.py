"""The kernel choices that `wgtorch tune` has saved: one JSON file for each adapter and driver."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

from wgtorch import cache
from wgtorch.errors import WgtorchError, require
from wgtorch.runtime.gpu.device import AdapterInfo
from wgtorch.writing import write_file

VERSION = 1


def path(adapter: AdapterInfo) -> Path:
    library = [adapter.library] * (adapter.library != "wgpu")
    identity = json.dumps([adapter.name, adapter.driver, adapter.backend, *library]).encode()
    return cache.folder() / f"tuning-{hashlib.sha256(identity).hexdigest()[:16]}.json"


def load(adapter: AdapterInfo) -> dict[str, str]:
    """Candidate names by tuning key. One that no longer fits its key leaves the default."""
    file, advice = path(adapter), "Delete it, and run `wgtorch tune` again."
    if not os.path.exists(file):  # Nor is there one in a cache folder that cannot be entered.
        return {}
    try:
        document = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise WgtorchError(f"{file}: cannot read the tuning file ({error}). {advice}") from None
    known = isinstance(document, dict) and document.get("version") == VERSION
    choices = document.get("choices") if known else None
    valid = isinstance(choices, dict) and all(isinstance(c, str) for c in choices.values())
    require(valid, f"{file} is not a version {VERSION} tuning file. {advice}")
    return dict(choices or {})


def update(adapter: AdapterInfo, choices: Mapping[str, str]) -> Path:
    """Add choices to those already saved."""
    file = path(adapter)
    document = {
        "version": VERSION,
        "adapter": adapter.name,
        "driver": adapter.driver,
        "choices": {**load(adapter), **choices},
    }
    write_file(file, json.dumps(document, indent=1, sort_keys=True).encode())
    return file
