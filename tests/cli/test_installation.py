"""wgtorch as users install it: outside the checkout, with only its own dependencies."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import numpy as np
import pytest
import soundfile

from tests.tasks import programs

ROOT = Path(__file__).resolve().parents[2]
SAMPLE = ROOT / "tests" / "program" / "version-1"
MODEL = """
from torch import nn

def model():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(128, 5)
    return nn.Sequential(*layers).eval()

import torch
torch.manual_seed(0)
"""


def test_every_package_is_listed():
    """setuptools cannot discover those that lie outside `wgtorch/`, and leaves out the unlisted."""
    found = {
        ".".join(("wgtorch", *path.parent.relative_to(ROOT).parts)).replace(".wgtorch", "")
        for folder in ("wgtorch", "ops", "runtime", "exporter")
        for path in (ROOT / folder).rglob("*.py")
    }
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    assert set(settings["tool"]["setuptools"]["packages"]) == found


def run(*command):
    finished = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="installs the last commit")
@pytest.mark.parametrize("source", ["wheel", "git URL", "editable, without symlinks"])
def test_the_whole_job(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    run(sys.executable, "-m", "venv", "venv")
    paths = sysconfig.get_paths("venv", {"base": str(tmp_path / "venv")})
    python, wgtorch = (Path(paths["scripts"]) / name for name in ("python", "wgtorch"))
    symlinks = "false" if "without symlinks" in source or os.name == "nt" else "true"
    run("git", "clone", "--config", f"core.symlinks={symlinks}", ROOT, "checkout")
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", "checkout")  # By way of an sdist.
        request = [str(*Path("dist").glob("*.whl"))]
    elif source == "git URL":
        request = [f"git+{(tmp_path / 'checkout').as_uri()}"]
    else:
        request = ["--editable", "./checkout"]
    run(python, "-m", "pip", "install", "--no-compile", *request)
    if "--editable" not in request:
        shutil.rmtree("checkout")

    assert "torch==" not in run(python, "-m", "pip", "freeze").replace("wgtorch", "")
    run(wgtorch, "run", SAMPLE, "-i", SAMPLE / "input.npy", "-o", "y.npy")
    np.testing.assert_allclose(np.load("y.npy"), np.load(SAMPLE / "expected.npy"), atol=1e-5)
    run(wgtorch, "bundle", SAMPLE, "-o", "site")
    assert Path("site/wgtorch.js").exists()

    # Nothing holds this environment's libraries back, as transformers and the constraints do ours.
    for make in (programs.sentiment, programs.speller, programs.reciter):
        make().save(make.__name__)
    soundfile.write("a.flac", programs.spoken("AB", 16000), 16000)
    assert run(wgtorch, "run", "sentiment", "--text", "good, good").split()[:2] == ["88.1%", "glad"]
    assert run(wgtorch, "run", "speller", "-i", "a.flac").split()[0] == "AB"
    assert run(wgtorch, "generate", "reciter", "--prompt", "Hi", "--max-new-tokens", 3) == "<i>\n"

    # The export extra is torch alone. Borrowing this environment's spares a download of gigabytes.
    (Path(paths["purelib"]) / "zz-torch.pth").write_text("\n".join(site.getsitepackages()))
    assert str(tmp_path) in run(python, "-c", "import wgtorch.exporter as e; print(e.__file__)")
    Path("net.py").write_text(MODEL)
    run(wgtorch, "export", "net.py:model", "--input", "1x3x6x6", "--fp16", "-o", "p")
    run(wgtorch, "run", "p", "-i", SAMPLE / "input.npy")
    inputs = ["-i", SAMPLE / "input.npy"]
    run(wgtorch, "verify", "p", "--model", "net.py:model", *inputs, "--html", "report.html")
    assert "aten." in Path("report.html").read_text()
    if source == "wheel":
        from tests.generation import models  # It imports transformers.

        for part in (models.hybrid(), models.byte_tokenizer()):
            part.save_pretrained("hybrid")
        run(wgtorch, "export", "hf:hybrid", "--generate", "-o", "chat")
        Path(paths["purelib"], "zz-torch.pth").unlink()
        assert run(wgtorch, "generate", "chat", "--prompt", "Hi", "--regex", "yes") == "yes\n"
