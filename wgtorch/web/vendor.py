"""Hugging Face's tokenizer and Jinja for JavaScript, fetched from npm when a bundle needs them."""

from __future__ import annotations

import base64
import hashlib
import io
import os
import re
import tarfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from wgtorch import cache
from wgtorch.errors import WgtorchError, require
from wgtorch.writing import write_file

SCOPE = "@huggingface"
DEFAULT_REGISTRY = "https://registry.npmjs.org"
TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Package:
    """`sha512` is that of its archive, as in npm's `dist.integrity`. `module` imports nothing."""

    name: str
    version: str
    module: str
    sha512: str

    def matches(self, archive: bytes) -> bool:
        return hashlib.sha512(archive).digest() == base64.b64decode(self.sha512)


PACKAGES = (
    Package(
        "tokenizers",
        "0.2.0",
        "dist/tokenizers.min.mjs",
        "LidMHe1FpcSYH4vcSjXooda34pC0M8m1gmDOv7SQi6Iv+ib1zX7J3sHBCC9/3FPCkn2k1b55FneVqMRxrr99pg==",
    ),
    Package(
        "jinja",
        "0.5.13",
        "dist/index.js",
        "jM17MqFily1iyT/1LD3r5w8/CZiyapVB0+7vOw48PfVtzyKsXStmHE4jVTyDAD05Tqv3un1xrS9ILUU1ugQAYQ==",
    ),
)


def vendored_files() -> dict[str, bytes]:
    """Each package's module and licence, by their paths in a bundle."""
    files = {}
    for package in PACKAGES:
        with tarfile.open(fileobj=io.BytesIO(_archive(package))) as archive:
            for member, suffix in ((package.module, "js"), ("LICENSE", "LICENSE.txt")):
                file = archive.extractfile(f"package/{member}")
                assert file is not None
                files[f"vendor/{package.name}.{suffix}"] = file.read()
    return files


def registry() -> str:
    """The one that npm would use: a scope's own comes first, then the nearest setting."""
    variables = {name.lower(): value for name, value in os.environ.items()}
    own = os.path.expanduser(variables.get("npm_config_userconfig") or "~/.npmrc")
    lines = [f"{k[11:]}={v}" for k, v in variables.items() if k.startswith("npm_config_")]
    for path in (".npmrc", own):
        with suppress(OSError):
            lines += Path(path).read_text("utf-8-sig", "replace").splitlines()
    for key in (f"{SCOPE}:registry", "registry"):
        for line in lines:
            if found := re.match(rf"""\s*{key}\s*=\s*["']?([^\s"']+)""", line):
                return os.path.expandvars(found[1]).rstrip("/")
    return DEFAULT_REGISTRY


def _archive(package: Package) -> bytes:
    file = f"{package.name}-{package.version}.tgz"
    kept = cache.folder() / "npm" / f"{SCOPE[1:]}-{file}"  # As `npm pack` names it.
    with suppress(OSError):
        if package.matches(archive := kept.read_bytes()):
            return archive
    name = f"{SCOPE}/{package.name}"
    url = f"{registry()}/{name}/-/{file}"
    advice = (
        f"A bundle with a tokenizer needs it. Set npm's registry, or run `npm pack "
        f"{name}@{package.version}` and put the file in {kept.parent}"
    )
    import requests  # It brings its own certificates, and is slow to import.

    try:
        response = requests.get(url, timeout=TIMEOUT_SECONDS)
        response.raise_for_status()
    except requests.RequestException as error:
        raise WgtorchError(_masked(f"cannot download {url}: {error}. {advice}")) from None
    archive = response.content
    problem = f"{url} is not the package: its SHA-512 differs. {advice}"
    require(package.matches(archive), _masked(problem))
    with suppress(WgtorchError):
        if not os.path.lexists(kept):  # Users put files there too.
            write_file(kept, archive)
    return archive


def _masked(message: str) -> str:
    """A registry's address may hold a password."""
    return re.sub(r"//[^/\s]*@", "//", message)
