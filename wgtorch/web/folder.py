"""Writes and finds bundles in a folder that may hold an earlier bundle, or someone's web site."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from wgtorch.errors import WgtorchError, require
from wgtorch.web.store import Json
from wgtorch.writing import locked, write_file

MANIFEST = "bundle.json"
FORMAT = "wgtorch-bundle"
_SEARCH_DEPTH = 4


def write_folder(folder: Path, manifest: Json, files: Mapping[str, bytes]) -> None:
    """Add the files, switch to the new manifest in one rename, and only then remove the old files.

    The manifest records each file's digest. A file is replaced or removed only if it still has
    that digest, so nothing that the user made or edited is lost. Two writers take turns, since
    each would remove files that the other counts on.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder, exclusive=True):
            _replace_bundle(folder, manifest, files)
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        raise WgtorchError(f"cannot write to {folder}: {error.strerror}{where}") from None


def find_bundles(folder: Path) -> list[Path]:
    """The folder itself if it is a bundle, or else the bundles nearest to the top of it."""
    level = [folder]
    for _ in range(_SEARCH_DEPTH + 1):
        if found := sorted(filter(_is_bundle, level)):
            return found
        below = (path for parent in level for path in parent.glob("[!.]*"))
        level = [path for path in below if os.path.isdir(path) and not path.is_symlink()]
    return []


def _is_bundle(folder: Path) -> bool:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return bool(json.loads((folder / MANIFEST).read_bytes())["format"] == FORMAT)
    return False


def _replace_bundle(folder: Path, manifest: Json, files: Mapping[str, bytes]) -> None:
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    earlier = _earlier_files(folder)
    present = {name: _digest(folder / name) for name in {*digests, *earlier}}
    for name, digest in digests.items():
        # A data file's name is its digest: one that differs is damaged, not edited.
        ours = name.startswith("data/") or present[name] in (None, digest, earlier.get(name))
        advice = "move it away, or choose another folder"
        advice += ", or pass --no-demo" * name.startswith(("index.", "demo/"))
        require(ours, f"{folder / name} is not as wgtorch wrote it, so it stays: {advice}")
    for name, content in files.items():
        if present[name] != digests[name]:
            write_file(folder / name, content)
    text = json.dumps({"format": FORMAT, **manifest, "files": digests}, separators=(",", ":"))
    write_file(folder / MANIFEST, text.encode())
    for name in earlier.keys() - digests.keys():
        if present[name] is not None and present[name] == earlier[name]:
            (folder / name).unlink()


def _earlier_files(folder: Path) -> dict[str, str]:
    path = folder / MANIFEST
    if not path.exists():
        return {}
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        manifest = json.loads(path.read_bytes())
        if manifest["format"] == FORMAT:
            root, listed = folder.resolve(), manifest["files"].items()
            return {n: digest for n, digest in listed if (root / n).resolve().is_relative_to(root)}
    raise WgtorchError(f"{path} is not a wgtorch bundle's: move it away, or choose another folder")


def _digest(path: Path) -> str | None:
    if not path.exists():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
