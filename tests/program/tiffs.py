"""Writes TIFF files of kinds that no one library will, each with the picture that it stands for."""

import struct
import zlib
from dataclasses import dataclass

import numpy as np

HEIGHT, WIDTH, TILE = 6, 20, 16
PHOTOMETRICS = {"white": 0, "black": 1, "rgb": 2, "palette": 3, "cmyk": 5, "ycbcr": 6}
EXTRAS = {"unused": 0, "premultiplied": 1, "alpha": 2, "unmarked": None}
FORMATS = {"u": 1, "i": 2, "f": 3}


@dataclass(frozen=True)
class Tiff:
    colour: str = "black"
    bits: int = 8
    extra: str | None = None
    planar: bool = False
    deflated: bool = False
    order: str = "<"
    tiled: bool = False
    reversed_bits: bool = False
    number: str = "u"

    def write(self, path, tags=None):
        """Returns the red, green, blue and alpha that the file means, from 0 to 1."""
        random, top = np.random.default_rng(0), 2 ** min(self.bits, 16) - 1
        count = {"rgb": 3, "ycbcr": 3, "cmyk": 4}.get(self.colour, 1)
        samples = random.integers(0, top + 1, (HEIGHT, WIDTH, count + bool(self.extra)))
        palette = random.integers(0, 65536, (3, top + 1)) if self.colour == "palette" else None
        alpha = np.ones((HEIGHT, WIDTH, 1))
        if self.extra in ("alpha", "premultiplied", "unmarked"):
            samples[..., -1] |= (top + 1) // 2
            alpha = samples[..., -1:] / top
        levels = samples[..., :count] / top
        if self.extra == "premultiplied":
            samples[..., :count] = np.rint(samples[..., :count] * alpha)
            levels = samples[..., :count] / top / alpha
        if self.colour == "white":
            levels = 1 - levels
        elif self.colour == "palette":
            levels = palette.T[samples[..., 0]] / 65535
        elif self.colour == "cmyk":
            levels = (1 - levels[..., :3]) * (1 - levels[..., 3:])
        elif self.colour == "ycbcr":
            matrix = [[1, 1, 1], [0, -0.344136, 1.772], [1.402, -0.714136, 0]]
            levels = ((levels - [0, 128 / 255, 128 / 255]) @ matrix).clip(0, 1)
        known = {320: palette.ravel() if self.colour == "palette" else None}
        known[530] = [1, 1] if self.colour == "ycbcr" else None
        self.store(path, samples, known | (tags or {}))
        return np.dstack([np.broadcast_to(levels, (HEIGHT, WIDTH, 3)), alpha])

    def store(self, path, samples, tags):
        depth = samples.shape[-1]
        planes = np.split(samples, depth, -1) if self.planar else [samples]
        if self.tiled:
            padded = [np.pad(p, [(0, TILE - HEIGHT), (0, -WIDTH % TILE), (0, 0)]) for p in planes]
            parts = [p[:, x : x + TILE] for p in padded for x in range(0, WIDTH, TILE)]
        else:
            parts = [p[y : y + 4] for p in planes for y in range(0, HEIGHT, 4)]
        pieces = [self._encode(part) for part in parts]
        sizes = [len(piece) for piece in pieces]
        offsets = 8 + np.cumsum([0, *sizes[:-1]])
        tiles = {322: [TILE], 323: [TILE], 324: offsets, 325: sizes}
        tags = {
            256: [WIDTH],
            257: [HEIGHT],
            258: [self.bits] * depth,
            259: [8 if self.deflated else 1],
            262: [PHOTOMETRICS[self.colour]],
            266: [1 + self.reversed_bits],
            277: [depth],
            284: [1 + self.planar],
            338: None if (extra := EXTRAS.get(self.extra)) is None else [extra],
            339: [FORMATS[self.number]] * depth,
            **(tiles if self.tiled else {273: offsets, 278: [4], 279: sizes}),
            **tags,
        }
        body, entries = b"".join(pieces) + bytes(sum(sizes) % 2), []
        for tag, values in sorted(item for item in tags.items() if item[1] is not None):
            kind, code = (4, "I") if tag in (254, 273, 279, 324, 325) else (3, "H")
            data = struct.pack(f"{self.order}{len(values)}{code}", *values)
            if len(data) > 4:
                body, data = body + data, struct.pack(f"{self.order}I", 8 + len(body))
            entries.append(struct.pack(f"{self.order}HHI4s", tag, kind, len(values), data))
        mark = b"II" if self.order == "<" else b"MM"
        head = struct.pack(f"{self.order}2sHI", mark, 42, 8 + len(body))
        listing = struct.pack(f"{self.order}H", len(entries)) + b"".join(entries)
        path.write_bytes(head + body + listing + bytes(4))

    def _encode(self, part):
        if self.bits in (8, 16, 32, 64):
            data = part.astype(f"{self.order}{self.number}{self.bits // 8}").tobytes()
        else:
            bits = part[..., None] >> np.arange(self.bits)[::-1] & 1
            data = np.packbits(bits.reshape(len(part), -1), axis=1).tobytes()
        data = zlib.compress(data) if self.deflated else data
        if self.reversed_bits:
            data = np.packbits(np.unpackbits(bytearray(data)), bitorder="little").tobytes()
        return data
