// The view of a reader: a context, a question, and the best answer marked where it stands.

/** @import { Span } from "../pipeline.js" */
/** @import { View } from "./page.js" */

import { button, byId, element, say, sendOnEnter } from "./dom.js";
import { addField } from "./fields.js";
import { ask, whenFree } from "./page.js";
import { colourOf, listResults, openResults } from "./results.js";

/** Characters that are shown on each side of an answer. */
const AROUND = 160;

/** @returns {View} */
export function open() {
  const text = /** @type {HTMLTextAreaElement} */ (byId("text"));
  const field = addField("reader", "question", "Your question");

  async function refresh() {
    const [question, context] = [field.value, text.value];
    byId("marked").hidden = true;
    listResults([], "Nothing yet.");
    if (!question.trim() || !context.trim()) return;
    /** @type {Span[]} */
    const spans = await ask({ question, context });
    listResults(spans.map(({ text: label, score }) => ({ label, score })));
    if (!spans.length) return;
    const [{ start, end, label }] = spans;
    const mark = element("mark", { style: { "--colour": colourOf(0) } }, spans[0].text);
    mark.dataset.kind = label;
    const before =
      start > AROUND ? `…${context.slice(start - AROUND, start)}` : context.slice(0, start);
    const after = context.slice(end, end + AROUND) + (end + AROUND < context.length ? "…" : "");
    byId("marked").replaceChildren(before, mark, after);
    byId("marked").hidden = false;
  }

  openResults("Answers");
  say("text-name", "A text to answer from");
  say("text-note", "It may be of any length. It stays on this device.");
  const run = whenFree(refresh);
  button("read").onclick = run;
  sendOnEnter(field, run);
  byId("reader").hidden = false;
  return { refresh };
}
