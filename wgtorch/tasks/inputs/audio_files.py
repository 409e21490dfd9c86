"""The sound in a file, through FFmpeg: all of it, a block at a time, or else an error.

FFmpeg is a player's library. It steps over what is damaged, ends where the bytes do, and reads only
the first of some joined files. So what it gives is held to what the file states.
"""

from __future__ import annotations

import contextlib
import io
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Generator, Iterator
from types import SimpleNamespace
from typing import IO, Any

import av
import numpy as np
from numpy.typing import NDArray

from wgtorch.errors import WgtorchError, require

Block = tuple[NDArray[np.float32], int]
"""Samples of one channel, and their rate."""

_FORMATS = "wav,w64,aiff,au,caf,flac,mp3,aac,ogg,mov,matroska,asf,avi,flv,mpeg,mpegts,amr,ac3,eac3"
_OPTIONS = {
    # None of these names another file or an address, as a playlist does.
    "format_whitelist": f"{_FORMATS},wv,ape,nistsphere,ircam,voc",
    "protocol_whitelist": "none",
}
_PLAIN = ("wav", "w64", "aiff", "au", "caf")
_BLOCK = 2**16
_SLACK = 0.5
"""Seconds by which a container's length may exceed that of its packets."""
_MP3_TAG = re.compile(rb"ID3[\x02-\x04]|TAG|APETAGEX|LYRICSBEGIN")
_CHUNK = re.compile(rb"\0?[\w ]{4}")
_ID3 = re.compile(rb"ID3[\x02-\x04]\0.([\0-\x7f]{4})", re.DOTALL)
_XING_FRAMES = re.compile(
    rb"(?:Xing|Info)\0\0\0[\x01\x03\x05\x07\x09\x0b\x0d\x0f](....)", re.DOTALL
)
_UNKNOWN_SIZE = 0x7FFF_0000
"""A program that writes a WAV to a pipe states a size from here up."""
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


class _Broken(Exception):
    """What the file is, such as "cut off", where the sound so far ends."""


class _Part(io.RawIOBase):
    """A stretch of a file as a file. It has no name, so FFmpeg goes by its content alone."""

    def __init__(self, file: IO[bytes], start: int, end: int) -> None:
        self._file, self._start, self.size, self._place = file, start, end - start, 0

    def at(self, place: int, count: int) -> bytes:
        self._file.seek(self._start + place)
        return self._file.read(max(min(count, self.size - place), 0))

    def between(self, start: int, end: int) -> _Part:
        return _Part(self._file, self._start + start, self._start + end)

    def read(self, size: int = -1) -> bytes:
        data = self.at(self._place, self.size if size < 0 else size)
        self._place += len(data)
        return data

    def seek(self, offset: int, whence: int = 0) -> int:
        self._place = max(offset + (0, self._place, self.size)[whence], 0)
        return self._place

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


def decoded(source: Any) -> Generator[Block, None, None]:
    """`source` is a local path or a binary file, which is read from where it stands."""
    seconds = 0.0
    with contextlib.ExitStack() as stack:
        file = _seekable(source, stack)
        whole = _Part(file, file.tell(), file.seek(0, os.SEEK_END))
        require(whole.size, "it is empty")
        try:
            for part in _ogg_links(whole) if whole.at(0, 4) == b"OggS" else _mp4s(whole):
                for samples, rate in _mixed(_frames(part)):
                    seconds += len(samples) / rate
                    yield samples, rate
        except (_Broken, av.FFmpegError) as error:
            fault = error if isinstance(error, _Broken) else "damaged"
            raise WgtorchError(
                f"it is {fault} after {seconds:.1f} s, so some of its sound is missing. To use "
                "what is left, convert it: `ffmpeg -i IN OUT.wav`"
            ) from None


def _seekable(source: Any, stack: contextlib.ExitStack) -> IO[bytes]:
    """What comes through a pipe is copied, since an M4A has its index at its end."""
    try:
        if not hasattr(source, "read"):
            source = stack.enter_context(open(source, "rb"))  # noqa: SIM115
        require(isinstance(source.read(0), bytes), "it is open as text: open it with 'rb'")
        if getattr(source, "seekable", bool)():
            return source  # type: ignore[no-any-return]
        copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(source, copy)
    except FileNotFoundError:
        raise WgtorchError("no such file") from None
    except (OSError, ValueError) as error:
        raise WgtorchError(f"cannot read it: {getattr(error, 'strerror', 0) or error}") from None
    copy.seek(0)
    return copy


