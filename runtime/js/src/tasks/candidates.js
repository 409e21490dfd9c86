// Labels that are chosen at each call, and the sentences that a model reads in their place.

import { need } from "../errors.js";

/** @param {unknown} labels @param {unknown} template @returns {string[]} */
export function sentences(labels, template) {
  const isText = (/** @type {unknown} */ label) => typeof label === "string" && label.trim();
  const texts = Array.isArray(labels) && labels.length && Array.from(labels).every(isText);
  need(texts, "labels must be a list of one or more texts.");
  const parts = typeof template === "string" ? template.split("{}") : [];
  need(parts.length === 2, `The template needs one {} for the label, but is "${template}".`);
  return labels.map((label) => parts.join(label));
}

/**
 * The best first. Logits to sort them `by` tell apart the scores that round to 1.
 * @param {(index: number) => string} nameOf @param {number[]} scores @param {number} [top]
 * @param {ArrayLike<number>} by
 */
export function ranked(nameOf, scores, top, by = scores) {
  const best = [...scores.keys()].sort((a, b) => by[b] - by[a] || 0).slice(0, top);
  return best.map((index) => ({ label: nameOf(index), score: scores[index] }));
}
