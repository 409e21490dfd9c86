// From a model's logits to probabilities.

/** @import { Result } from "./session.js" */
/** @typedef {"softmax" | "sigmoid" | "none" | null} Scores */

import { need } from "../errors.js";

/**
 * The rows along the last axis of a result's first item. NaN or infinity is refused, but minus
 * infinity among `scores` is how a model rules a class out.
 * @param {Result} result
 */
export function rowsOf(result, width = result.shape[result.shape.length - 1], scores = true) {
  const rows = Array.from({ length: result.length / result.shape[0] / width }, (_, row) =>
    result.subarray(row * width, (row + 1) * width),
  );
  for (const row of rows) {
    const finite = scores ? Number.isFinite(highest(row)) : row.every(Number.isFinite);
    need(finite, "The model's output holds NaN or infinity.");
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
 * @param {ArrayLike<number>} logits @param {Scores} scores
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

/** @param {number[]} values */
export const sum = (values) => values.reduce((total, value) => total + value, 0);
