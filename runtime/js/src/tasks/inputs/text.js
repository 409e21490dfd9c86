// A text through the model.

/** @import { Session } from "../session.js" */

import { need } from "../../errors.js";
import { runRow } from "../rows.js";

/** The outputs for a text, and its tokens. @param {Session} session @param {string} text */
export async function read(session, text) {
  const { row, maxTokens, padToken } = session.task;
  need(typeof text === "string", `This model reads text, not ${Object(text).constructor?.name}.`);
  need(!/\p{Surrogate}/u.test(text), "The text is not valid Unicode: it has half a pair.");
  const { ids } = session.tokenizer.encode(text);
  const room = Math.min(row.lengths.max, maxTokens ?? Infinity);
  need(ids.length, "The text is empty.");
  const limit = `this model takes ${room}: shorten or split it`;
  need(ids.length <= room, `The text has ${ids.length} tokens, and ${limit}.`);
  return { results: await runRow(session, ids, padToken), ids };
}
