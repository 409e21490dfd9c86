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
from wgtorch.program.metadata import ImageSettings
from wgtorch.program.networks import Model
from wgtorch.program.steps import FEATURES
from wgtorch.program.vision import TEXT, VISION, Vision
from wgtorch.runtime.gpu.resident import GpuTensor
from wgtorch.runtime.gpu.runner import Runner
from wgtorch.tasks.generation.features import Prompt, Tile
from wgtorch.tasks.generation.pictures import digest_of, tiles_of, with_features

_RECENT_BYTES = 2**26
"""Of features that are kept although no KV cache holds their tokens."""


class Encoder:
    """Features stay on the GPU, where a picture that comes again finds them."""

    def __init__(self, model: Model, device: Any) -> None:
        program, self._vision = model.programs[VISION], Vision.of(model.programs[TEXT])
        self._settings = ImageSettings.from_metadata(program.metadata)
        self._rows = self._vision.count, model.programs[TEXT].input_shapes[FEATURES][1]
        made = [port.shape for port in program.outputs.values()]
        problem = f"the vision program must make features of shape {list(self._rows)} from a tile"
        require(made == [self._rows] and len(program.inputs) == 1, problem)
        (self._shape,) = program.input_shapes.values()
        self.runner = Runner(program, device)
        self._tiles = weakref.WeakValueDictionary[tuple[bytes, int], Tile]()
        room = _RECENT_BYTES // (4 * self._rows[0] * self._rows[1])
        self._recent = collections.deque[Tile](maxlen=room)
        self._lock = threading.Lock()

    def encoded(self, prompt: Prompt) -> Prompt:
        with self._lock:
            return with_features(prompt, self._vision, self._encode)

    def close(self) -> None:
        self._recent.clear()
        self.runner.close()

    def _encode(self, picture: Image.Image) -> Sequence[Tile]:
        vision, digest = self._vision, digest_of(picture)
        columns, rows = vision.tiling.grid(picture.size) if vision.tiling else (0, 0)
        kept = [self._tiles.get((digest, number)) for number in range(columns * rows + 1)]
        if all(kept):
            return list(filter(None, kept))
        tiles = []
        for number, pixels in enumerate(tiles_of(picture, vision, self._shape, self._settings)):
            features = GpuTensor.from_numpy(np.zeros(self._rows, np.float32), self.runner.device)
            self.runner.submit(pixels, out=[features])
            tiles.append(Tile((digest, number), features, vision.count, vision.both_ways))
        self.runner.wait()  # An overflow is raised here, and its features are not kept.
        self._tiles.update((tile.key, tile) for tile in tiles)
        self._recent.extend(tiles)
        return tiles
