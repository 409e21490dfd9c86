// Zero-shot labels for a text: an NLI model says how far it entails a sentence about each.

/** @import { Session } from "./session.js" */

import { need } from "../errors.js";
import { enough, readTokens, textsOf } from "./inputs/text.js";
import { framed } from "./inputs/tokens.js";
import { chances, rowsOf } from "./scores.js";

/**
 * Those `apart` are each weighed against their own contradiction.
 * @param {Session} session @param {unknown} text @param {string[]} hypotheses @param {boolean} apart
 */
export async function entailed(session, text, hypotheses, apart) {
  const { task, tokenizer, model } = session;
  const entails = model.labels.findIndex((name) => /^entail/i.test(name));
  need(
    tokenizer && entails >= 0 && model.labels.length > 1,
    "This model takes no labels: for those, a classifier of texts needs an entailment class.",
  );
  need(typeof text === "string", "labels are for one text.");
  need(text.trim(), "The text is empty.");
  for (const hypothesis of hypotheses) textsOf(task, [text, hypothesis]);
  const limit = Math.min(
    task.row.lengths.max,
    task.maxTokens ?? Infinity,
    task.cutPremise ?? Infinity,
  );
  const premise = enough(tokenizer, text, limit, "right").tokens;
  const rows = hypotheses.map((hypothesis) => {
    const { tokens } = enough(tokenizer, hypothesis, limit, "right");
    const excess = Math.max(framed(tokenizer, [premise, tokens]).ids.length - limit, 0);
    // To cut a text shorter than its library would is to give another answer.
    need(
      !excess || (limit === task.cutPremise && excess < premise.length),
      `The text and a label have more than this model's ${limit} tokens: shorten them.`,
    );
    return { excess, ...framed(tokenizer, [premise.slice(0, premise.length - excess), tokens]) };
  });
  session.truncated += Number(rows.some(({ excess }) => excess));
  const logits = [];
  for (const row of rows) {
    const [result] = (await readTokens(session, row)).results;
    logits.push(rowsOf(result, result.shape[1])[0]);
  }
  const alone = apart || hypotheses.length === 1;
  const against = entails ? 0 : model.labels.length - 1;
  const odds = logits.map((each) => each[entails] - (alone ? each[against] : 0));
  return chances(odds, alone ? "sigmoid" : "softmax");
}
