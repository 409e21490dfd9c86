// When Whisper heard each token, and which tokens make a word. Its twin is wgtorch/tasks/words.py.

/** @typedef {{text: string, first: number, last: number}} Word With the places of its tokens. */

export const UNSPACED = ["zh", "yue", "ja", "th", "lo", "my"];
const PUNCTUATION = "!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~";
const [OPENING, CLOSING] = ["\"'“¡¿([{-", "\"'.。,，!！?？:：”)]}、"];
/** Of a character, and so the most tokens that it spans. */
const MOST_BYTES = 4;

/**
 * The encoder's frame at which each token of a window ends.
 * @param {Float32Array[][]} scores For each head, from the step that chose each token.
 * @param {number} frames @param {number} smoothing
 */
export function tokenEnds(scores, frames, smoothing) {
  const width = scores[0]?.[0].slice(0, frames).length;
  if (scores.length < 2 || !width) return scores.map(() => 0);
  const read = scores.slice(1);
  const costs = read.map(() => new Float64Array(width));
  for (const head of scores[0].keys()) {
    const rows = read.map((heads) => softmax(heads[head]).subarray(0, width));
    for (let column = 0; column < width; column++) standardise(rows, column);
    for (const [at, row] of rows.entries()) {
      const smooth = medians(row, smoothing);
      for (let column = 0; column < width; column++) costs[at][column] -= smooth[column];
    }
  }
  const ends = warped(costs);
  return [...ends, ends[ends.length - 1]];
}

/** @param {Float32Array} scores */
function softmax(scores) {
  const most = Math.max(...scores);
  const weights = new Float64Array(scores).map((score) => Math.exp(score - most));
  const total = weights.reduce((sum, weight) => sum + weight);
  return weights.map((weight) => weight / total);
}

/** @param {Float64Array[]} rows @param {number} column */
function standardise(rows, column) {
  const mean = rows.reduce((sum, row) => sum + row[column], 0) / rows.length;
  const squares = rows.reduce((sum, row) => sum + (row[column] - mean) ** 2, 0);
  const spread = Math.sqrt(squares / rows.length) || 1;
  for (const row of rows) row[column] = (row[column] - mean) / spread;
}

/** With both ends mirrored. @param {Float64Array} row @param {number} size */
function medians(row, size) {
  const [reach, last, near] = [size >> 1, row.length - 1, new Float64Array(size)];
  if (last < reach) return row;
  return row.map((_, middle) => {
    for (let at = 0; at < size; at++) {
      near[at] = row[last - Math.abs(last - Math.abs(middle - reach + at))];
    }
    return near.sort()[reach];
  });
}

/** The column at which the cheapest path from corner to corner enters each row. @param {Float64Array[]} costs */
function warped(costs) {
  let [row, column] = [costs.length, costs[0].length];
  const totals = Array.from({ length: row + 1 }, () => new Float64Array(column + 1).fill(Infinity));
  totals[0][0] = 0;
  for (const [at, own] of costs.entries()) {
    const [above, here] = totals.slice(at);
    for (let n = 0; n < column; n++)
      here[n + 1] = own[n] + Math.min(above[n], above[n + 1], here[n]);
  }
  const entries = costs.map(() => 0);
  while (row && column) {
    entries[row - 1] = column - 1;
    const [both, up] = totals[row - 1].subarray(column - 1);
    const climbs = Math.min(both, up) < totals[row][column - 1];
    if (climbs) row--;
    if (!climbs || both <= up) column--;
  }
  return entries;
}

/**
 * Their texts add up to the whole. Punctuation joins the word that it opens or closes.
 * @param {number[]} tokens @param {(tokens: number[]) => string} decode @param {boolean} spaced
 */
export function wordsOf(tokens, decode, spaced) {
  /** @type {Word[]} */
  let words = [];
  for (let first = 0, last = 0; last < tokens.length; last++) {
    const text = decode(tokens.slice(first, last + 1));
    const further = () => decode(tokens.slice(first, last + MOST_BYTES));
    if (text.includes("\ufffd") && !further().startsWith(text)) continue;
    if (text) words.push({ text, first, last });
    first = last + 1;
  }
  /** @type {((word: string, following: string) => boolean)[]} */
  const rules = [
    (_, following) => spaced && following[0] !== " " && !PUNCTUATION.includes(following.trim()),
    (word) => word.startsWith(" ") && OPENING.includes(word.trim()),
    (word, following) => !word.endsWith(" ") && CLOSING.includes(following),
  ];
  for (const joins of rules) {
    const parts = words;
    words = [];
    for (const [at, part] of parts.entries()) {
      const start = at && joins(parts[at - 1].text, part.text) && words.pop();
      words.push(start ? { ...start, text: start.text + part.text, last: part.last } : part);
    }
  }
  return words;
}
