"""Set up this checkout, then export ResNet-18 to fp16, classify a photograph and verify each layer.

Usage: python scripts/demo.py [IMAGE]. The default is scikit-image's photograph of a cat.
"""

from __future__ import annotations

import argparse
import subprocess
from pathlib import Path

from environment import PYTHON, announce, run, set_up

MODEL = "timm:resnet18.a1_in1k"
PROGRAM = "out/resnet18"


def sample_photograph() -> Path:
    where = "import skimage, sys; sys.stdout.buffer.write(skimage.__file__.encode())"
    package = Path(subprocess.check_output([PYTHON, "-c", where]).decode()).parent
    return package / "data" / "chelsea.png"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("image", nargs="?", type=Path, help="a photograph of your own")
    image = parser.parse_args().image
    if image is not None and not image.is_file():
        parser.error(f"{image}: no such file")
    set_up("models", "scikit-image")
    photograph = image.resolve() if image else sample_photograph()
    run("wgtorch", "export", MODEL, "--fp16", "-i", photograph, "-o", PROGRAM)
    run("wgtorch", "run", PROGRAM, "-i", photograph)
    run("wgtorch", "verify", PROGRAM, "--model", MODEL, "-i", photograph)
    announce(f"Done. The program is in {PROGRAM}, and the wgtorch command is in .venv.")


if __name__ == "__main__":
    main()
