// The view of a language model: a conversation, or for one with no chat template, completions.

/** @import { Generator } from "../generate.js" */
/** @import { View } from "./page.js" */
/** @typedef {{file: Blob, url: string}} Picture Its `url` holds its bytes, so that it can be stored. */
/** @typedef {{role: string, content: string, note?: string, pictures?: Picture[]}} Entry */

import { loadPicture } from "../pipeline.js";
import { button, byId, element, following, onToggle, say, sendOnEnter } from "./dom.js";
import { recall, remember } from "./keeping.js";
import { act, complain, offerFiles, onPress, session, whenFree } from "./page.js";
import { showOutcome } from "./panels.js";

const NOTES = {
  context: "The context is full. Start a new chat.",
  length: "That is the model's longest reply.",
  end: undefined,
  stop: undefined,
};
const STOPPED = "Stopped.";
/** A press this soon after Stop has turned into Send was meant for Stop. */
const REACTION_MS = 500;

/** @returns {Promise<View>} */
export async function open() {
  const field = /** @type {HTMLTextAreaElement} */ (byId("message"));
  const log = byId("messages");
  const current = () => /** @type {Generator} */ (session.generator);
  /** @type {Entry[]} */
  let said = recall("chat") ?? [];
  for (const picture of said.flatMap(({ pictures = [] }) => pictures)) {
    picture.file = await (await fetch(picture.url)).blob();
  }
  /** Set while a reply is on its way. @type {AbortController | undefined} */
  let replying;
  let ended = { time: -Infinity, draft: "" };
  /** For the next message. @type {Picture[]} */
  let attached = [];

  /** @param {Picture[]} pictures */
  function attach(pictures) {
    attached = pictures;
    button("attach-choose").textContent =
      `Add picture${pictures.length ? ` (${pictures.length})` : ""}`;
    const thumbnails = pictures.map((picture) => {
      const node = element("button", {}, imageOf(picture));
      node.ariaLabel = "Remove this picture";
      onToggle(node, () => attach(attached.filter((each) => each !== picture)));
      return node;
    });
    byId("attached").replaceChildren(...thumbnails);
    byId("attached").hidden = !pictures.length;
  }

  /** A request that is refused throws here. @param {string} content @param {AbortSignal} signal */
  function request(content, signal) {
    const generator = current();
    const { hasChatTemplate, settings } = generator;
    const options = { signal, temperature: settings.temperature };
    const messages = [...said, { role: "user", content, pictures: attached }].map(messageOf);
    try {
      if (!hasChatTemplate) return generator.complete(content, options);
      return generator.chat(messages, options);
    } catch (error) {
      if (!Object(error).tooLong) throw error;
      throw new Error(
        hasChatTemplate && said.length
          ? "The context is full: the conversation leaves no room for this. Start a new chat."
          : "This text is too long: it leaves no room in the model's context. Shorten it.",
      );
    }
  }

  /** @param {AbortSignal} signal */
  async function reply(signal) {
    const generator = current();
    // The command line trims a message too. In a prompt, a last space matters.
    const content = generator.hasChatTemplate ? field.value.trim() : field.value;
    const pieces = request(content, signal).pieces();
    /** @type {Entry[]} */
    const turn = [
      { role: "user", content, pictures: attached },
      { role: "assistant", content: "" },
    ];
    const [asked, shown] = turn.map(bubble);
    const [, answer] = turn;
    answer.note = STOPPED; // If the page goes away first.
    said.push(...turn);
    field.value = "";
    attach([]);
    log.append(asked, shown);
    log.scrollTop = log.scrollHeight;
    log.ariaBusy = "true";
    try {
      for await (const { kind, value } of pieces) {
        if (kind === "reasoning") shown.dataset.note = "Thinking…";
        else delete shown.dataset.note;
        if (kind === "text") {
          answer.content += value;
          following(log, () => shown.append(value));
        }
        showOutcome(generator);
      }
    } catch (error) {
      if (signal.aborted) return;
      // Only now is it known how long pictures are. They would stop every later message too.
      if (Object(error).tooLong) {
        said = said.slice(0, -turn.length);
        for (const node of [asked, shown]) node.remove();
        field.value ||= content;
        attach([...(turn[0].pictures ?? []), ...attached]);
      }
      throw error;
    } finally {
      const { stop } = generator.outcome;
      const note = stop ? NOTES[stop] : STOPPED;
      answer.note = note;
      delete shown.dataset.note;
      if (note) following(log, () => Object.assign(shown.dataset, { note }));
      if (!signal.aborted) ended = { time: performance.now(), draft: field.value };
      log.ariaBusy = "false";
      showOutcome(generator);
      keep();
    }
  }

  const send = whenFree(async () => {
    if (!field.value.trim()) return;
    replying = new AbortController();
    const { signal } = replying;
    say("send", "Stop");
    try {
      await reply(signal);
    } finally {
      replying = undefined;
      say("send", "Send");
    }
  });

  function keep() {
    if (remember("chat", said)) return;
    // The pictures did not fit, and what follows one makes no sense without it.
    const first = said.findIndex(({ pictures }) => pictures?.length);
    remember("chat", said.slice(0, Math.max(first, 0)));
  }

  // One button sends and stops, so that the focus stays on it.
  onToggle(button("send"), () => {
    if (replying) return replying.abort();
    const late = performance.now() - ended.time < REACTION_MS && field.value === ended.draft;
    if (!late) send();
  });
  sendOnEnter(field, () => field.value.trim() && send());
  onPress(button("forget"), () => {
    said = [];
    attach([]);
    log.replaceChildren();
    keep();
  });
  addEventListener("pagehide", keep);
  if (!current().hasChatTemplate) field.placeholder = "Your prompt";
  log.replaceChildren(...said.map(bubble));
  byId("chat").hidden = false;
  log.scrollTop = log.scrollHeight;
  if (!current().readsPictures) return {};
  /** @param {Blob} file */
  function take(file) {
    // It shows at once, even during a reply. A message that is sent meanwhile waits for it.
    const adding = pictureOf(file).then((picture) => attach([...attached, picture]));
    adding.catch(complain);
    act(() => adding);
  }
  byId("attach-choose").hidden = false;
  offerFiles("attach", take);
  return { take };
}

/** @param {Entry} entry */
function messageOf({ role, content, pictures = [] }) {
  const parts = pictures.map(({ file }) => ({ type: "image", image: file }));
  return { role, content: parts.length ? [...parts, { type: "text", text: content }] : content };
}

/** @param {Entry} entry */
function bubble({ role, content, note, pictures = [] }) {
  const images = pictures.map(imageOf);
  const node = element("li", { className: role }, ...images, ...(content ? [content] : []));
  node.dir = "auto";
  if (note) node.dataset.note = note;
  return node;
}

/** @param {Picture} picture */
const imageOf = ({ url }) => Object.assign(new Image(), { src: url, alt: "Your picture" });

/** @param {Blob} file @returns {Promise<Picture>} */
async function pictureOf(file) {
  (await loadPicture(file)).close();
  const reader = new FileReader();
  await new Promise((onload, onerror) => {
    Object.assign(reader, { onload, onerror }).readAsDataURL(file);
  });
  return { file, url: String(reader.result) };
}
