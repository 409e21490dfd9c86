// The view of a reader: a context, a question, and the best answer marked where it stands.

/** @import { Span } from "../pipeline.js" */
/** @import { View } from "./page.js" */

import { byId, element, say } from "./dom.js";
import { addField } from "./fields.js";
import { ask } from "./page.js";
import { colourOf, listResults, openResults } from "./results.js";
import { offerRun } from "./running.js";

/** Characters that are shown on each side of an answer. */
const AROUND = 160;

/** Without the half of a character that a cut has left. @param {string} text */
const whole = (text) => text.replace(/\p{Cs}/gu, "");

/** @returns {View} */
export function open() {
  const text = /** @type {HTMLTextAreaElement} */ (byId("text"));
  const field = addField("reader", "question", "Your question");

  /** @param {AbortSignal} signal */
  async function answer(signal) {
    const [question, context] = [field.value, text.value];
    byId("marked").hidden = true;
    listResults([], "Nothing yet.");
    if (!question.trim() || !context.trim()) return;
    /** @type {Span[]} */
    const spans = await ask({ question, context }, { signal });
    listResults(spans.map(({ text: label, score }) => ({ label, score })));
    if (!spans.length) return;
    const [{ start, end, label }] = spans;
    const mark = element("mark", { style: { "--colour": colourOf(0) } }, spans[0].text);
    mark.dataset.kind = label;
    const before =
      start > AROUND ? `…${context.slice(start - AROUND, start)}` : context.slice(0, start);
    const after = context.slice(end, end + AROUND) + (end + AROUND < context.length ? "…" : "");
    const marked = byId("marked");
    marked.replaceChildren(whole(before), mark, whole(after));
    marked.hidden = false;
    marked.scrollTop = mark.offsetTop - (marked.clientHeight - mark.offsetHeight) / 2;
  }

  openResults("Answers");
  say("text-name", "A text to answer from");
  say("text-note", "It may be of any length. It stays on this device.");
  const refresh = offerRun([field], answer, () => listResults([], "Stopped."));
  byId("reader").hidden = false;
  return { refresh };
}