def _mp4s(file: _Part) -> Iterator[_Part]:
    """Each of several MP4 files that are joined. Another kind of file is one part."""
    start = place = 0
    while file.at(4, 4) == b"ftyp" and len(box := file.at(place, 16)) == 16:
        if box[4:8] == b"ftyp" and place:
            yield file.between(start, place)
            start = place
        size = int.from_bytes(box[8:] if box[:4] == b"\0\0\0\1" else box[:4], "big")
        place += size if size >= 8 else file.size
    yield file.between(start, file.size)


def _ogg_links(file: _Part) -> Iterator[_Part]:
    """Each link of an Ogg chain, up to any bad page."""
    start = place = flags = 0
    fault = None
    while place < file.size and not fault:
        head = file.at(place, 27 + 255)
        if flags & 4 and not head.startswith(b"OggS"):  # A tag may follow a stream's last page.
            skipped = file.at(place, 2**20).find(b"OggS")
            yield file.between(start, place)
            start = place = file.size if skipped < 0 else place + skipped
            flags = 0
            continue
        count = head[26] if len(head) > 26 else 0
        length = 27 + count + sum(head[27 : 27 + count])
        page = file.at(place, length)
        fault = "cut off" if len(page) < length else None if _is_intact(page) else "damaged"
        if not fault:
            if page[5] & 2 and not flags & 2 and place > start:  # The first pages of streams.
                yield file.between(start, place)
                start = place
            flags, place = page[5], place + length
    if place > start:
        yield file.between(start, place)
    if fault:
        raise _Broken(fault)


def _is_intact(page: bytes) -> bool:
    """Ogg's checksum is zlib's, with the bits mirrored and not inverted."""
    blanked = (page[:22] + bytes(4) + page[26:]).translate(_MIRRORED)
    checksum = zlib.crc32(blanked, 0xFFFF_FFFF) ^ 0xFFFF_FFFF
    return checksum.to_bytes(4, "big").translate(_MIRRORED) == page[22:26]


def _frames(file: _Part) -> Iterator[av.AudioFrame]:
    """Of a file, and of any that are joined to it."""
    while True:
        try:
            container = _opened(file)
        except av.FFmpegError as error:
            raise WgtorchError(
                f"cannot read it as audio: {error.strerror}. It may be cut off, or not be WAV, "
                "FLAC, MP3, Ogg, M4A, MP4, WebM or another common format"
            ) from None
        with container:
            require(container.streams.audio, "it has no sound")
            end = yield from _checked(container, file)
        if file.size - end <= 128:  # There is no room for more than an old tag.
            return
        file = file.between(end, file.size)


def _opened(file: Any) -> Any:
    return av.open(file, "r", container_options=_OPTIONS, metadata_errors="ignore")


def _checked(container: Any, file: _Part) -> Generator[av.AudioFrame, None, int]:
    """The frames of the main stream of sound. It returns where a joined file begins."""
    kind, stream = container.format.name.split(",")[0], container.streams.best("audio")
    require(stream and stream.codec_context, "its sound is in a codec that cannot be read")
    if kind == "flac":
        stream.codec_context.options = {"err_detect": "crccheck+explode"}
    tally, end = _Tally(kind), file.size
    heard = failed = tagged = False
    for packet in container.demux():
        if kind == "mp3" and packet.stream is stream and _MP3_TAG.match(data := bytes(packet)):
            tagged = True
            if tag := _ID3.search(data):
                size = sum(byte << 7 * n for n, byte in enumerate(reversed(tag[1])))
                end = packet.pos + tag.end() + size
                break
        tally.add(packet, packet.stream is stream)
        if packet.stream is not stream:
            continue
        try:
            frames = packet.decode()
        except av.FFmpegError:
            # A broadcast may be caught in mid-frame, and an MP3's tags look like bad frames.
            failed |= not tagged and (heard or kind not in ("mp3", "aac", "mpegts"))
            continue
        if frames and failed:
            raise _Broken("damaged")
        heard |= bool(frames)
        yield from frames
    if (failed and kind != "mp3") or tally.falls_short(container, file):
        raise _Broken("cut off")
    return _end_of_plain(file, tally.last_byte) if kind in _PLAIN else end


