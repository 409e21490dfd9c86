// The view of a model that reads text: its labels, its spans, or how alike several texts are.

/** @import { File, Task } from "../format.js" */
/** @import { View } from "./page.js" */

import { highest, rowsOf, sum, topLabels } from "./answers.js";
import { button, byId, element, fetchModule, say, sendOnEnter } from "./dom.js";
import { engineOf, onPress, session } from "./page.js";
import { colourOf, listResults, openResults } from "./results.js";
import { rowOf, runRow } from "./rows.js";
import { findSpans, wordsOf } from "./spans.js";

/** @type {Record<string, [string, string]>} */
const WORDS = {
  labels: ["Top labels", "Your text"],
  spans: ["Found", "Your text"],
  embedding: ["Similarity to the first line", "Your texts, one a line"],
};

/** @returns {Promise<View>} */
export async function open() {
  const { task } = session.demo;
  const [bytes, { Tokenizer }] = await Promise.all([
    engineOf(session.model).download(/** @type {File} */ (task.tokenizer)),
    fetchModule("../vendor/tokenizers.js"),
  ]);
  const tokenizer = new Tokenizer(JSON.parse(new TextDecoder().decode(bytes)), {});
  const field = /** @type {HTMLTextAreaElement} */ (byId("text"));
  const room = Math.min(rowOf().lengths.max, task.max_tokens ?? Infinity);

  /** @param {string} text */
  async function read(text, what = "The text") {
    /** @type {number[]} */
    const ids = tokenizer.encode(text).ids;
    if (ids.length > room) {
      const limit = `this model takes ${room}: shorten or split it`;
      throw new Error(`${what} has ${ids.length} tokens, and ${limit}.`);
    }
    return { ids, result: await runRow(ids, task.pad_token) };
  }

  /** @param {string} text */
  async function compare(text) {
    const lines = text.split("\n").filter((line) => line.trim());
    /** @type {number[][]} */
    const vectors = [];
    for (const [index, line] of lines.entries()) {
      const { ids, result } = await read(line, `Text ${index + 1}`);
      vectors.push(direction(rowsOf(result, undefined, false).slice(0, ids.length), task));
    }
    const [first, ...others] = vectors;
    const rows = others.map((vector, index) => ({
      name: lines[index + 1],
      score: dot(first, vector),
    }));
    const note = `Each text is ${first.length} numbers.${rows.length ? "" : " Add a line to compare."}`;
    listResults(
      rows.sort((a, b) => b.score - a.score),
      note,
      true,
    );
  }

  async function refresh() {
    const text = field.value;
    byId("marked").hidden = true;
    listResults([], "Nothing yet.");
    if (!text.trim()) return;
    if (task.answer === "embedding") return compare(text);
    const { ids, result } = await read(text);
    if (task.answer === "spans") {
      mark(text, findSpans(rowsOf(result), wordsOf(tokenizer, text, ids), text));
    } else {
      listResults(topLabels(rowsOf(result, result.shape[1])[0], task), "", task.scores === "none");
    }
  }

  const [title, invitation] = WORDS[task.answer];
  openResults(title);
  say("text-name", invitation);
  say("text-note", `Up to ${room} tokens. It stays on this device.`);
  onPress(button("read"), refresh);
  if (task.answer !== "embedding") sendOnEnter(field, "read");
  byId("reader").hidden = false;
  return { refresh };
}

/** The text's embedding, of length 1. @param {ArrayLike<number>[]} states @param {Task} task */
function direction(states, { pooling }) {
  const vector = Array.from(states[pooling === "last" ? states.length - 1 : 0], (own, index) => {
    const column = states.map((state) => state[index]);
    return pooling === "mean" ? sum(column) : pooling === "max" ? highest(column) : own;
  });
  const length = Math.max(Math.sqrt(dot(vector, vector)), 1e-12);
  return vector.map((value) => value / length);
}

/** @param {number[]} a @param {number[]} b */
const dot = (a, b) => sum(a.map((value, index) => value * b[index]));

/** @param {string} text @param {ReturnType<typeof findSpans>} spans */
function mark(text, spans) {
  const kinds = [...new Set(session.model.labels.map((label) => label.replace(/^[BI]-/, "")))];
  const rows = spans.map(({ kind, score, start, end }) => {
    return {
      name: `${text.slice(start, end)} · ${kind}`,
      score,
      colour: colourOf(kinds.indexOf(kind)),
    };
  });
  const parts = spans.flatMap(({ kind, start, end }, index) => {
    const from = spans[index - 1]?.end ?? 0;
    const style = { "--colour": rows[index].colour };
    const node = element("mark", { style }, text.slice(Math.max(start, from), end));
    node.dataset.kind = kind;
    return [text.slice(from, start), node];
  });
  byId("marked").replaceChildren(...parts, text.slice(spans.at(-1)?.end ?? 0));
  byId("marked").hidden = false;
  listResults(rows, rows.length ? "" : "No spans.");
}
