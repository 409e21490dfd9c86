// Token classification: from each token's scores to named spans of the text.

/** @import { Span } from "../../pipeline.js" */
/** @import { Session } from "./session.js" */
/** @typedef {{token: number, start: number, end: number}} Word `token` is its first one's place. */

import { need } from "../errors.js";
import { read } from "./inputs/text.js";
import { chances, highest, rowsOf, sum } from "./scores.js";

/** @param {Session} session @param {string} text */
export async function run(session, text) {
  const { results, ids } = await read(session, text);
  const words = wordsOf(session.tokenizer, text, ids);
  return findSpans(rowsOf(results[0]), session.model.labels, words, text);
}

/** The characters that survive tokenising: all but spaces and their marks. @param {string} text */
const ink = (text) => [...text.replace(/[\s▁]/gu, "")].length;

/**
 * The JavaScript tokenizer keeps no offsets. So its steps are taken again here, and each word is
 * placed by counting how much ink precedes it, in the normalised text and in the original.
 * @param {any} tokenizer @param {string} text @param {number[]} ids @returns {Word[]}
 */
export function wordsOf(tokenizer, text, ids) {
  const { normalizer, pre_tokenizer: split, model, decoder } = tokenizer;
  const normalised = normalizer ?? String;
  const inBytes = JSON.stringify(tokenizer.tokenizer.pre_tokenizer).includes('"ByteLevel"');
  /** @type {number[]} */
  const bare = tokenizer.encode(text, { add_special_tokens: false }).ids;
  const first = ids.findIndex((_, at) => bare.every((id, index) => id === ids[at + index]));
  /** @type {Word[]} */
  const words = [];
  let [token, base] = [first, 0];
  for (const [section_index, section] of tokenizer.splitter_unnormalized.split(text).entries()) {
    if (tokenizer.added_tokens_map.has(section)) {
      words.push({ token: token++, start: base, end: base + section.length });
    } else {
      const owners = [...new Intl.Segmenter().segment(section)].flatMap(({ segment, index }) =>
        Array(ink(normalised(segment))).fill([base + index, base + index + segment.length]),
      );
      const whole = normalised(section);
      let used = 0;
      for (const word of split && whole ? split(whole, { section_index }) : [whole]) {
        const count = ink(inBytes ? decoder([word]) : word);
        const [start, end] = [owners[used]?.[0], owners[used + count - 1]?.[1]];
        const after = words.at(-1)?.end ?? 0;
        const tokens = word ? model([word]).length : 0;
        if (tokens) words.push(count ? { token, start, end } : { token, start: after, end: after });
        [token, used] = [token + tokens, used + count];
      }
      if (used !== owners.length) token = Number.NaN;
    }
    base += section.length;
  }
  need(token === first + bare.length, "Cannot tell where the tokenizer's words lie in this text.");
  return words;
}

/**
 * A word has its first token's label. Words of one kind join, unless the later is a `B-`.
 * @param {ArrayLike<number>[]} logits @param {readonly string[]} labels @param {Word[]} words
 * @param {string} text @returns {Span[]}
 */
function findSpans(logits, labels, words, text) {
  /** @type {{kind: string, scores: number[], start: number, end: number}[]} */
  const groups = [];
  for (const { token, start, end } of words) {
    const scores = chances(logits[token], "softmax");
    const score = highest(scores);
    const label = labels[scores.indexOf(score)];
    const [kind, last] = [label.replace(/^[BI]-/, ""), groups.at(-1)];
    if (last?.kind === kind && !label.startsWith("B-")) {
      last.scores.push(score);
      last.end = end;
    } else {
      groups.push({ kind, scores: [score], start, end });
    }
  }
  return groups.flatMap(({ kind, scores, ...place }) => {
    const said = text.slice(place.start, place.end).trim();
    const [start, score] = [text.indexOf(said, place.start), sum(scores) / scores.length];
    const span = { label: kind, score, text: said, start, end: start + said.length };
    return kind !== "O" && said ? [span] : [];
  });
}