def _end_of_plain(file: _Part, last_byte: int) -> int:
    """FFmpeg stops at the length in such a file's header, whatever follows."""
    magic, size = file.at(0, 4), file.at(4, 4)
    stated = {b"RIFF": _number(size), b"FORM": _number(size[::-1])}.get(magic)
    rest = file.at(end := max(last_byte, 8 + (stated or 0)), _BLOCK)
    if magic in rest[:11]:  # After up to 7 bytes of padding.
        return end + rest.index(magic)
    tagged = _MP3_TAG.match(rest) or _CHUNK.match(rest)
    require(
        stated is None or tagged or len(rest.strip(b"\0")) < 4096,
        "it goes on past the length that its header states, as when a recorder is interrupted. "
        "To mend a WAV: `ffmpeg -ignore_length 1 -i IN OUT.wav`",
    )
    return file.size


class _Tally:
    """What the packets of a container come to."""

    def __init__(self, kind: str) -> None:
        self._kind, self._skipped = kind, False
        self._count = self._bytes = self._first_byte = self.last_byte = 0
        self._reached = self._heard = 0.0

    def add(self, packet: Any, is_sound: bool) -> None:
        if not packet.size:
            return
        if packet.is_corrupt and self._kind == "mov":
            raise _Broken("cut off")
        place = packet.pos or 0
        start = self._heard if packet.pts is None else float(packet.pts * packet.time_base)
        end = start + float((packet.duration or 0) * packet.time_base)
        self._skipped |= place - self.last_byte > 256
        self.last_byte, self._reached = place + packet.size, max(self._reached, end)
        if not is_sound:
            return
        # A recorder that was paused leaves a gap in time too, but no bytes unread.
        gap = self._count and self._skipped and start - self._heard > 0.05
        if gap and self._kind in ("flac", "matroska"):
            raise _Broken("damaged")
        if self._kind == "flac" and end < self._heard - _SLACK:
            raise _Broken("joined to another file")
        self._first_byte = self._first_byte if self._count else place
        self._count, self._bytes = self._count + 1, self._bytes + packet.size
        self._heard, self._skipped = end, False

    def falls_short(self, container: Any, file: _Part) -> bool:
        """Where a header states no length, FFmpeg guesses one from the size of the file."""
        header = file.at(max(self._first_byte - 1500, 0), min(self._first_byte, 1500))
        if file.at(0, 4) == b"RF64":
            return self._bytes + 16 < _number(file.at(28, 8)) < 2**62
        if self._kind == "wav":
            stated = _number(header[-4:]) if header[-8:-4] == b"data" else 0
            return self._bytes + 16 < stated < _UNKNOWN_SIZE
        if self._kind == "mp3":
            frames = _XING_FRAMES.search(header)
            return bool(frames and self._count + 2 < int.from_bytes(frames[1], "big"))
        duration = container.duration if self._kind == "mov" else None
        if self._kind in ("aiff", "asf", "au", "flac", "matroska"):
            sizeless = SimpleNamespace(read=file.between(0, file.size).read)
            with contextlib.suppress(av.FFmpegError), _opened(sizeless) as again:
                duration = again.duration
        return self._reached + _SLACK < (duration or 0) / av.time_base


def _number(data: bytes) -> int:
    return int.from_bytes(data, "little")


def _mixed(frames: Iterator[av.AudioFrame]) -> Iterator[Block]:
    """The mean of the channels, in blocks. Their number and their rate may change on the way."""
    form: object = None
    converter: Any = None

    def converted(frame: av.AudioFrame | None) -> Iterator[Block]:
        for block in converter.resample(frame) if converter else ():
            channels = block.to_ndarray().reshape(block.samples, -1).T
            yield sum(channels[1:], channels[0]) / np.float32(len(channels)), block.sample_rate

    try:
        for frame in frames:
            own = (frame.layout.nb_channels, frame.layout.name, frame.format.name, frame.rate)
            if own != form:
                yield from converted(None)
                form, converter = own, av.AudioResampler("flt", frame_size=_BLOCK)
            frame.pts = None
            yield from converted(frame)
    except _Broken:
        yield from converted(None)
        raise
    yield from converted(None)
