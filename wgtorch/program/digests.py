"""The digests of a weights file.

One core takes a second to hash a gigabyte or two. So a large file also has a digest of the
digests of its pieces, which every core can help to check.
"""

from __future__ import annotations

import hashlib
import threading

PIECE_BYTES = 2**22
_FEWEST_PIECES = 8


def tree_of(sha256: str, pieces: bytes) -> str:
    """It covers the plain digest too, so it stands for that only in the file it was made for."""
    return hashlib.sha256(sha256.encode(errors="replace") + pieces).hexdigest()


class Digests:
    """Of a file as it is written."""

    def __init__(self) -> None:
        self._whole, self._room = hashlib.sha256(), 0
        self._pieces: list[hashlib._Hash] = []

    def update(self, data: bytes | memoryview) -> None:
        if len(data) < PIECE_BYTES:
            self._whole.update(data)
            self._update_pieces(data)
            return
        beside = threading.Thread(target=self._whole.update, args=[data])
        beside.start()
        self._update_pieces(data)
        beside.join()

    def _update_pieces(self, data: bytes | memoryview) -> None:
        while data:
            if not self._room:
                self._pieces.append(hashlib.sha256())
                self._room = PIECE_BYTES
            part, data = data[: self._room], data[self._room :]
            self._pieces[-1].update(part)
            self._room -= len(part)

    def members(self) -> dict[str, str | None]:
        whole = self._whole.hexdigest()
        tree = tree_of(whole, b"".join(piece.digest() for piece in self._pieces))
        is_large = len(self._pieces) >= _FEWEST_PIECES
        return {"weightsSha256": whole, "weightsTreeSha256": tree if is_large else None}
