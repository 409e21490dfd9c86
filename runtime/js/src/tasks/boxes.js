// Object detection: from a detector's outputs to boxes on the picture.

/** @import { Box as Placed, Picture } from "../../pipeline.js" */
/** @import { Scores } from "./scores.js" */
/** @import { Result, Session } from "./session.js" */
/** @typedef {{layout: "rows" | "queries", scores: Scores, most: number}} Task */
/** @typedef {{label: number, score: number, corners: number[]}} Box x1, y1, x2, y2: 0 to 1. */

import { need } from "../errors.js";
import { read } from "./inputs/images.js";
import { chances, highest, rowsOf } from "./scores.js";

const MOST_OVERLAP = 0.5;

/** @param {Session<Task>} session @param {Picture} given @returns {Promise<Placed[]>} */
export async function run(session, given, { threshold = 0.5 }) {
  const hint = threshold <= 100 ? `: for ${threshold}%, give ${threshold / 100}` : "";
  const problem = `The threshold is a score from 0 to 1, not ${threshold}${hint}.`;
  need(threshold <= 1 || session.task.scores === "none", problem);
  const { results, seen, size } = await read(session, given);
  // Queries are fractions of the picture, however it was padded.
  const whole = session.task.layout === "queries";
  const { x, y, width, height } = whole ? { ...seen, x: 0, y: 0 } : seen.window;
  return findBoxes(results, session.task, threshold, size).map(({ label, score, corners }) => ({
    label: session.nameOf(label),
    score,
    left: x + corners[0] * width,
    top: y + corners[1] * height,
    right: x + corners[2] * width,
    bottom: y + corners[3] * height,
  }));
}

/**
 * Those that score above the threshold, best first, as fractions of the model's input.
 * @param {Result[]} outputs @param {Task} task @param {number} threshold
 * @param {{width: number, height: number}} input
 */
function findBoxes([first, second], task, threshold, { width, height }) {
  const ranked = (/** @type {Box[]} */ boxes) => boxes.sort((a, b) => b.score - a.score);
  if (task.layout === "queries") {
    return ranked(fromQueries(first, second, task, threshold)).slice(0, task.most);
  }
  /** @type {Box[]} */
  const boxes = [];
  for (const box of ranked(fromRows(first, task, threshold, [width, height]))) {
    /** @param {Box} better */
    const repeats = ({ label, corners }) =>
      label === box.label && overlap(corners, box.corners) > MOST_OVERLAP;
    if (area(box.corners) > 0 && !boxes.some(repeats)) boxes.push(box);
    if (boxes.length === task.most) break;
  }
  return boxes;
}

/**
 * Under a softmax the last class is "nothing", and a query gives one box at most.
 * @param {Result} logits @param {Result} places @param {Task} task @param {number} threshold
 */
function fromQueries(logits, places, task, threshold) {
  const [kind, centres] = [task.scores ?? "softmax", rowsOf(places)];
  return rowsOf(logits).flatMap((row, query) => {
    const [x, y, width, height] = centres[query];
    const corners = [x - width / 2, y - height / 2, x + width / 2, y + height / 2];
    const scores = chances(row, kind);
    const labels =
      kind === "softmax" ? [scores.indexOf(highest(scores.slice(0, -1)))] : scores.keys();
    const found = Array.from(labels, (label) => ({ label, score: scores[label], corners }));
    return found.filter(({ score }) => score > threshold);
  });
}

/** @param {Result} output @param {Task} task @param {number} threshold @param {number[]} sides */
function fromRows(output, task, threshold, sides) {
  const rows = rowsOf(output);
  const [edges, classes] = [rows.slice(0, 4), rows.slice(4)];
  return [...rows[0].keys()].flatMap((column) => {
    const scores = chances(
      classes.map((row) => row[column]),
      task.scores ?? "none",
    );
    const score = highest(scores);
    const corners = edges.map((row, edge) => row[column] / sides[edge % 2]);
    return score > threshold ? [{ label: scores.indexOf(score), score, corners }] : [];
  });
}

/** @param {number[]} corners */
const area = ([x1, y1, x2, y2]) => Math.max(x2 - x1, 0) * Math.max(y2 - y1, 0);

/** Intersection over union. @param {number[]} a @param {number[]} b */
function overlap(a, b) {
  const shared = area(a.map((edge, index) => (index < 2 ? Math.max : Math.min)(edge, b[index])));
  return shared / (area(a) + area(b) - shared);
}
