"""Writes and finds bundles in a folder that may hold an earlier bundle, or someone's web site."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from wgtorch.errors import WgtorchError, require
from wgtorch.web.store import Json
from wgtorch.writing import locked, write_file

MANIFEST = "bundle.json"
FORMAT = "wgtorch-bundle"
_SEARCH_DEPTH = 4
_STAGING = ".bundling"
_JOURNAL = ".bundling.json"
"""While files change hands: every digest that each may have, having been written here."""


def write_folder(
    folder: Path,
    manifest: Json,
    files: Mapping[str, bytes],
    afterwards: Mapping[str, bytes] | None = None,
) -> int:
    """Replace the folder's bundle, whole or not at all. Returns the size of the manifest.

    Everything is written aside first. Renames then add the `files`, which the earlier model can
    live with, switch the manifest, and add the files for `afterwards`, which it cannot.

    The manifest records each file's digest. A file is replaced or removed only if it still has
    that digest, so nothing that the user made or edited is lost. Two writers take turns, since
    each would remove files that the other counts on.
    """
    digests = {n: hashlib.sha256(c).hexdigest() for n, c in {**files, **(afterwards or {})}.items()}
    text = json.dumps({"format": FORMAT, **manifest, "files": digests}, separators=(",", ":"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder, exclusive=True):
            _replace_bundle(
                folder, {**files, MANIFEST: text.encode(), **(afterwards or {})}, digests
            )
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        raise WgtorchError(f"cannot write to {folder}: {error.strerror}{where}") from None
    return len(text)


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


def _replace_bundle(folder: Path, files: Mapping[str, bytes], digests: Mapping[str, str]) -> None:
    known = _known_digests(folder)
    for name, digest in digests.items():
        known[name] = [*known.get(name, ()), digest]
    present = {name: _digest(folder / name) for name in known}
    for name in digests:
        # A data file's name is its digest: one that differs is damaged, not edited.
        ours = name.startswith("data/") or present[name] in (None, *known[name])
        advice = "move it away, or choose another folder"
        advice += ", or pass --no-demo" * name.startswith(("index.", "demo/"))
        require(ours, f"{folder / name} is not as wgtorch wrote it, so it stays: {advice}")

    changed = [name for name in files if name == MANIFEST or present[name] != digests[name]]
    staging = folder / _STAGING
    try:
        for number, name in enumerate(changed):
            write_file(staging / str(number), files[name])
        write_file(staging / _JOURNAL, json.dumps(known).encode())
        (staging / _JOURNAL).replace(folder / _JOURNAL)
        for number, name in enumerate(changed):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / str(number)).replace(folder / name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    for name in known.keys() - digests.keys():
        if present[name] in known[name]:
            (folder / name).unlink()
    (folder / _JOURNAL).unlink()


def _known_digests(folder: Path) -> dict[str, list[str]]:
    """Of the files that earlier runs wrote, whether or not they finished."""
    known: dict[str, list[str]] = {}
    path = folder / _JOURNAL
    try:
        if path.exists():
            known = {name: list(each) for name, each in json.loads(path.read_bytes()).items()}
        if (path := folder / MANIFEST).exists():
            manifest = json.loads(path.read_bytes())
            if manifest["format"] != FORMAT:
                raise ValueError
            known |= {n: [*known.get(n, ()), digest] for n, digest in manifest["files"].items()}
    except (ValueError, KeyError, TypeError, AttributeError):
        advice = "move it away, or choose another folder"
        raise WgtorchError(f"{path} is not a wgtorch bundle's: {advice}") from None
    root = folder.resolve()
    return {n: each for n, each in known.items() if (root / n).resolve().is_relative_to(root)}


def _digest(path: Path) -> str | None:
    if not path.exists():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
