"""Where a command writes. A destination that cannot or must not be written is named before work."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from wgtorch.errors import require
from wgtorch.writing import require_writable

_DESTINATIONS = {"--output", "--json", "--html", "--trace", "--save-failure", "--save-references"}
_OF_A_PROGRAM = ("program*.json", "weights*.bin")
_OF_A_CHECKPOINT = ("*config.json", "tokenizer.json", "model*.safetensors")


def check_destinations(paths: Sequence[tuple[Any, str]]) -> None:
    """Given each path of the command line, with its option or argument."""
    read = [each for each in paths if _DESTINATIONS.isdisjoint(each[0].opts)]
    written: dict[str, str] = {}
    for option, word in paths:
        if _DESTINATIONS.isdisjoint(option.opts) or word == "-":
            continue
        is_program = (path := Path(word)).suffix == ".json" and not path.is_dir()
        require_writable(path, folder=option.metavar == "DIR" and not is_program)
        # Programs and bundles see for themselves what they may replace.
        if option.metavar == "DIR" or (path.exists() and not path.is_file()):
            continue
        flag = option.opts[0]
        first = written.setdefault(os.path.realpath(path), flag)
        require(first == flag, f"{first} and {flag} would both write {path}: give two names")
        sources = (file for each in read for file in _files_of(*each) if os.path.isfile(file))
        require(
            not (path.exists() and any(map(path.samefile, sources))),
            f"{flag} would replace {path}, which this command reads: give another name",
        )


def _files_of(option: Any, word: str) -> Iterator[Path]:
    """What a word may name: it can be `NAME=FILE`, `FILE:NAME` or `hf:FOLDER` too."""
    yield from map(Path, (word, word.partition("=")[2], word.rpartition(":")[0]))
    if word.startswith("hf:"):
        yield from (file for name in _OF_A_CHECKPOINT for file in Path(word[3:]).glob(name))
    elif option.metavar == "PROGRAM":
        folder = Path(word) if os.path.isdir(word) else Path(word).parent
        yield from (file for name in _OF_A_PROGRAM for file in folder.glob(name))
