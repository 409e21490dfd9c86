"""Each measure has a new process, and one that fails leaves a gap in the table."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
_CACHES = ("__GL_SHADER_DISK_CACHE_PATH", "MESA_SHADER_CACHE_DIR", "WGTORCH_CACHE")


def apart(function: Callable[..., Any], *arguments: Any, cache: Path | None = None) -> Any:
    """`cache` holds the driver's shaders and our Plans. An empty one is a new user's."""
    variables = {}
    if cache:
        cache.mkdir(parents=True, exist_ok=True)
        variables = dict.fromkeys(_CACHES, str(cache))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _set, (variables,)) as pool:
        try:
            return pool.submit(function, *arguments).result() or {}
        except Exception as error:
            return {"failure": f"{type(error).__name__}: {str(error)[-600:]}"}


def _set(variables: Mapping[str, str]) -> None:
    os.environ.update(variables)
