"""Set up this checkout, then run every check: lint, types, layers, the browser code and the tests.

Usage: python scripts/check.py [PYTEST ARGUMENTS]. `--slow` adds the long sweeps.
"""

from __future__ import annotations

import os
import shutil
import sys

from environment import announce, attempt, install_system_packages, run, set_up


def main() -> int:
    if {"-h", "--help"} & {*sys.argv}:
        print(__doc__)
        return 0
    set_up("dev")
    if not (os.environ.get("WGTORCH_CHROMIUM") or shutil.which("chromium")):
        install_system_packages(
            "The browser tests need Chromium (or $WGTORCH_CHROMIUM)", "chromium"
        )
    if not shutil.which("npm"):
        install_system_packages("Checking the browser code needs Node.js", "nodejs", "npm")
    run("npm", "ci", "--no-audit", "--no-fund")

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
