"""Fetching packages for a bundle, from a local server that stands in for the registry."""

import base64
import hashlib
import io
import os
import tarfile

import pytest

from wgtorch import WgtorchError
from wgtorch.web import vendor


@pytest.fixture(autouse=True)
def no_settings(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.lower().startswith("npm_config_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NPM_CONFIG_USERCONFIG", str(tmp_path / "own"))
    monkeypatch.setenv("WGTORCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def test_the_registry_is_the_one_that_npm_would_use(tmp_path, monkeypatch):
    assert vendor.registry() == vendor.DEFAULT_REGISTRY
    (tmp_path / "own").write_text('; registry=comment\nregistry = "user/"\n')
    assert vendor.registry() == "user"
    (tmp_path / ".npmrc").write_text("registry=project")
    assert vendor.registry() == "project"
    monkeypatch.setenv("npm_config_registry", "variable")
    assert vendor.registry() == "variable"
    (tmp_path / "own").write_text("@huggingface:registry=scoped")
    assert vendor.registry() == "scoped"


def test_a_package_is_checked_and_then_kept(site, tmp_path, monkeypatch):
    served = site.root / "registry/@huggingface/toy/-/toy-1.0.tgz"
    served.parent.mkdir(parents=True)
    with tarfile.open(served, "w:gz") as archive:
        for name in ("toy.mjs", "LICENSE"):
            member = tarfile.TarInfo(f"package/{name}")
            member.size = len(name)
            archive.addfile(member, io.BytesIO(name.encode()))
    content = served.read_bytes()
    digest = base64.b64encode(hashlib.sha512(content).digest()).decode()
    monkeypatch.setattr(vendor, "PACKAGES", [vendor.Package("toy", "1.0", "toy.mjs", digest)])
    monkeypatch.setenv("npm_config_registry", f"{site.url}registry".replace("//", "//me:secret@"))

    served.write_bytes(content + b" ")
    with pytest.raises(WgtorchError, match="SHA-512 differs"):
        vendor.vendored_files()
    served.write_bytes(content)
    files = {"vendor/toy.js": b"toy.mjs", "vendor/toy.LICENSE.txt": b"LICENSE"}
    assert vendor.vendored_files() == files
    served.unlink()
    assert vendor.vendored_files() == files
    (theirs := tmp_path / "cache/npm/huggingface-toy-1.0.tgz").write_bytes(b"a patched copy")
    served.write_bytes(content)
    assert vendor.vendored_files() == files
    assert theirs.read_bytes() == b"a patched copy"
    served.unlink()
    with pytest.raises(WgtorchError, match=r"cannot download .*toy@1\.0`") as refusal:
        vendor.vendored_files()
    assert "secret" not in str(refusal.value)
