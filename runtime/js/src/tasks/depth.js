// Depth estimation: a distance for each pixel.

/** @import { CallOptions, Picture } from "../../pipeline.js" */
/** @import { Session } from "./session.js" */

import { read } from "./inputs/images.js";
import { enlarging, resize } from "./inputs/resampling.js";
import { rowsOf } from "./scores.js";

export const OPTIONS = ["outputs"];

/** @param {Session} session @param {Picture} given @param {CallOptions} options */
export async function run(session, given, { outputs }) {
  const { results, seen } = await read(session, given, outputs);
  if (outputs) return [];
  const { shape, length } = results[0];
  const [small] = rowsOf(results[0], length / shape[0], false);
  const [across, down] = enlarging(shape, seen, "bicubic");
  const depth = resize(small, shape[shape.length - 1], across, down);
  return Object.assign(depth, { shape: [seen.height, seen.width] });
}
