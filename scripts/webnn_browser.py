"""Fetch a Chromium that offers WebNN, for the tests, and print its path.

It is a third party's build for x86-64 Linux, so it is pinned by digest and used for nothing else.
"""

from __future__ import annotations

import hashlib
import io
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

PACKAGE = "@sparticuz/chromium@153.0.0"
SHA256 = "20e5656fcdcf4118ede85edfb9d6bb9cc1bbb7ffb8b75622fffbcf36a835c3c0"
FOLDER = Path(__file__).resolve().parents[1] / "build" / f"webnn-{SHA256[:12]}"
UNBROTLI = "process.stdin.pipe(require('zlib').createBrotliDecompress()).pipe(process.stdout)"


def fetch() -> None:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["npm", "pack", PACKAGE], cwd=folder, check=True, stdout=sys.stderr)
        packed = next(Path(folder).glob("*.tgz")).read_bytes()
    if hashlib.sha256(packed).hexdigest() != SHA256:
        sys.exit(f"{PACKAGE} is not the pinned build")
    with tarfile.open(fileobj=io.BytesIO(packed)) as package:
        browser, libraries = (
            subprocess.check_output(
                ["node", "-e", UNBROTLI], input=package.extractfile(f"package/bin/{name}.br").read()
            )
            for name in ("chromium", "swiftshader.tar")
        )
    FOLDER.mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-x", "-C", FOLDER], input=libraries, check=True)
    partial = FOLDER / "partial"
    partial.write_bytes(browser)
    partial.chmod(0o755)
    partial.replace(FOLDER / "chromium")


if __name__ == "__main__":
    if not (FOLDER / "chromium").exists():
        fetch()
    print(FOLDER / "chromium")
