// Decoding latents in overlapping tiles, by the rules of diffusers' enable_tiling. It is the twin
// of tiled_decoding.py.

/** @import { Result, Session } from "./session.js" */

/** Neighbours share one part in this many. */
const OVERLAP = 4;

/** Height x width x 3. @param {Session} decoder @param {Result} latents */
export async function inTiles(decoder, latents) {
  const [[{ shape: largest }], [output]] = [decoder.model.inputs, decoder.model.outputs];
  const [side, scale] = [Math.max(largest[2], largest[3]), output.shape[0] / largest[2]];
  (decoder.call.onTiled ?? console.warn)(
    `This device has no room for the whole picture, so it is decoded in tiles of ${side * scale} pixels.`,
  );
  const [, , height, width] = latents.shape;
  const stride = side - side / OVERLAP;
  const [kept, overlap] = [stride * scale, (side - stride) * scale];
  const shape = [height * scale, width * scale, 3];
  const picture = Object.assign(new Float32Array(shape[0] * shape[1] * 3), { shape });
  /** The latest tile of each column. @type {Result[]} */
  const latest = [];
  for (let top = 0; top < height; top += stride) {
    for (let left = 0, column = 0; left < width; left += stride, column++) {
      const [tile] = await decoder.run([cropped(latents, top, left, side)]);
      if (top) fadeIn(latest[column], tile, 0, overlap);
      if (left) fadeIn(latest[column - 1], tile, 1, overlap);
      latest[column] = tile;
      const [tall, wide] = tile.shape;
      for (let y = 0; y < Math.min(tall, kept); y++) {
        const line = tile.subarray(3 * y * wide, 3 * (y * wide + Math.min(wide, kept)));
        picture.set(line, 3 * ((top * scale + y) * shape[1] + left * scale));
      }
    }
  }
  return picture;
}

/** @param {Result} latents @param {number} top @param {number} left @param {number} side */
function cropped(latents, top, left, side) {
  const [, channels, height, width] = latents.shape;
  const [tall, wide] = [Math.min(side, height - top), Math.min(side, width - left)];
  const data = new Float32Array(channels * tall * wide);
  for (let line = 0; line < channels * tall; line++) {
    const start = (Math.floor(line / tall) * height + top + (line % tall)) * width + left;
    data.set(latents.subarray(start, start + wide), line * wide);
  }
  return { data, shape: [1, channels, tall, wide] };
}

/**
 * In place, from the last lines of the tile before it along an axis.
 * @param {Result} before @param {Result} tile @param {0 | 1} axis @param {number} overlap
 */
function fadeIn(before, tile, axis, overlap) {
  const count = Math.min(before.shape[axis], tile.shape[axis], overlap);
  /** @param {Result} of @param {number} line @param {number} along */
  const place = ({ shape }, line, along) =>
    3 * (axis ? along * shape[1] + line : line * shape[1] + along);
  for (let line = 0; line < count; line++) {
    const share = line / count;
    for (let along = 0; along < tile.shape[1 - axis]; along++) {
      const from = place(before, before.shape[axis] - count + line, along);
      const to = place(tile, line, along);
      for (let c = 0; c < 3; c++)
        tile[to + c] = (1 - share) * before[from + c] + share * tile[to + c];
    }
  }
}
