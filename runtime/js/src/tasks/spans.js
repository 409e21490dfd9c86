// Token classification: from each token's scores to named spans of the text.

/** @import { Span } from "../../pipeline.js" */
/** @import { Session } from "./session.js" */
/** @import { Token } from "./inputs/tokens.js" */
/** @typedef {{words?: "tokenizer" | "transformers", unknownToken?: number}} Settings */

import { read } from "./inputs/text.js";
import { chances, highest, rowsOf, sum } from "./scores.js";

/**
 * A word has its first token's label. Words of one kind join, unless the later is a `B-`.
 * @param {Session<Settings>} session @param {string} text @returns {Promise<Span[]>}
 */
export async function run(session, text) {
  const { results, own, first } = await read(session, text);
  const logits = rowsOf(results[0]);
  /** @type {{kind: string, scores: number[], start: number, end: number}[]} */
  const groups = [];
  let previous;
  for (const [at, token] of own.entries()) {
    if (!token) continue;
    if (!groups.length || opensWord(session, text, token, own[at - 1])) {
      const scores = chances(logits[first + at], "softmax");
      const score = highest(scores);
      const label = session.model.labels[scores.indexOf(score)];
      const kind = label.replace(/^[BI]-/, "");
      if (kind !== previous || label.startsWith("B-")) {
        // transformers drops any tag, such as the S- of a span of a single word.
        const name = session.task.words === "transformers" ? label.replace(/^[^-]*-/, "") : kind;
        groups.push({ kind: name, scores: [], start: token.start, end: token.end });
      }
      groups[groups.length - 1].scores.push(score);
      previous = kind;
    }
    groups[groups.length - 1].end = token.end;
  }
  return groups.flatMap(({ kind, scores, ...place }) => {
    const said = text.slice(place.start, place.end).trim();
    const [start, score] = [text.indexOf(said, place.start), sum(scores) / scores.length];
    const span = { label: kind, score, text: said, start, end: start + said.length };
    return kind !== "O" && said ? [span] : [];
  });
}

/** @param {Session<Settings>} _ @param {string} text @param {Token} token @param {Token} [before] */
function opensWord({ task, tokenizer }, text, { id, word, start, end, ...token }, before) {
  if (id === task.unknownToken) return true;
  if (task.words !== "transformers") return word !== before?.word;
  if (/** @type {any} */ (tokenizer).model.config.continuing_subword_prefix) {
    return [...token.text].length === [...text.slice(start, end)].length;
  }
  return start === 0 || text[start - 1] === " " || text[start] === " ";
}
