"""Writes a bundle into a folder that may hold an earlier bundle, or someone's web site."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from wgtorch.errors import WgtorchError, require
from wgtorch.web.store import Json
from wgtorch.writing import write_file

MANIFEST = "bundle.json"
FORMAT = "wgtorch-bundle"


def write_folder(folder: Path, manifest: Json, files: Mapping[str, bytes]) -> None:
    """Add the files, switch to the new manifest in one rename, and only then remove the old files.

    The manifest records each file's digest. A file is replaced or removed only if it still has
    that digest, so nothing that the user made or edited is lost.
    """
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    try:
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
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        raise WgtorchError(f"cannot write to {folder}: {error.strerror}{where}") from None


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
