// Sentence embeddings: one vector for a text.

/** @import { Session } from "./session.js" */
/** @typedef {{pooling: "mean" | "first" | "last" | "max" | "none", normalise: boolean}} Settings */

import { read } from "./inputs/text.js";
import { highest, rowsOf, sum } from "./scores.js";

/** @param {Session<Settings>} session @param {string} text */
export async function run(session, text) {
  const { pooling, normalise } = session.task;
  const { results, ids } = await read(session, text);
  const states = rowsOf(results[0], undefined, false).slice(0, ids.length);
  const vector = Array.from(states[pooling === "last" ? states.length - 1 : 0], (own, index) => {
    const column = states.map((state) => state[index]);
    if (pooling === "mean") return sum(column) / states.length;
    return pooling === "max" ? highest(column) : own;
  });
  const length = Math.max(Math.sqrt(sum(vector.map((value) => value ** 2))), 1e-12);
  return Float32Array.from(vector, (value) => (normalise ? value / length : value));
}
