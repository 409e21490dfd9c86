"""Programs from outside Python that the tests need."""

import os
import shutil
from pathlib import Path

import pytest


def tool(name):
    """A program's path. A variable such as `WGTORCH_FIREFOX` may name another build of it."""
    path = shutil.which(os.environ.get(f"WGTORCH_{name.removesuffix('-esr').upper()}", name))
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path


def node_tool(name):
    """The path of a program that `npm ci` installs."""
    path = shutil.which(name, path=Path(__file__).parents[2] / "node_modules/.bin")
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is missing: run npm ci")
    return path
