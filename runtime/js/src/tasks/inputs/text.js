// A text, or a pair of texts, through the model.

/** @import { Session } from "../session.js" */
/** @import { Token } from "./tokens.js" */

import { need } from "../../errors.js";
import { runRow } from "../rows.js";
import { holding } from "./lengths.js";
import { framed, tokensOf } from "./tokens.js";

/** More tokens than cutting a text inside a word can add. */
const CUT = 256;

/**
 * The outputs for a text, its tokens, and the place in the outputs at which those begin.
 * @param {Session} session @param {unknown} given @param {{prompt?: string}} [options]
 */
export async function read(session, given, { prompt = session.task.prompt ?? "" } = {}) {
  const { tokenizer, task } = session;
  const { row, maxTokens, truncate } = task;
  const limit = Math.min(row.lengths.max, maxTokens ?? Infinity);
  // To cut a text shorter than its library would is to give another answer.
  const side = limit === (maxTokens ?? limit) ? truncate : null;
  const takes = `and this model takes ${limit}: shorten or split it`;

  const texts = textsOf(task, given).map((text, index) => (index ? text : prompt + text));
  const parts = texts.map((text) => enough(tokenizer, text, limit, side));
  const shortened = parts.some((part) => !part.whole);
  need(side || !shortened, `The text has far more than ${limit} tokens, ${takes}.`);
  let tokens = parts.map((part) => part.tokens);
  // Where both of a pair are cut, the longer keeps the odd token.
  if (shortened && texts[1] && tokens.every((each) => 2 * each.length > limit - 4)) {
    tokens = texts.map((text) => tokensOf(tokenizer, text));
  }
  let { ids, types, own } = framed(tokenizer, tokens);
  if (side && ids.length > limit) {
    const room = limit - own.filter((token) => !token).length;
    need(room > 0, `This model's ${limit} tokens leave no room for a text.`);
    ({ ids, types, own } = framed(tokenizer, truncated(tokens, room, side)));
    session.truncated++;
  }
  need(ids.length, "The text is empty.");
  need(ids.length <= limit, `The text has ${ids.length} tokens, ${takes}.`);
  const skipped = prompt ? lengthAsPrompt(tokenizer, prompt) : 0;
  return { ...(await readTokens(session, { ids, types }, skipped)), own };
}

/**
 * The outputs for tokens that fit the model, and the place in them at which those begin.
 * @param {Session} session @param {{ids: number[], types: number[]}} tokens
 */
export async function readTokens(session, { ids, types }, skipped = 0) {
  const { task } = session;
  const { row, padding } = task;
  const length = holding(row.lengths, ids.length);
  const changes = `padding it to ${length} would change this model's answer`;
  need(
    padding !== "none" || length === ids.length,
    `The text has ${ids.length} tokens, and ${changes}.`,
  );

  const first = padding === "left" ? length - ids.length : 0;
  const results = await runRow(session, ids, { padding: task.padToken, first, types, skipped });
  return { results, first };
}

/** @param {any} task @param {any} given @returns {string[]} */
export function textsOf(task, given) {
  const isPair = Array.isArray(given) || given?.textPair !== undefined;
  const texts = !isPair ? [given] : Array.isArray(given) ? given : [given.text, given.textPair];
  if (isPair) {
    const reader = task.answer === "question";
    need(reader || task.answer === "labels", "This model reads text, not a pair.");
    need(texts.length === 2, "A pair has two texts.");
    const apart = "This model has no token_type_ids to tell the texts of a pair apart.";
    need(reader || task.pairs || task.row.roles.includes("types"), `${apart} Export it again.`);
  }
  for (const text of texts) {
    need(typeof text === "string", `This model reads text, not ${Object(text).constructor?.name}.`);
    need(!/\p{Surrogate}/u.test(text), "The text is not valid Unicode: it has half a pair.");
  }
  return texts;
}

/**
 * The tokens of a text, or of a part that keeps the same `limit` tokens when it is cut.
 * @param {unknown} tokenizer @param {string} text @param {number} limit @param {string?} side
 */
export function enough(tokenizer, text, limit, side) {
  for (let length = 16 * (limit + CUT); length < text.length; length *= 4) {
    const part = side === "left" ? text.slice(-length) : text.slice(0, length);
    const tokens = tokensOf(tokenizer, part);
    if (tokens.length > limit + CUT) return { tokens, whole: false };
  }
  return { tokens: tokensOf(tokenizer, text), whole: true };
}

/** The longer of a pair is cut first. @param {Token[][]} texts @param {number} room @param {string} side */
function truncated(texts, room, side) {
  const shorter = texts.length < 2 ? 1 : Number(texts[0].length > texts[1].length);
  const least = Math.min(texts[shorter]?.length ?? 0, room >> 1);
  return texts.map((tokens, index) => {
    const kept = index === shorter ? least : room - least;
    return side === "left" ? tokens.slice(tokens.length - kept) : tokens.slice(0, kept);
  });
}

/** Not the special token that would end it if no text followed. @param {any} tokenizer @param {string} prompt */
function lengthAsPrompt(tokenizer, prompt) {
  const { ids } = framed(tokenizer, [tokensOf(tokenizer, prompt)]);
  return ids.length - Number(tokenizer.all_special_ids.includes(ids.at(-1)));
}
