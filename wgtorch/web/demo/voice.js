// The view of a voice: a text, and its sound.

/** @import { View } from "./page.js" */

import { button, byId, element, figure, save, say, sendOnEnter } from "./dom.js";
import { addField } from "./fields.js";
import { ask, session, whenFree } from "./page.js";

/** @returns {View} */
export function open() {
  const { speakers } = /** @type {any} */ (session.pipeline.task);
  const text = /** @type {HTMLTextAreaElement} */ (byId("text"));
  const speaker = speakers > 1 && addField("reader", "speaker", `Speaker, 0 to ${speakers - 1}`);
  const player = Object.assign(document.createElement("audio"), { id: "spoken", controls: true });
  const keep = Object.assign(element("button", {}, "Save"), { type: "button", hidden: true });
  const speak = whenFree(async () => {
    const sound = await ask(text.value, { speaker: speaker ? Number(speaker.value) : 0 });
    const file = wavOf(sound);
    URL.revokeObjectURL(player.src);
    player.src = URL.createObjectURL(file);
    keep.before(player);
    Object.assign(keep, { hidden: false, onclick: () => save(file, "speech.wav") });
    say("text-note", `${figure(sound.samples.length / sound.rate)} s`);
    player.play().catch(() => {}); // A browser may wait for a press of its own button.
  });
  Object.assign(button("read"), { textContent: "Speak", onclick: speak }).after(keep);
  sendOnEnter(text, speak);
  byId("reader").hidden = false;
  return {};
}

/** One channel of 16-bit samples. @param {{samples: Float32Array, rate: number}} sound */
function wavOf({ samples, rate }) {
  const data = Int16Array.from(samples, (n) => Math.round(32767 * Math.max(-1, Math.min(n, 1))));
  const format = [Uint32Array.of(16), Uint16Array.of(1, 1), Uint32Array.of(rate, 2 * rate)];
  const head = ["RIFF", Uint32Array.of(36 + data.byteLength), "WAVEfmt ", ...format];
  const rest = [Uint16Array.of(2, 16), "data", Uint32Array.of(data.byteLength), data];
  return new Blob([...head, ...rest], { type: "audio/wav" });
}
