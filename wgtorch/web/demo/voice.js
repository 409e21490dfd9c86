// The view of a voice: a text, and its sound.

/** @import { View } from "./page.js" */

import { addSave, button, byId, figure, say } from "./dom.js";
import { addField } from "./fields.js";
import { ask, session } from "./page.js";
import { offerRun } from "./running.js";

/** @returns {View} */
export function open() {
  const { speakers } = /** @type {any} */ (session.pipeline.task);
  const text = /** @type {HTMLTextAreaElement} */ (byId("text"));
  const speaker = speakers > 1 && addField("reader", "speaker", `Speaker, 0 to ${speakers - 1}`);
  const player = Object.assign(document.createElement("audio"), { id: "spoken", controls: true });
  const offer = addSave(button("read"));
  player.hidden = true;
  byId("text-note").before(player);
  if (speaker) Object.assign(speaker, { inputMode: "numeric", placeholder: "0" });

  /** @param {AbortSignal} signal */
  async function speak(signal) {
    // The last text's sound must not pass for this one's.
    player.pause();
    player.hidden = true;
    offer();
    say("text-note", "");
    const sound = await ask(text.value, { signal, speaker: speaker ? Number(speaker.value) : 0 });
    const file = wavOf(sound);
    URL.revokeObjectURL(player.src);
    Object.assign(player, { src: URL.createObjectURL(file), hidden: false });
    offer(file);
    say("text-note", `${figure(sound.samples.length / sound.rate)} s`);
    player.play().catch(() => {}); // A browser may wait for a press of its own button.
  }

  offerRun(speaker ? [text, speaker] : [text], speak, () => say("text-note", "Stopped."));
  say("read", "Speak");
  byId("reader").hidden = false;
  return {};
}

/** One channel of 16-bit samples. @param {{samples: Float32Array, rate: number}} sound */
function wavOf({ samples, rate }) {
  const data = Int16Array.from(samples, (n) => Math.round(32767 * Math.max(-1, Math.min(n, 1))));
  const format = [Uint32Array.of(16), Uint16Array.of(1, 1), Uint32Array.of(rate, 2 * rate)];
  const head = ["RIFF", Uint32Array.of(36 + data.byteLength), "WAVEfmt ", ...format];
  const rest = [Uint16Array.of(2, 16), "data", Uint32Array.of(data.byteLength), data];
  return new File([...head, ...rest], "speech.wav", { type: "audio/wav" });
}
