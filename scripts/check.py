"""Set up this checkout, then check its code, manual and workflow, and run the tests.

Usage: python scripts/check.py [PYTEST ARGUMENTS]. `--slow` adds the long sweeps.
"""

from __future__ import annotations

import os
import shutil
import sys

from environment import ROOT, VENV, announce, attempt, install_system_packages, run, set_up

ACTIONLINT = "1.7.12"


def is_installed(name: str) -> bool:
    """Each program has a Debian package of its name. A variable may name another build."""
    variable = f"WGTORCH_{name.removesuffix('-esr').upper()}"
    return bool(os.environ.get(variable) or shutil.which(name))


def install_programs() -> None:
    wanted = ["npm"]
    if shutil.which("apt-get"):  # Elsewhere, a test that lacks its program says so.
        wanted += ["chromium", "clang", *(["firefox-esr"] if "--slow" in sys.argv else [])]
    if missing := [name for name in wanted if not is_installed(name)]:
        install_system_packages("The checks of the shaders and the player lack a program", *missing)
    run("npm", "ci", "--no-audit", "--no-fund")


def install_lavapipe() -> None:
    """Version 26 imitates matrix units, so that their kernels can be tested with no GPU."""
    prefix = VENV / "lavapipe-26"
    if sys.platform == "linux" and shutil.which("micromamba") and not (prefix / "lib").is_dir():
        attempt(
            "micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", "mesa-lavapipe=26"
        )


def actionlint() -> list[str] | None:
    """The command that runs it. Its authors publish it on neither PyPI nor npm."""
    if shutil.which("actionlint"):
        return ["actionlint"]
    if shutil.which("micromamba"):
        prefix, package = VENV / f"actionlint-{ACTIONLINT}", f"actionlint={ACTIONLINT}"
        if not any(prefix.glob("conda-meta/actionlint-*")):
            attempt("micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", package)
        return ["micromamba", "run", "-p", str(prefix), "actionlint"]
    if shutil.which("go"):
        return ["go", "run", f"github.com/rhysd/actionlint/cmd/actionlint@v{ACTIONLINT}"]
    return None


def main() -> int:
    if {"-h", "--help"} & {*sys.argv}:
        print(__doc__)
        return 0
    set_up("dev", meanwhile=install_programs)
    install_lavapipe()

    # The test processes already fill the cores.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    parallel = ["--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal"]
    checks = {
        "lint": ["ruff", "check"],
        "format": ["ruff", "format", "--check"],
        # One platform, so that every system gives the same verdict.
        "types": ["mypy", "--platform=linux", "wgtorch"],
        "layers": ["lint-imports"],
        "browser code": ["npm", "run", "check"],
        "manual": ["mkdocs", "build", "--strict"],
        "workflow": actionlint(),
        "tests": ["pytest", *parallel, *sys.argv[1:]],
    }
    skipped = {} if checks["workflow"] else {"workflow": "needs actionlint, micromamba or Go"}
    if not (ROOT / "wgtorch" / "ops").is_dir():  # Git on Windows writes a link as a plain file.
        skipped |= dict.fromkeys(["types", "layers", "manual"], "needs a clone with core.symlinks")
    failed = [name for name, command in checks.items() if name not in skipped and attempt(*command)]
    for name, reason in skipped.items():
        announce(f"Skipped the {name} check, which {reason}.")
    if os.environ.get("CI"):
        failed += skipped
    passed = "The other checks passed." if skipped else "All checks passed."
    announce(f"Failed: {', '.join(failed)}." if failed else passed)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
