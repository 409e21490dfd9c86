"""Set up this checkout, then run every check: lint, types, layers, the browser code and the tests.

Usage: python scripts/check.py [PYTEST ARGUMENTS]. `--slow` adds the long sweeps.
"""

from __future__ import annotations

import os
import shutil
import sys

from environment import announce, attempt, install_system_packages, run, set_up


def is_installed(name: str) -> bool:
    """Each program has a Debian package of its name. A variable may name another build."""
    variable = f"WGTORCH_{name.removesuffix('-esr').upper()}"
    return bool(os.environ.get(variable) or shutil.which(name))


def install_programs() -> None:
    wanted = ["chromium", "clang", "npm", *(["firefox-esr"] if "--slow" in sys.argv else [])]
    if missing := [name for name in wanted if not is_installed(name)]:
        install_system_packages("The checks of the shaders and the player lack a program", *missing)
    run("npm", "ci", "--no-audit", "--no-fund")


def main() -> int:
    if {"-h", "--help"} & {*sys.argv}:
        print(__doc__)
        return 0
    set_up("dev", meanwhile=install_programs)

    # The test processes already fill the cores.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    parallel = ["--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal"]
    checks = {
        "lint": ["ruff", "check"],
        "format": ["ruff", "format", "--check"],
        "types": ["mypy", "wgtorch"],
        "layers": ["lint-imports"],
        "browser code": ["npm", "run", "check"],
        "tests": ["pytest", *parallel, *sys.argv[1:]],
    }
    failed = [name for name, command in checks.items() if attempt(*command)]
    announce(f"Failed: {', '.join(failed)}." if failed else "All checks passed.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
