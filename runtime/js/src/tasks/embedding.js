// Sentence embeddings: one vector for a text.

/** @import { Session } from "./session.js" */
/** @typedef {{pooling: "mean" | "first" | "last" | "max" | "none", normalise: boolean, prompts?: Record<string, string>}} Settings */

import { need } from "../errors.js";
import { read } from "./inputs/text.js";
import { highest, rowsOf, sum } from "./scores.js";

export const OPTIONS = ["prompt", "promptName"];

/**
 * @param {Session<Settings>} session @param {string} text
 * @param {{prompt?: string, promptName?: string}} options
 */
export async function run(session, text, { prompt, promptName }) {
  const { pooling, normalise, prompts } = session.task;
  need(typeof (prompt ?? "") === "string", `prompt must be text, not ${prompt}.`);
  if (promptName !== undefined) {
    need(prompt === undefined, "Give a prompt or a prompt's name, not both.");
    const names = Object.keys(prompts ?? {});
    const known = `it has ${names.join(", ") || "none"}`;
    need(names.includes(promptName), `There is no prompt called '${promptName}': ${known}.`);
    prompt = prompts?.[promptName];
  }
  const { results, own, first } = await read(session, text, { prompt });
  const rows = rowsOf(results[0], undefined, false);
  const states = pooling === "none" ? rows : rows.slice(first, first + own.length);
  const vector = Array.from(states[pooling === "last" ? states.length - 1 : 0], (own, index) => {
    const column = states.map((state) => state[index]);
    if (pooling === "mean") return sum(column) / states.length;
    return pooling === "max" ? highest(column) : own;
  });
  const length = Math.max(Math.sqrt(sum(vector.map((value) => value ** 2))), 1e-12);
  return Float32Array.from(vector, (value) => (normalise ? value / length : value));
}
