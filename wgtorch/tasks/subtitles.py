"""Timed pieces of a transcript, and the files that players read them from."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

SUFFIXES = (".srt", ".vtt")


@dataclass(frozen=True)
class Segment:
    """What is said from `start` to `end`, in seconds."""

    start: float
    end: float
    text: str


def trimmed(segments: Iterable[Segment]) -> Iterator[Segment]:
    """Those that say something, with no space at either end."""
    return (replace(each, text=each.text.strip()) for each in segments if each.text.strip())


def clock(seconds: float, point: str = ".") -> str:
    whole, thousandths = divmod(round(1000 * seconds), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"


def subtitles(segments: Iterable[Segment], suffix: str) -> str:
    """As SubRip or WebVTT. In both, a blank line would end a cue and an arrow start one."""
    web = suffix == ".vtt"
    cues = ["WEBVTT\n"] if web else []
    for number, each in enumerate(segments, 1):
        text = " ".join(each.text.split())
        text = html.escape(text, quote=False) if web else re.sub("-{2,}>", "->", text)
        start, end = (clock(time, "." if web else ",") for time in (each.start, each.end))
        cues.append(f"{number}\n{start} --> {end}\n{text}\n")
    return "".join(f"{cue}\n" for cue in cues)
