"""An RGB picture that is resized on 8 bits and cut into squares, on the host or on the GPU.

Both give the same numbers, since torch's resizing is in integers once its weights are known.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from wgtorch.ops.core.sizes import ceil_div
from wgtorch.program.metadata import ImageSettings
from wgtorch.runtime.gpu import native
from wgtorch.runtime.gpu.device import Device
from wgtorch.runtime.gpu.loaded import USAGE
from wgtorch.runtime.gpu.resident import GpuTensor
from wgtorch.tasks.inputs.images import strips_of
from wgtorch.tasks.inputs.placement import Span
from wgtorch.tasks.inputs.resampling import fixed_point, resample, taps

_BINDINGS = """
@group(0) @binding(0) var<storage> pixels: array<u32>;
@group(0) @binding(1) var<storage> given: Given;
@group(0) @binding(2) var<storage, read_write> result: array<u32>;

@compute @workgroup_size(16, 8)"""
_RESIZE = f"""
// The table has a row for each pixel made: the first that it reads, and `taps` weights.
struct Given {{ size: vec2i, made: vec2i, axis: i32, bits: u32, taps: i32, table: array<i32> }}
{_BINDINGS}
fn main(@builtin(global_invocation_id) id: vec3u) {{
  let at = vec2i(id.xy);
  if (any(at >= given.made)) {{ return; }}
  let way = vec2i(1 - given.axis, given.axis);
  let row = dot(at, way) * (given.taps + 1);
  let first = at * way.yx + way * given.table[row];
  var sum = vec3i((1 << given.bits) / 2);
  for (var tap = 0; tap < given.taps; tap++) {{
    let read = min(first + way * tap, given.size - 1);
    let colour = (vec3u(pixels[read.y * given.size.x + read.x]) >> vec3u(0, 8, 16)) & vec3u(255);
    sum += given.table[row + 1 + tap] * vec3i(colour);
  }}
  let levels = vec3u(clamp(sum >> vec3u(given.bits), vec3i(0), vec3i(255)));
  result[at.y * given.made.x + at.x] = dot(levels, vec3u(1, 256, 65536));
}}"""
_CUT = f"""
struct Given {{ width: u32, side: u32, first: u32, count: u32, normalised: array<u32, 768> }}
{_BINDINGS}
fn main(@builtin(global_invocation_id) id: vec3u) {{
  let side = given.side;
  if (id.x >= side * side || id.y >= given.count) {{ return; }}
  let square = given.first + id.y;
  let columns = given.width / side;
  let at = vec2u(square % columns, square / columns) * side + vec2u(id.x % side, id.x / side);
  for (var channel = 0u; channel < 3u; channel++) {{
    let level = (pixels[at.y * given.width + at.x] >> (8u * channel)) & 255u;
    result[(3u * id.y + channel) * side * side + id.x] = given.normalised[256u * channel + level];
  }}
}}"""


@dataclass(frozen=True)
class Canvas:
    image: Image.Image
    settings: ImageSettings

    def resized(self, sides: Sequence[int]) -> Canvas:
        levels = resample(self.image, [Span(n, n, 0) for n in sides], self.settings)
        return replace(self, image=Image.fromarray(levels))

    def squares(self, side: int, first: int, count: int) -> Any:
        """[count, 3, side, side], normalised. They are numbered as one reads."""
        corners = (divmod(at, self.image.width // side) for at in range(first, first + count))
        boxes = ((x * side, y * side, (x + 1) * side, (y + 1) * side) for y, x in corners)
        levels = np.stack([np.asarray(self.image.crop(box)) for box in boxes])
        table = _normalised(self.settings)
        return np.stack([table[channel][levels[..., channel]] for channel in range(3)], 1)


@dataclass(frozen=True)
class GpuCanvas:
    """`pixels` has a word for each. Nothing here waits for the GPU."""

    device: Device
    pixels: GpuTensor
    settings: ImageSettings

    def resized(self, sides: Sequence[int]) -> GpuCanvas:
        canvas = self
        for axis, length in enumerate(sides):
            size = canvas.pixels.shape[::-1]
            if length != size[axis]:
                made = (size[0], length) if axis else (length, size[1])
                bits, table = _table(size[axis], length, self.settings.interpolation)
                given = [*size, *made, axis, bits, table.shape[1] - 1]
                canvas = replace(self, pixels=canvas._run(_RESIZE, given, table, made, made[::-1]))
        return canvas

    def squares(self, side: int, first: int, count: int) -> Any:
        given = [self.pixels.shape[1], side, first, count]
        table = _normalised(self.settings).view(np.int32)
        return self._run(_CUT, given, table, (side * side, count), (count, 3, side, side))

    def _run(
        self,
        shader: str,
        numbers: Sequence[int],
        table: NDArray[np.int32],
        threads: Sequence[int],
        shape: Sequence[int],
    ) -> GpuTensor:
        words = np.concatenate([numbers, table.ravel(), [0]], dtype=np.int32)
        gpu, given = self.device.gpu, GpuTensor.from_numpy(words, self.device)
        with self.device.reporting("resize a picture"):
            (pipeline,) = self.device.pipelines([shader])
            result = gpu.create_buffer(size=4 * int(np.prod(shape)), usage=USAGE)
            entries: Any = [
                {"binding": at, "resource": {"buffer": each, "offset": 0, "size": each.size}}
                for at, each in enumerate([self.pixels.buffer, given.buffer, result])
            ]
            bound = gpu.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)
            groups = ceil_div(threads[0], 16), ceil_div(threads[1], 8), 1
            native.submit(gpu, [native.Recording(gpu, (), [(pipeline, bound, groups)]).encode()])
        return GpuTensor(result, shape)


def resized(
    image: Image.Image,
    sizes: Sequence[Sequence[int]],
    settings: ImageSettings,
    device: Device | None,
) -> Canvas | GpuCanvas:
    """To each size in turn. Pillow's resizing stays on the host, as does too large a picture."""
    canvas: Canvas | GpuCanvas = Canvas(image, settings)
    most = 4 * max(*image.size, *map(max, sizes)) ** 2
    if device and settings.resampler == "torch" and most <= device.target.binding_bytes:
        canvas = GpuCanvas(device, _uploaded(image, device), settings)
    for sides in sizes:
        canvas = canvas.resized(sides)
    return canvas


def _uploaded(image: Image.Image, device: Device) -> GpuTensor:
    with device.reporting("upload a picture"):
        buffer, at = device.gpu.create_buffer(size=4 * image.width * image.height, usage=USAGE), 0
        for strip in strips_of(image):
            device.gpu.queue.write_buffer(buffer, at, strip)
            at += len(strip)
    return GpuTensor(buffer, image.size[::-1], "int32")


@functools.lru_cache(16)
def _table(own: int, made: int, interpolation: str) -> tuple[int, NDArray[np.int32]]:
    pixels, weights = taps(own, made, interpolation, antialias=True)
    bits, whole = fixed_point(weights)
    table = np.zeros((made, 1 + pixels.shape[1]), np.int32)
    # The taps before the first pixel have no weight, and the rest move up over them.
    rows, columns = whole.nonzero()
    table[rows, 1 + (pixels - pixels[:, :1])[rows, columns]] = whole[rows, columns]
    table[:, 0] = pixels[:, 0]
    return bits, table


def _normalised(settings: ImageSettings) -> NDArray[np.float32]:
    """For each channel and level."""
    mean, std = (np.array(each, np.float32)[:, None] for each in (settings.mean, settings.std))
    table: NDArray[Any] = (np.arange(256, dtype=np.float32) / 255 - mean) / std
    return np.broadcast_to(table, (3, 256))
