// From a classifier's or a detector's output to the few results worth showing.

/** @typedef {{label: number, score: number}} Score */
/** @typedef {Score & {corners: number[]}} Box Corners are x1, y1, x2, y2 in input pixels. */

const MOST_BOXES = 100;
const MOST_OVERLAP = 0.5;

/** The likeliest classes, from logits or probabilities. @param {ArrayLike<number>} output */
export function topScores(output, count = 5) {
  const scores = Array.from(output, (score, label) => ({ label, score }));
  scores.sort((a, b) => b.score - a.score);
  const [highest, lowest] = [scores[0].score, scores[scores.length - 1].score];
  const top = scores.slice(0, count);
  const mass = scores.reduce((sum, { score }) => sum + score, 0);
  const normalised = scores.length === 1 ? highest <= 1 : Math.abs(mass - 1) <= 1e-2;
  if (lowest >= 0 && normalised) return top;
  if (scores.length === 1) return [{ label: 0, score: 1 / (1 + Math.exp(-highest)) }];
  const total = scores.reduce((sum, { score }) => sum + Math.exp(score - highest), 0);
  return top.map(({ label, score }) => ({ label, score: Math.exp(score - highest) / total }));
}

/**
 * Boxes above a score, best first, less those that repeat a better one of the same class.
 * @param {ArrayLike<number>} output Rows of x1, y1, x2, y2, then one row of scores for each class.
 * @param {readonly number[]} shape
 * @param {number} threshold
 */
export function findBoxes(output, shape, threshold) {
  const [rows, columns] = shape.slice(-2);
  const scores = new Float32Array(columns).fill(-Infinity);
  const labels = new Int32Array(columns);
  for (let row = 4; row < rows; row++) {
    for (let column = 0; column < columns; column++) {
      const score = output[row * columns + column];
      if (score > scores[column]) [scores[column], labels[column]] = [score, row - 4];
    }
  }
  const candidates = [...scores.keys()].filter((column) => scores[column] >= threshold);
  /** @type {Box[]} */
  const boxes = [];
  for (const column of candidates.sort((a, b) => scores[b] - scores[a])) {
    const corners = [0, 1, 2, 3].map((row) => output[row * columns + column]);
    const label = labels[column];
    /** @param {Box} box */
    const repeats = (box) => box.label === label && overlap(box.corners, corners) > MOST_OVERLAP;
    if (area(corners) > 0 && !boxes.some(repeats)) {
      boxes.push({ label, score: scores[column], corners });
    }
    if (boxes.length === MOST_BOXES) break;
  }
  return boxes;
}

/** @param {number[]} corners */
const area = ([x1, y1, x2, y2]) => Math.max(x2 - x1, 0) * Math.max(y2 - y1, 0);

/** Intersection over union. @param {number[]} a @param {number[]} b */
function overlap(a, b) {
  const shared = area(a.map((edge, index) => (index < 2 ? Math.max : Math.min)(edge, b[index])));
  return shared / (area(a) + area(b) - shared);
}
