"""`wgtorch generate -i RECORDING -o SUBTITLES`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path

from wgtorch.errors import require
from wgtorch.tasks.subtitles import SUFFIXES, Segment, clock, subtitles
from wgtorch.writing import write_file


def check_subtitles(output: Path) -> None:
    """Before any work, which may take an hour."""
    kinds = " or ".join(SUFFIXES)
    require(output.suffix.lower() in SUFFIXES, f"{output}: subtitles are written as {kinds}")
    require(not output.is_dir(), f"{output} is a folder")


def subtitled(segments: Iterable[Segment], output: Path, bare: bool) -> Iterator[str]:
    """Their text as it comes, with their times unless it is `bare`. The file is written last."""
    seen: list[Segment] = []
    for each in segments:
        gap, text = (" ", each.text) if bare else ("\n", f"{clock(each.start)}  {each.text}")
        yield gap * bool(seen) + text
        seen.append(each)
    write_file(output, subtitles(seen, output.suffix.lower()).encode())
