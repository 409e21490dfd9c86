// The view of Stable Diffusion: a prompt, and its picture as it comes out of the noise.

/** @import { View } from "./page.js" */

import { button, byId, element, onToggle, save, say, sendOnEnter } from "./dom.js";
import { addField } from "./fields.js";
import { act, ask, session } from "./page.js";
import { pngOf } from "./png.js";

/** @returns {View} */
export function open() {
  const { task } = /** @type {{task: any}} */ (session.pipeline);
  const text = /** @type {HTMLTextAreaElement} */ (byId("text"));
  const negative = addField("reader", "negative", "What to avoid");
  if (task.distilled) negative.parentElement?.remove();
  const numbers = ["Steps", "Guidance", "Seed"].map((name) => {
    const key = name.toLowerCase();
    const field = addField("reader", key, name);
    return Object.assign(field, { inputMode: "decimal", placeholder: task[key] ?? "Any" });
  });
  const canvas = Object.assign(document.createElement("canvas"), { id: "made", hidden: true });
  canvas.style.cssText = "margin: 0 auto 16px; width: min(100%, 512px); height: auto";
  byId("reader").append(canvas);
  const keep = Object.assign(element("button", {}, "Save"), { type: "button", hidden: true });
  const start = button("read");
  start.after(keep);

  /** @param {ImageData} picture */
  function show(picture) {
    Object.assign(canvas, { width: picture.width, height: picture.height, hidden: false });
    canvas.style.display = "block";
    canvas.getContext("2d")?.putImageData(picture, 0, 0);
  }

  /** @param {AbortSignal} signal */
  async function paint(signal) {
    const [steps, guidance, seed = Math.floor(Math.random() * 1e9)] = numbers.map(({ value }) =>
      value.trim() ? Number(value.replace(",", ".")) : undefined,
    );
    const before = session.pipeline.truncated;
    let note = `Seed ${seed}.`;
    keep.hidden = true;
    const picture = await ask(text.value, {
      ...{ steps, guidance, seed, signal, negativePrompt: negative.value || undefined },
      onPreview: show,
      onProgress: ({ done, total }) => say("text-note", `Step ${done} of ${total}`),
      onWithheld(message) {
        note = message;
      },
    });
    show(picture);
    say("text-note", session.pipeline.truncated > before ? `${note} The text was cut.` : note);
    keep.onclick = async () => save(await pngOf(picture), `${seed}.png`);
    keep.hidden = false;
  }

  /** @type {AbortController | undefined} */
  let running;
  function begin() {
    if (running) return;
    running = new AbortController();
    const { signal } = running;
    start.textContent = "Stop";
    act(async () => {
      try {
        await paint(signal);
      } catch (error) {
        say("text-note", signal.aborted ? "Stopped." : "");
        if (error !== signal.reason) throw error;
      } finally {
        running = undefined;
        start.textContent = "Paint";
      }
    });
  }
  onToggle(start, () => (running ? running.abort() : begin()));
  sendOnEnter(text, begin);
  start.textContent = "Paint";
  say("text-name", "What to paint");
  text.rows = 2;
  byId("reader").hidden = false;
  return {};
}
