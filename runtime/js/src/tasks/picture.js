// Picture to picture, as in upscaling: one of any size goes through the model in tiles.

/** @import { CallOptions, Picture } from "../../pipeline.js" */
/** @import { Image } from "../format.js" */
/** @import { Filter } from "./inputs/resampling.js" */
/** @import { Session } from "./session.js" */

import { need } from "../errors.js";
import { loadPicture } from "./inputs/image_files.js";
import { holding } from "./inputs/lengths.js";
import { pixelsOf } from "./inputs/pixels.js";
import { resize, taps } from "./inputs/resampling.js";
import { rowsOf } from "./scores.js";

export const OPTIONS = ["onTile"];
/** What a canvas holds in every browser but Safari on a phone. */
const MOST = { side: 16384, pixels: 2 ** 27 };

/**
 * The result is taken to be scaled as the input is. Transparency is carried over.
 * @param {Session<{margin: number, window: number}>} session @param {Picture} given @param {CallOptions} options
 */
export async function run(session, given, { onTile, onProgress }) {
  const { inputs, outputs } = session.model;
  const scale = outputs[0].shape[2] / inputs[0].shape[2];
  const bitmap = await loadPicture(given);
  try {
    const [wide, tall] = [scale * bitmap.width, scale * bitmap.height];
    const fits = Math.max(wide, tall) <= MOST.side && wide * tall <= MOST.pixels;
    need(fits, `The result would be ${wide} × ${tall}, which is too large for a page.`);
    const picture = await pixelsOf(session.model, bitmap);
    const drawn = new ImageData(wide, tall);
    const alpha = alphaOf(picture, wide, tall);
    for (let pixel = 0; pixel < alpha.length; pixel++) drawn.data[4 * pixel + 3] = alpha[pixel];
    for await (const { piece, x, y, done, total } of tiles(session, picture, scale)) {
      for (let row = 0, at = 0; row < piece.height; row++) {
        const start = 4 * ((y + row) * wide + x);
        for (let n = 0; n < 4 * piece.width; n++, at++) {
          if (n % 4 < 3) drawn.data[start + n] = piece.data[at];
        }
      }
      onTile?.({ piece, x, y });
      onProgress?.({ done, total });
    }
    return drawn;
  } finally {
    bitmap.close();
  }
}

/** Enlarged as Pillow does it. @param {ImageData} picture @param {number} wide @param {number} tall */
function alphaOf({ data, width, height }, wide, tall) {
  const alpha = data.filter((_, at) => at % 4 === 3);
  if (alpha.every((level) => level === 255)) return new Uint8Array(wide * tall).fill(255);
  /** @type {Filter} */
  const filter = { interpolation: "bilinear", resampler: "pillow", antialias: true };
  return resize(alpha, width, taps(width, wide, filter), taps(height, tall, filter), Math.round);
}

/**
 * Along one axis, a tile begins at `start` and supplies the result from `first` to `end`.
 * @param {number} side @param {number} tile @param {number} wanted
 */
function* cuts(side, tile, wanted) {
  const margin = Math.min(wanted, Math.floor(tile / 4));
  for (let first = 0; first < side; ) {
    const start = Math.max(Math.min(first - margin, side - tile), 0);
    const end = start + tile >= side ? side : start + tile - margin;
    yield { start, first, end };
    first = end;
  }
}

/**
 * Each piece of the result, with its place there.
 * @param {Session<{margin: number, window: number}>} session @param {ImageData} picture @param {number} scale
 */
async function* tiles(session, picture, scale) {
  const { image, margin, window } = session.task;
  const own = [picture.width, picture.height];
  // A picture that fits one tile is not split in two for the sake of its padding.
  const padded = own.map((side, axis) => {
    const [next, { max }] = [
      window ? (Math.floor(side / window) + 1) * window : side,
      image.sides[axis],
    ];
    return side <= max ? Math.min(next, max) : next;
  });
  const [wide, tall] = padded.map((side, axis) => holding(image.sides[axis], side));
  const [columns, rows] = [wide, tall].map((length, axis) =>
    [...cuts(padded[axis], length, margin)]
      .filter(({ first }) => first < own[axis])
      .map((cut) => ({ ...cut, end: Math.min(cut.end, own[axis]) })),
  );
  const shape = [session.model.inputs[0].shape[0], image.channels, tall, wide];
  let done = 0;
  for (const down of rows) {
    for (const across of columns) {
      const data = tile(picture, image, across.start, down.start, shape);
      const [result] = await session.run([{ data, shape }]);
      const [, channels, height, width] = result.shape;
      const lines = rowsOf(result, width, false);
      const [left, top] = [across, down].map(({ start, first }) => scale * (first - start));
      const piece = new ImageData(
        scale * (across.end - across.first),
        scale * (down.end - down.first),
      );
      piece.data.fill(255);
      for (let channel = 0; channel < 3; channel++) {
        const source = channel % channels;
        const [mean, std] = [image.mean[source], image.std[source]];
        for (let y = 0, at = channel; y < piece.height; y++) {
          const line = lines[source * height + top + y];
          for (let x = 0; x < piece.width; x++, at += 4) {
            piece.data[at] = (line[left + x] * std + mean) * 255;
          }
        }
      }
      const total = rows.length * columns.length;
      yield { piece, x: scale * across.first, y: scale * down.first, done: ++done, total };
    }
  }
}

/**
 * A picture that is smaller than the tile is mirrored to fill it.
 * @param {ImageData} picture @param {Image} image @param {number} left @param {number} top
 * @param {number[]} shape
 */
function tile({ data, width, height }, image, left, top, [batch, channels, tall, wide]) {
  /** @param {number} at @param {number} side */
  const mirrored = (at, side) => Math.min(at % (2 * side), 2 * side - 1 - (at % (2 * side)));
  const values = new (image.integer ? Int32Array : Float32Array)(batch * channels * tall * wide);
  for (let channel = 0, index = 0; channel < channels; channel++) {
    for (let y = 0; y < tall; y++) {
      for (let x = 0; x < wide; x++) {
        const at = 4 * (mirrored(top + y, height) * width + mirrored(left + x, width));
        const level =
          channels === 1
            ? Math.round(0.299 * data[at] + 0.587 * data[at + 1] + 0.114 * data[at + 2])
            : data[at + channel];
        values[index++] = image.integer
          ? level
          : (level / 255 - image.mean[channel]) / image.std[channel];
      }
    }
  }
  return values;
}
