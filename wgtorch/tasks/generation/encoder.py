"""A vision program on a device, and the features of the pictures that are still in use."""

from __future__ import annotations

import collections
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from wgtorch.errors import require
from wgtorch.ops.core.sizes import largest
from wgtorch.program.metadata import ImageSettings
from wgtorch.program.networks import Model
from wgtorch.program.steps import width_of
from wgtorch.program.vision import TEXT, VISION, Vision
from wgtorch.runtime.gpu.resident import GpuTensor
from wgtorch.runtime.gpu.runner import Runner
from wgtorch.tasks.generation.features import Prompt, Tile
from wgtorch.tasks.generation.pictures import as_tiles, digest_of, tiles_of, with_features

_RECENT_BYTES = 2**26
"""Of features that are kept although no KV cache holds their tokens."""
_GLANCE = 8, 8


class Encoder:
    """Features stay on the GPU, where a picture that comes again finds them."""

    def __init__(self, model: Model, device: Any) -> None:
        program, self._vision = model.programs[VISION], Vision.of(model.programs[TEXT])
        self._settings = ImageSettings.from_metadata(program.metadata)
        self._width = width_of(model.programs[TEXT])
        rows = self._vision.count, self._width
        made = [tuple(map(largest, program.tensor(index).shape)) for index in program.output_ids]
        problem = f"the vision program must make features of shape {list(rows)} from a tile"
        require(made == [rows] and program.inputs, problem)
        self._shape, *_ = program.input_shapes.values()
        self.runner = Runner(program, device)
        self._tiles = weakref.WeakValueDictionary[tuple[bytes, int], Tile]()
        self._glances = weakref.WeakKeyDictionary[Tile, bytes]()
        self._recent = collections.deque[Tile]()
        self._lock = threading.Lock()

    def encoded(self, prompt: Prompt) -> Prompt:
        with self._lock:
            try:
                return with_features(prompt, self._vision, self._encode)
            finally:
                self._wait()

    def close(self) -> None:
        self._recent.clear()
        self.runner.close()

    def _wait(self) -> None:
        """An overflow is raised here, and then no features are kept."""
        try:
            self.runner.wait()
        except BaseException:
            self._tiles.clear()
            self._recent.clear()
            raise

    def _encode(self, picture: Image.Image) -> Sequence[Tile]:
        # Hashing takes as long as a few tiles, so a picture that is plainly new starts them first.
        vision, glance = self._vision, picture.resize(_GLANCE, Image.Resampling.NEAREST).tobytes()
        digest = digest_of(picture) if glance in self._glances.values() else b""
        counts = vision.counts(picture.size)
        kept = [self._tiles.get((digest, number)) for number in range(len(counts))]
        if all(kept):
            return list(filter(None, kept))
        features = []
        given = tiles_of(picture, vision, self._shape, self._settings, self.runner.device)
        for inputs, count in zip(given, counts, strict=True):
            blank = np.zeros((count, self._width), np.float32)
            features.append(GpuTensor.from_numpy(blank, self.runner.device))
            self.runner.submit(*inputs, out=features[-1:])
        tiles = as_tiles(picture, digest or digest_of(picture), vision, features)
        self._glances[tiles[0]] = glance
        self._tiles.update((tile.key, tile) for tile in tiles)
        self._recent.extend(tiles)
        excess = sum(tile.count for tile in self._recent) - _RECENT_BYTES // (4 * self._width)
        while excess > 0:
            excess -= self._recent.popleft().count
        return tiles
