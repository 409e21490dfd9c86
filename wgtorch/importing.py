"""Imports the Python file or module that a command line names."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from types import ModuleType
from typing import cast

from wgtorch.environment import readable, user_path, utf8_name
from wgtorch.errors import call_foreign, require


def import_code(where: str) -> ModuleType:
    """`file.py` or `package.module`. Like any import, it runs only once."""
    if not where.endswith(".py"):
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        return cast(ModuleType, call_foreign(importlib.import_module, where))
    require(user_path(where).is_file(), f"{where}: no such file")
    path = user_path(where).resolve()
    stem = readable(path.stem)
    if os.path.realpath(getattr(sys.modules.get(stem), "__file__", None) or "") == str(path):
        return sys.modules[stem]
    # As when the file is run: it can import its neighbours, and its dataclasses can find it.
    sys.path.insert(0, utf8_name(path.parent))
    name = stem if stem not in sys.modules else f"{stem}_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, utf8_name(path))
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        call_foreign(spec.loader.exec_module, module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
