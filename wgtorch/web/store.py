"""A bundle's data files, named by their contents so that browsers can cache them for ever."""

from __future__ import annotations

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from numpy.typing import NDArray

Json = dict[str, Any]

FILE_BYTES = 2**22
"""A page holds a few in memory at once, and fetches one again if any of its weights change."""


def describe(path: str, content: bytes) -> Json:
    """What a reader needs to know that it got the right file."""
    return {"path": path, "size": len(content), "sha256": hashlib.sha256(content).hexdigest()}


def files_in(record: object) -> dict[str, int]:
    """The size of each file that a part of the manifest names, by its path."""
    if isinstance(record, dict) and {"path", "sha256"} <= record.keys():
        return {record["path"]: record["size"]}
    if not isinstance(record, dict | list):
        return {}
    parts = record.values() if isinstance(record, dict) else record
    return {path: size for part in parts for path, size in files_in(part).items()}


def in_camel_case(fields: Any) -> Json:
    """A mapping, or its pairs, with the names that JavaScript would give them."""
    return {re.sub("_(.)", lambda at: at[1].upper(), k): v for k, v in dict(fields).items()}


class Store:
    """Packs arrays into files, for readers that each need some of them.

    Equal arrays are stored once. A file holds only arrays that have the same readers, so no
    visitor downloads a byte that is meant for another device or precision.
    """

    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}
        self._pieces: dict[bytes, bytes] = {}
        self._wants: dict[Hashable, list[tuple[bytes, int, int]]] = defaultdict(list)
        self._places: dict[bytes, tuple[Json, int]] = {}
        self._sizes: dict[bytes, int] = {}

    def add_file(self, content: bytes, suffix: str) -> Json:
        file = describe("", content)
        file["path"] = f"data/{file['sha256'][:20]}{suffix}"
        self.files[file["path"]] = content
        return file

    def add_json(self, document: Json) -> Json:
        text = json.dumps(document, separators=(",", ":"), allow_nan=False)
        return self.add_file(text.encode(), ".json")

    def add_array(
        self, reader: Hashable, array: NDArray[Any], destination: int, offset: int = 0
    ) -> None:
        self.want(reader, self.keep(array), destination, offset)

    def keep(self, array: NDArray[Any]) -> list[bytes]:
        """The digests of an array's pieces."""
        content = array.tobytes()
        content += bytes(-len(content) % 4)  # WebGPU copies whole words.
        pieces = [content[at : at + FILE_BYTES] for at in range(0, len(content), FILE_BYTES)]
        digests = [hashlib.sha256(piece).digest() for piece in pieces]
        self._pieces.update(zip(digests, pieces, strict=True))
        return digests

    def want(self, reader: Hashable, digests: list[bytes], destination: int, offset: int) -> None:
        """Note that a reader wants a kept array at a byte offset in one of its destinations."""
        for position, digest in enumerate(digests):
            self._wants[reader].append((digest, destination, offset + position * FILE_BYTES))

    def pack(self) -> None:
        """Make the files, once every array has been added."""
        readers: dict[bytes, set[Hashable]] = defaultdict(set)
        for reader, wants in self._wants.items():
            for digest, _, _ in wants:
                readers[digest].add(reader)
        shelves: dict[frozenset[Hashable], list[bytes]] = defaultdict(list)
        for digest, wanted_by in readers.items():
            shelves[frozenset(wanted_by)].append(digest)
        self._sizes = {digest: len(piece) for digest, piece in self._pieces.items()}
        for digests in shelves.values():
            starts: dict[bytes, int] = {}
            end = 0
            for digest in digests:
                if end + self._sizes[digest] > FILE_BYTES:
                    self._close(starts)
                    starts, end = {}, 0
                starts[digest] = end
                end += self._sizes[digest]
            self._close(starts)

    def _close(self, starts: dict[bytes, int]) -> None:
        file = self.add_file(b"".join(self._pieces.pop(digest) for digest in starts), ".bin")
        self._places |= {digest: (file, start) for digest, start in starts.items()}

    def transfers(self, reader: Hashable) -> list[Json]:
        """The files that a reader downloads, and the copies that it makes from each."""
        transfers: dict[str, Json] = {}
        for digest, destination, offset in self._wants[reader]:
            file, start = self._places[digest]
            transfer = transfers.setdefault(file["path"], {"file": file, "copies": []})
            transfer["copies"].append([start, destination, offset, self._sizes[digest]])
        return list(transfers.values())
