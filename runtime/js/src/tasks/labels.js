// Classification: the best labels for a text, a recording or a picture.

/** @import { CallOptions, Label } from "../../pipeline.js" */
/** @import { Task } from "../format.js" */
/** @import { Scores } from "./scores.js" */
/** @import { Session } from "./session.js" */

import { imported, need } from "../errors.js";
import { ranked, sentences } from "./candidates.js";
import { chances, rowsOf } from "./scores.js";

export const OPTIONS = ["labels", "template", "multiLabel"];
const TEMPLATE = "This example is {}.";
const READERS = {
  text: () => import("./inputs/text.js"),
  audio: () => import("./inputs/audio.js"),
  image: () => import("./inputs/images.js"),
};

/** @param {Task} task */
export const preload = (task) => READERS[task.reads]();

/**
 * @param {Session<{scores: Scores}>} session @param {any} given @param {CallOptions} options
 * @returns {Promise<Label[]>}
 */
export async function run(session, given, { top, labels, template, multiLabel }) {
  if (labels !== undefined) {
    const hypotheses = sentences(labels, template ?? TEMPLATE);
    const { entailed } = await imported(import("./entailment.js"));
    const scores = await entailed(session, given, hypotheses, Boolean(multiLabel));
    return ranked((index) => labels[index], scores, top);
  }
  need((template ?? multiLabel) === undefined, "template and multiLabel need labels.");
  const { results } = await (await preload(session.task)).read(session, given);
  const [logits] = rowsOf(results[0], results[0].shape[1]);
  const scores = chances(logits, session.task.scores);
  return ranked((index) => session.nameOf(index), scores, top ?? 5, logits);
}
