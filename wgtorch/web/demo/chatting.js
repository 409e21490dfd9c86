// The view of a language model: a conversation, or for one with no chat template, completions.

/** @import { Generator, Message } from "../generate.js" */
/** @import { View } from "./page.js" */

import { button, byId, element, say, sendOnEnter } from "./dom.js";
import { act, onPress, session } from "./page.js";
import { showOutcome } from "./panels.js";

const CUT = {
  context: "The context is full. Start a new chat.",
  length: "That is the model's longest reply.",
};

/** @returns {View} */
export function open() {
  const [field, log] = [/** @type {HTMLTextAreaElement} */ (byId("message")), byId("messages")];
  const send = button("send");
  const current = () => /** @type {Generator} */ (session.generator);
  /** @type {Message[]} */
  let said = [];
  /** Set while a reply is on its way. @type {AbortController | undefined} */
  let replying;

  /** @param {string} content @param {AbortSignal} signal */
  async function reply(content, signal) {
    const generator = current();
    const options = { signal, temperature: generator.settings.temperature };
    const asked = [...said, { role: "user", content: content.trim() }];
    // A request that is refused throws here, and so stays in the field.
    const pieces = generator.hasChatTemplate
      ? generator.chat(asked, options)
      : generator.complete(content, options);
    const answer = element("li", { className: "assistant" });
    log.append(element("li", { className: "user" }, content), answer);
    if (field.value === content) field.value = "";
    log.scrollTop = log.scrollHeight;
    log.ariaBusy = "true";
    try {
      for await (const piece of pieces) {
        const following = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
        answer.append(piece);
        if (following) log.scrollTop = log.scrollHeight;
        showOutcome(generator);
      }
    } catch (error) {
      if (!signal.aborted) throw error;
    } finally {
      said = [...asked, { role: "assistant", content: answer.textContent }];
      const { stop } = generator.outcome;
      if (stop !== "end") answer.dataset.note = stop ? CUT[stop] : "Stopped.";
      log.ariaBusy = "false";
      showOutcome(generator);
    }
  }

  // One button sends and stops, so that the focus stays on it.
  send.onclick = () => {
    if (replying) return replying.abort();
    const content = field.value;
    if (!content.trim()) return;
    replying = new AbortController();
    const { signal } = replying;
    say("send", "Stop");
    act(() =>
      reply(content, signal).finally(() => {
        replying = undefined;
        say("send", "Send");
      }),
    );
  };
  onPress(button("forget"), () => {
    said = [];
    log.replaceChildren();
  });
  sendOnEnter(field, "send");
  if (!current().hasChatTemplate) field.placeholder = "Your prompt";
  byId("chat").hidden = false;
  return {};
}
