// A bitmap's own pixels.

/** @import { Model } from "../../../wgtorch.js" */

import { engineOf } from "../../load.js";

const PIECE = 1024;

/**
 * Read through the GPU, since a canvas loses the colours under transparent pixels.
 * @param {Model} model @param {ImageBitmap} source
 */
export async function pixelsOf(model, source) {
  const { gpu } = engineOf(model);
  const { device } = gpu;
  const picture = new ImageData(source.width, source.height);
  const { COPY_DST, COPY_SRC, RENDER_ATTACHMENT } = GPUTextureUsage;
  const usage = COPY_DST | COPY_SRC | RENDER_ATTACHMENT;
  const texture = gpu.own(
    device.createTexture({ size: [PIECE, PIECE], format: "rgba8unorm", usage }),
  );
  const buffer = gpu.buffer(4 * PIECE * PIECE, GPUBufferUsage.COPY_DST | GPUBufferUsage.MAP_READ);
  try {
    for (let y = 0; y < picture.height; y += PIECE) {
      for (let x = 0; x < picture.width; x += PIECE) {
        const size = [Math.min(PIECE, picture.width - x), Math.min(PIECE, picture.height - y)];
        await gpu.guard("Reading the picture", () => {
          device.queue.copyExternalImageToTexture({ source, origin: [x, y] }, { texture }, size);
          const encoder = device.createCommandEncoder();
          encoder.copyTextureToBuffer({ texture }, { buffer, bytesPerRow: 4 * PIECE }, size);
          device.queue.submit([encoder.finish()]);
          return buffer.mapAsync(GPUMapMode.READ);
        });
        const bytes = new Uint8Array(buffer.getMappedRange());
        for (let row = 0; row < size[1]; row++) {
          const line = bytes.subarray(4 * row * PIECE, 4 * (row * PIECE + size[0]));
          picture.data.set(line, 4 * ((y + row) * picture.width + x));
        }
        buffer.unmap();
      }
    }
  } finally {
    gpu.free(texture);
    gpu.free(buffer);
  }
  return picture;
}
