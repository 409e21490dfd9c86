// Semantic segmentation: a class for each pixel.

/** @import { CallOptions, Picture } from "../../pipeline.js" */
/** @import { Session } from "./session.js" */

import { read } from "./inputs/images.js";
import { enlarging, weighed } from "./inputs/resampling.js";
import { rowsOf } from "./scores.js";

export const OPTIONS = ["outputs"];
/** For minus infinity, which a weight of 0 would turn into NaN. */
const RULED_OUT = -1e30;

/** @param {Session} session @param {Picture} given @param {CallOptions} options */
export async function run(session, given, { outputs }) {
  const { results, seen } = await read(session, given, outputs);
  if (outputs) return [];
  const { shape, length } = results[0];
  const [height, width] = shape.slice(-2);
  const [scores] = rowsOf(results[0], length / shape[0]);
  const planes = Array.from({ length: scores.length / (height * width) }, (_, at) =>
    scores
      .subarray(at * height * width, (at + 1) * height * width)
      .map((x) => Math.max(x, RULED_OUT)),
  );
  if (planes.length === 1) {
    // One channel holds a probability, or else a logit.
    const even = planes[0].every((value) => value >= 0 && value <= 1) ? 0.5 : 0;
    planes.unshift(new Float32Array(height * width).fill(even));
  }
  const [across, down] = enlarging(shape, seen, "bilinear");
  const mask = new Int32Array(seen.width * seen.height);
  const rows = planes.map(() => new Float64Array(width));
  for (let y = 0; y < seen.height; y++) {
    for (const [label, row] of rows.entries()) {
      for (let x = 0; x < width; x++) row[x] = weighed(planes[label], x, width, down[y]);
    }
    /** @type {number[]} */
    let labels = [];
    for (let x = 0; x < seen.width; x++) {
      const [first, { length: count }] = across[x];
      if (first !== across[x - 1]?.[0] || count !== across[x - 1][1].length) {
        labels = rivals(rows, first, first + count - 1);
      }
      let best = -Infinity;
      for (const label of labels) {
        const score = weighed(rows[label], 0, 1, across[x]);
        if (score <= best) continue;
        best = score;
        mask[y * seen.width + x] = label;
      }
    }
  }
  return Object.assign(mask, { shape: [seen.height, seen.width] });
}

/**
 * The few classes that can win anywhere between two neighbouring columns.
 * @param {Float64Array[]} rows @param {number} left @param {number} right
 */
function rivals(rows, left, right) {
  const bar = rows.reduce(
    (most, row) => Math.max(most, Math.min(row[left], row[right])),
    -Infinity,
  );
  return [...rows.keys()].filter((at) => Math.max(rows[at][left], rows[at][right]) >= bar);
}
