// CLIP and its kin: pictures and texts as embeddings in one space, and labels by their nearness.

/** @import { CallOptions } from "../../pipeline.js" */
/** @import { Result, Session } from "./session.js" */

import { need } from "../errors.js";
import { ranked, sentences } from "./candidates.js";
import { read as look } from "./inputs/images.js";
import { read } from "./inputs/text.js";
import { chances, rowsOf } from "./scores.js";

export const OPTIONS = ["labels", "template", "embed"];

/** Each sentence's embedding, so that a stream of pictures reads them once. */
const latestLabels = () => ({ vectors: /** @type {Map<string, Float32Array>} */ (new Map()) });

/** @param {Session} session @param {any} given @param {CallOptions} options */
export async function run(session, given, { labels, template, top, embed }) {
  const { task } = session;
  /** @param {unknown} text */
  const ofText = async (text) => unit(await read(session.program("text"), text));
  const ofPicture = async () => unit(await look(session.program("vision"), given));
  need(
    [undefined, "text", "picture"].includes(embed),
    `embed is "text" or "picture", not ${embed}.`,
  );
  if (labels === undefined) {
    need(template === undefined, "A template needs labels.");
    return (embed ? embed === "text" : typeof given === "string") ? ofText(given) : ofPicture();
  }
  need(!embed, "Give labels or embed, not both.");
  const texts = sentences(labels, template ?? task.template);
  const latest = session.kept(latestLabels);
  const vectors = new Map();
  for (const text of texts) vectors.set(text, latest.vectors.get(text) ?? (await ofText(text)));
  latest.vectors = vectors;
  const picture = await ofPicture();
  const logits = texts.map((text) => task.scale * dot(vectors.get(text), picture) + task.bias);
  return ranked((index) => labels[index], chances(logits, task.scores), top, logits);
}

/** @param {Float32Array} a @param {Float32Array} b */
const dot = (a, b) => a.reduce((sum, value, index) => sum + value * b[index], 0);

/** @param {{results: Result[]}} _ */
function unit({ results: [result] }) {
  const [vector] = rowsOf(result, result.shape[1], false);
  const length = Math.max(Math.hypot(...vector), 1e-12);
  return Float32Array.from(vector, (value) => value / length);
}
