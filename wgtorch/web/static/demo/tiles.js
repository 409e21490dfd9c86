// A picture of any size through a model that makes a picture, as in wgtorch/tasks/tiles.py.

/** @import { Image } from "../format.js" */

import { rowsOf } from "./answers.js";
import { holding } from "./lengths.js";
import { run, session } from "./page.js";

/** How many times larger the result is, each way. */
export const scaleOf = () => session.model.outputs[0].shape[2] / session.model.inputs[0].shape[2];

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

/** Each piece of the result, with its place there. @param {ImageData} picture */
export async function* redrawn(picture) {
  const { model, demo } = session;
  const image = /** @type {Image} */ (demo.image);
  const [scale, own] = [scaleOf(), [picture.width, picture.height]];
  const [wide, tall] = own.map((side, axis) => holding(image.sides[axis], side));
  const [columns, rows] = [wide, tall].map((n, axis) => [...cuts(own[axis], n, demo.task.margin)]);
  const shape = [model.inputs[0].shape[0], image.channels, tall, wide];
  let done = 0;
  for (const down of rows) {
    for (const across of columns) {
      const data = tile(picture, image, across.start, down.start, shape);
      const [result] = await run([{ data, shape }]);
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
  const values = new Float32Array(batch * channels * tall * wide);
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
