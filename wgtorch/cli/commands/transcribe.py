"""`wgtorch generate -i RECORDING`, with its timestamps and subtitles."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wgtorch.cli.replies import show_text
from wgtorch.errors import require
from wgtorch.tasks.subtitles import SUFFIXES, Segment, clock, subtitles, trimmed
from wgtorch.writing import write_file

if TYPE_CHECKING:
    from wgtorch.tasks.dictation import Dictation, Request
    from wgtorch.tasks.inputs.audio import Recording


def check_subtitles(output: Path) -> None:
    """Before any work, which may take an hour."""
    kinds = " or ".join(SUFFIXES)
    require(output.suffix.lower() in SUFFIXES, f"{output}: subtitles are written as {kinds}")
    require(not output.is_dir(), f"{output} is a folder")


def transcribe(
    dictation: Dictation, recording: Recording, request: Request, output: Path | None, as_json: bool
) -> None:
    """The text is shown as it comes, with any times. The file is written last."""
    if request.timestamps is None:
        show_text(dictation, dictation.text(recording, request), as_json)
        return
    timed: list[dict[str, Any]] = []

    def pieces() -> Iterator[str]:
        for heard in dictation.segments(recording, request):
            yield heard.text if as_json else ""
            for each in trimmed([heard]):
                yield "" if as_json else "\n" * bool(timed) + f"{clock(each.start)}  {each.text}"
                timed.append(asdict(each))
        if output:
            cues = subtitles((Segment(**each) for each in timed), output.suffix.lower())
            write_file(output, cues.encode())

    show_text(dictation, pieces(), as_json, **{f"{request.timestamps}s": timed})
