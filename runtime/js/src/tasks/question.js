// Extractive question answering: the spans of a context that answer a question.

/** @import { Span } from "../../pipeline.js" */
/** @import { Session } from "./session.js" */
/** @import { Token } from "./inputs/tokens.js" */

import { need } from "../errors.js";
import { enough, readTokens, textsOf } from "./inputs/text.js";
import { framed, tokensOf } from "./inputs/tokens.js";
import { chances, rowsOf } from "./scores.js";

/** @param {Session} session @param {any} given @returns {Promise<Span[]>} */
export async function run(session, given, { top = 5 }) {
  const { task, tokenizer } = session;
  const pair = given?.question === undefined ? given : [given.question, given.context];
  const isPair = Array.isArray(pair) || pair?.textPair !== undefined;
  need(isPair, "This model reads a pair of texts: give { question, context }.");
  const [question, context] = textsOf(task, pair);
  need(question.trim(), "The question is empty.");
  const size = Math.min(task.window, task.row.lengths.max, task.maxTokens ?? Infinity);
  const asked = enough(tokenizer, question, size, "right").tokens;
  const tokens = tokensOf(tokenizer, context);
  need(tokens.length, "The context is empty.");
  const room = size + 1 - framed(tokenizer, [asked, tokens.slice(0, 1)]).ids.length;
  need(room > 0, `The question leaves no room for a context in ${size} tokens.`);
  const usual = Math.min(task.overlap, size >> 1);
  const overlap = usual < room ? usual : room >> 1;
  const places = task.wholeWords ? wordsOf(tokens) : tokens;

  /** A span that two windows share has the better of its scores. @type {Map<string, Span>} */
  const found = new Map();
  for (let from = 0; from < Math.max(tokens.length - overlap, 1); from += room - overlap) {
    const seen = new Set();
    for (const each of await candidates(session, asked, tokens.slice(from, from + room))) {
      if (seen.size === top) break;
      const place = places[from + each.first].start;
      const text = context.slice(place, places[from + each.last].end).trim();
      if (!text) continue;
      const start = context.indexOf(text, place);
      const key = `${start} ${text.length}`;
      seen.add(key);
      const score = Math.max(each.score, found.get(key)?.score ?? 0);
      found.set(key, { label: "answer", score, text, start, end: start + text.length });
    }
  }
  const spans = [...found.values()];
  return spans
    .sort((a, b) => b.score - a.score || a.start - b.start || a.end - b.end)
    .slice(0, top);
}

/** Where each token's word starts and ends. @param {Token[]} tokens */
function wordsOf(tokens) {
  const starts = new Map(
    tokens.map(({ word, start }) => /** @type {const} */ ([word, start])).reverse(),
  );
  const ends = new Map(tokens.map(({ word, end }) => [word, end]));
  return tokens.map(({ word }) => ({
    start: Number(starts.get(word)),
    end: Number(ends.get(word)),
  }));
}

/**
 * Of one window, best first. A score is the chance of the start times that of the end.
 * @param {Session} session @param {Token[]} asked @param {Token[]} window
 */
async function candidates(session, asked, window) {
  const { task, tokenizer } = session;
  const row = framed(tokenizer, [asked, window]);
  const { results, first: padded } = await readTokens(session, row);
  const opening = row.own.indexOf(window[0]);
  const inside = window.map((_, at) => opening + at);
  const nulls = [...row.ids.keys()].filter(
    (at) => row.ids[at] === task.nullToken && (at < opening || at >= opening + window.length),
  );
  const [starts, ends] = results.slice(0, 2).map((result) => {
    const [logits] = rowsOf(result);
    const rivals = [...inside, ...nulls].map((at) => logits[padded + at]);
    return chances(rivals, "softmax");
  });
  const spans = window.flatMap((_, first) =>
    Array.from({ length: Math.min(task.longest, window.length - first) }, (_, further) => {
      return { first, last: first + further, score: starts[first] * ends[first + further] };
    }),
  );
  return spans.sort((a, b) => b.score - a.score);
}
