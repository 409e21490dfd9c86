"""The set-up that demo.py and check.py share. It runs on a bare Python: standard library only."""

from __future__ import annotations

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PROGRAMS = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = PROGRAMS / ("python.exe" if os.name == "nt" else "python")
CONSTRAINTS = ROOT / "scripts" / "constraints.txt"


def announce(text: str) -> None:
    print(f"\n==> {text}", flush=True)


def attempt(*command: str | Path) -> int:
    """Show a command and run it in the checkout, with the venv's programs first on the path."""
    announce(shlex.join(str(word) for word in command))
    path = f"{PROGRAMS}{os.pathsep}{os.environ.get('PATH', '')}"
    program = shutil.which(str(command[0]), path=path) or command[0]
    # Packages are installed without bytecode, so it has to be written on first import.
    environment = {**os.environ, "PATH": path, "PYTHONDONTWRITEBYTECODE": ""}
    return subprocess.call([program, *command[1:]], cwd=ROOT, env=environment)


def run(*command: str | Path) -> None:
    if status := attempt(*command):
        sys.exit(status)


def set_up(extras: str, *others: str, meanwhile: Callable[[], None] = lambda: None) -> None:
    """Install this checkout in .venv with some extras and other packages, and find an adapter.

    pip takes minutes on one core, so other set-up may go on `meanwhile`.
    """
    if sys.version_info < (3, 11):  # noqa: UP036 - this runs before pip can say so.
        sys.exit(f"wgtorch needs Python 3.11 or newer, and this is {sys.version.split()[0]}.")
    if not _succeeds(PYTHON, "-m", "pip", "--version"):
        if not _succeeds(sys.executable, "-c", "import ensurepip"):
            install_system_packages("Python cannot make a virtual environment", "python3-venv")
        run(sys.executable, "-m", "venv", VENV)
    request = ["--editable", f".[{extras}]", *others]
    recipe = f"{ROOT}{request}".encode() + (ROOT / "pyproject.toml").read_bytes()
    stamp = VENV / f"installed-{hashlib.sha256(recipe + CONSTRAINTS.read_bytes()).hexdigest()[:16]}"
    with ThreadPoolExecutor() as threads:
        other = threads.submit(meanwhile)
        if not stamp.exists():
            announce("Installing into .venv. The first time, PyTorch makes this a few gigabytes.")
            # Most of torch is never imported, so compiling it all would only add minutes.
            run(PYTHON, "-m", "pip", "install", "--no-compile", "-c", CONSTRAINTS, *request)
            stamp.touch()
        other.result()
    _ensure_adapter()


def install_system_packages(problem: str, *packages: str) -> None:
    """Install Debian packages if that needs no password. Otherwise say what to run, and stop."""
    install = ["apt-get", "install", "--yes", "--no-install-recommends", *packages]
    if shutil.which("apt-get") is None:
        sys.exit(f"{problem}. Install this system's equivalent of Debian's {', '.join(packages)}.")
    sudo = [] if os.geteuid() == 0 else ["sudo", "--non-interactive"]
    if sudo and not _succeeds(*sudo, "true"):
        sys.exit(f"{problem}. Run this, then try again:\n  sudo {shlex.join(install)}")
    announce(f"{problem}: installing {', '.join(packages)}.")
    attempt(*sudo, "apt-get", "update")  # One stale source need not stop the installation.
    run(*sudo, "env", "DEBIAN_FRONTEND=noninteractive", *install)


def _ensure_adapter() -> None:
    listing = [str(PYTHON), "-m", "wgtorch", "devices", "--json"]
    found = subprocess.run(listing, stdout=subprocess.PIPE, cwd=ROOT, check=False)
    if sys.platform == "linux" and found.stdout.strip() == b"[]":
        install_system_packages("There is no WebGPU adapter", "mesa-vulkan-drivers")
    run("wgtorch", "devices")


def _succeeds(*command: str | Path) -> bool:
    try:
        return subprocess.run(command, capture_output=True, check=False).returncode == 0
    except OSError:
        return False
