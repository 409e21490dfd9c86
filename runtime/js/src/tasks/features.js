// Image features: one vector for a picture, from a model with no head.

/** @import { Picture } from "../../pipeline.js" */
/** @import { Session } from "./session.js" */

import { read } from "./inputs/images.js";
import { rowsOf } from "./scores.js";

/** @param {Session<{pooled: number}>} session @param {Picture} given */
export async function run(session, given) {
  const result = (await read(session, given)).results[session.task.pooled];
  return Float32Array.from(rowsOf(result, result.shape[1], false)[0]);
}
