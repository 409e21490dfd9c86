// From a model's numbers to labels, as in wgtorch/tasks/answers.py.

/** @import { Task } from "../format.js" */

import { session } from "./page.js";

/** @param {number} label */
export const nameOf = (label) => session.model.labels[label] ?? `class ${label}`;

/**
 * The rows along the last axis of a result's first item. NaN or infinity is refused, but minus
 * infinity among `scores` is how a model rules a class out.
 * @param {(Float32Array | Int32Array) & {shape: number[]}} result
 */
export function rowsOf(result, width = result.shape[result.shape.length - 1], scores = true) {
  const rows = Array.from({ length: result.length / result.shape[0] / width }, (_, row) =>
    result.subarray(row * width, (row + 1) * width),
  );
  for (const row of rows) {
    if (!(scores ? Number.isFinite(highest(row)) : row.every(Number.isFinite))) {
      throw new Error("The model's output holds NaN or infinity.");
    }
  }
  return rows;
}

/** @param {Iterable<number>} values */
export function highest(values) {
  let most = -Infinity;
  for (const value of values) most = Math.max(most, value);
  return most;
}

/**
 * Where no function is recorded, probabilities are left as they are.
 * @param {ArrayLike<number>} logits @param {Task["scores"]} scores
 */
export function chances(logits, scores) {
  const values = Array.from(logits);
  const most = highest(values);
  if (!scores) {
    const lone = values.length === 1;
    const whole = lone ? most <= 1 : Math.abs(sum(values) - 1) <= 1e-2;
    scores = whole && values.every((value) => value >= 0) ? "none" : lone ? "sigmoid" : "softmax";
  }
  if (scores === "none") return values;
  if (scores === "sigmoid") return values.map((value) => 1 / (1 + Math.exp(-value)));
  const total = sum(values.map((value) => Math.exp(value - most)));
  return values.map((value) => Math.exp(value - most) / total);
}

/** @param {ArrayLike<number>} logits @param {Task} task */
export function topLabels(logits, task, count = 5) {
  const scores = chances(logits, task.scores);
  const best = [...scores.keys()].sort((a, b) => logits[b] - logits[a] || 0).slice(0, count);
  return best.map((label) => ({ name: nameOf(label), score: scores[label] }));
}

/** @param {number[]} values */
export const sum = (values) => values.reduce((total, value) => total + value, 0);
