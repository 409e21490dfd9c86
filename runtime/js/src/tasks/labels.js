// Classification: the best labels for a text, a recording or a picture.

/** @import { Label } from "../../pipeline.js" */
/** @import { Task } from "../format.js" */
/** @import { Scores } from "./scores.js" */
/** @import { Session } from "./session.js" */

import { chances, rowsOf } from "./scores.js";

const READERS = {
  text: () => import("./inputs/text.js"),
  audio: () => import("./inputs/audio.js"),
  image: () => import("./inputs/images.js"),
};

/** @param {Task} task */
export const preload = (task) => READERS[task.reads]();

/** @param {Session<{scores: Scores}>} session @param {any} given @returns {Promise<Label[]>} */
export async function run(session, given, { top = 5 }) {
  const { results } = await (await preload(session.task)).read(session, given);
  const [logits] = rowsOf(results[0], results[0].shape[1]);
  const scores = chances(logits, session.task.scores);
  const best = [...scores.keys()].sort((a, b) => logits[b] - logits[a] || 0).slice(0, top);
  return best.map((index) => ({ label: session.nameOf(index), score: scores[index] }));
}
