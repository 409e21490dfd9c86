// The view of a model that reads text: its labels, its spans, or how alike several texts are.

/** @import { CallOptions, Label, Span } from "../pipeline.js" */
/** @import { View } from "./page.js" */

import { byId, element, say } from "./dom.js";
import { addField, labelsIn } from "./fields.js";
import { ask, session } from "./page.js";
import { colourOf, listResults, openResults } from "./results.js";
import { offerRun } from "./running.js";

/** @type {Record<string, [string, string]>} */
const WORDS = {
  labels: ["Top labels", "Your text"],
  spans: ["Found", "Your text"],
  embedding: ["Similarity to the first line", "Your texts, one a line"],
  reranker: ["Relevance to the first line", "A query, and then passages, one a line"],
};

/** @returns {View} */
export function open() {
  const { task } = session.pipeline;
  const field = /** @type {HTMLTextAreaElement} */ (byId("text"));
  const room = Math.min(task.row.lengths.max, task.maxTokens ?? Infinity);
  const infers = task.answer === "labels" && session.model.labels.some((n) => /^entail/i.test(n));
  const candidates = infers && addField("reader", "candidates", "Labels, with commas between");
  if (candidates) candidates.value = "travel, cooking, politics";

  /** @param {AbortSignal} signal */
  async function answer(signal) {
    const text = field.value;
    byId("marked").hidden = true;
    listResults([], "Nothing yet.");
    if (!text.trim()) return;
    if (task.answer === "embedding") return compare(text, signal);
    if (task.reranker) return rank(text, signal);
    if (task.answer === "spans") return mark(text, await ask(text, { signal }));
    if (candidates) {
      const [[labels], cut] = await askAll([text], { signal, labels: labelsIn(candidates) });
      return listResults(labels, cut);
    }
    listResults(await ask(text, { signal }), "", task.scores === "none");
  }

  const [title, invitation] = WORDS[task.reranker ? "reranker" : task.answer];
  openResults(title);
  say("text-name", invitation);
  say("text-note", `Up to ${room} tokens. It stays on this device.`);
  const ofLines = task.answer === "embedding" || task.reranker;
  const fields = [...(ofLines ? [] : [field]), ...(candidates ? [candidates] : [])];
  const refresh = offerRun(fields, answer, () => listResults([], "Stopped."));
  byId("reader").hidden = false;
  return { refresh };
}

/** @param {string} text @param {AbortSignal} signal */
async function compare(text, signal) {
  const lines = text.split("\n").filter((line) => line.trim());
  /** @type {[Float32Array[], string]} */
  const [[first, ...others], cut] = await askAll(lines, { signal });
  const rows = others.map((vector, index) => ({
    label: lines[index + 1],
    score: dot(first, vector) / (Math.sqrt(dot(first, first) * dot(vector, vector)) || 1),
  }));
  const note = `Each text is ${first.length} numbers.${rows.length ? "" : " Add a line to compare."}`;
  rows.sort((a, b) => b.score - a.score);
  listResults(rows, note + cut, true);
}

/** With several classes, each passage shows its best. @param {string} text @param {AbortSignal} signal */
async function rank(text, signal) {
  const [query, ...passages] = text.split("\n").filter((line) => line.trim());
  const pairs = passages.map((passage) => [query, passage]);
  /** @type {[Label[][], string]} */
  const [answers, cut] = await askAll(pairs, { signal });
  const rows = answers.map(([best, next], index) => ({
    label: next ? `${passages[index]} · ${best.label}` : passages[index],
    score: best.score,
  }));
  rows.sort((a, b) => b.score - a.score);
  listResults(rows, rows.length ? cut : "Add a passage on another line.", true);
}

/**
 * The answers, and a note if any text was cut.
 * @param {unknown[]} items @param {CallOptions} [options] @returns {Promise<[any, string]>}
 */
async function askAll(items, options) {
  const before = session.pipeline.truncated;
  const answers = await ask(items, options);
  const cut = session.pipeline.truncated - before;
  return [answers, cut ? ` Cut to the model's length: ${cut} of ${items.length}.` : ""];
}

/** @param {Float32Array} a @param {Float32Array} b */
const dot = (a, b) => a.reduce((sum, value, index) => sum + value * b[index], 0);

/** @param {string} text @param {Span[]} spans */
function mark(text, spans) {
  const tag = session.pipeline.task.words === "transformers" ? /^[^-]*-/ : /^[BI]-/;
  const kinds = [...new Set(session.model.labels.map((label) => label.replace(tag, "")))];
  const rows = spans.map(({ label, score, text }) => {
    return { label: `${text} · ${label}`, score, colour: colourOf(kinds.indexOf(label)) };
  });
  const parts = spans.flatMap(({ label, start, end }, index) => {
    const from = spans[index - 1]?.end ?? 0;
    const style = { "--colour": rows[index].colour };
    const node = element("mark", { style }, text.slice(Math.max(start, from), end));
    node.dataset.kind = label;
    return [text.slice(from, start), node];
  });
  byId("marked").replaceChildren(...parts, text.slice(spans.at(-1)?.end ?? 0));
  byId("marked").hidden = false;
  listResults(rows, rows.length ? "" : "No spans.");
}
