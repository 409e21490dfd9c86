"""A program's two files on disk: finding them, and replacing both as one.

Two names cannot change in one rename, so a save stages its files in a hidden folder and makes
three: the old weights leave, the new JSON lands, the new weights land. The JSON's rename is the
commit. Between the first and the last there is no weights file, so no reader, ours or another's,
can see a mismatched pair; ours finds the right weights in the staging folder.
"""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from wgtorch.environment import user_path
from wgtorch.errors import WgtorchError, require
from wgtorch.writing import locked

_NAME = re.compile(r"program(.*)\.json", re.DOTALL)


@dataclass(frozen=True)
class ProgramFiles:
    json: Path
    weights: Path

    @staticmethod
    def named(path: Path) -> ProgramFiles:
        match = _NAME.fullmatch(path.name)
        if match is None:
            raise WgtorchError(
                f"{path}: a program is a folder, or a file named program.json or program-X.json "
                "(with weights.bin or weights-X.bin beside it)"
            )
        return ProgramFiles(path, path.with_name(f"weights{match[1]}.bin"))

    @staticmethod
    def existing(path: Path) -> ProgramFiles:
        require(path.exists(), f"{path}: no such file or folder")
        if not path.is_dir():
            return ProgramFiles.named(path)
        found = sorted(file for file in path.iterdir() if _NAME.fullmatch(file.name))
        require(found, f"{path}: this folder has no program.json or program-X.json")
        choices = "".join(f"\n  {file}" for file in found)
        require(len(found) == 1, f"{path} holds several programs. Choose one:{choices}")
        return ProgramFiles.named(found[0])

    @staticmethod
    def destination(path: Path) -> ProgramFiles:
        is_file = path.suffix == ".json" and not path.is_dir()
        return ProgramFiles.named(path if is_file else path / "program.json")

    def current_weights(self) -> Path:
        """The weights that go with the JSON, even if a save was killed between its renames."""
        if os.path.lexists(self.weights):
            return self.weights
        committed = not (self._staging / "json").exists()
        staged = self._staging / ("new" if committed else "old")
        return staged if os.path.lexists(staged) else self.weights

    def require_replaceable(self) -> None:
        """Only a program gives way to a program: other tools use these names too."""
        for path in (self.json, self.weights):
            require(not path.is_dir(), f"{path} is a folder")
        advice = "Move it, or save somewhere else."
        if self.json.exists():
            problem = f"{self.json} is there already, and is not a program. {advice}"
            require(_is_program(self.json), problem)
        else:
            require(
                not os.path.lexists(self.weights),
                f"{self.weights} is there already, with no {self.json.name} beside it, so it is "
                f"not a program's to replace. {advice}",
            )

    def replace(self, write: Callable[[BinaryIO], bytes]) -> None:
        """Replace both files or neither. `write` streams the weights and returns the JSON."""
        self.json.parent.mkdir(parents=True, exist_ok=True)
        staging = self._staging
        with locked(self.json.parent, exclusive=True):
            self._settle()
            self.require_replaceable()
            try:
                staging.mkdir()
                with _durable(staging / "json") as text, _durable(staging / "new") as weights:
                    text.write(write(weights))
                if os.path.lexists(self.weights):
                    os.replace(self.weights, staging / "old")
                os.replace(staging / "json", self.json)
            finally:
                self._settle()

    @property
    def _staging(self) -> Path:
        return self.json.with_name(f".{self.json.name}.saving")

    def _settle(self) -> None:
        """Finish a save that has committed, and undo one that has not."""
        if (weights := self.current_weights()) != self.weights:
            os.replace(weights, self.weights)
        if self._staging.exists():
            # Weights staged with no JSON beside them would look committed, so they go first.
            (self._staging / "new").unlink(missing_ok=True)
            shutil.rmtree(self._staging)


def _is_program(path: Path) -> bool:
    try:
        keys = json.loads(path.read_bytes()).keys() if path.is_file() else set()
    except (ValueError, AttributeError, RecursionError):
        return False
    return keys >= {"values", "chain"} or keys >= {"weightsSha256", "programs"}


@contextmanager
def _durable(path: Path) -> Iterator[BinaryIO]:
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def as_path(path: str | os.PathLike[str]) -> Path:
    require(isinstance(path, str | os.PathLike), f"expected a path, not {type(path).__name__}")
    require("\0" not in str(path), "a path cannot hold a null character")
    return user_path(path)


@contextmanager
def file_errors(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        raise WgtorchError(f"{action}: {error.strerror or error}{where}") from None
    except MemoryError:
        raise WgtorchError(f"{action}: there is not enough memory") from None
