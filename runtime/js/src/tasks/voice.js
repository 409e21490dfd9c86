// VITS and MMS: a text becomes sound, as long as the durations that the model gives its letters.

/** @import { CallOptions } from "../../pipeline.js" */
/** @import { Session } from "./session.js" */

import { need } from "../errors.js";
import { chosenSeed, seedOfDraw } from "./seeds.js";

export const OPTIONS = ["seed", "speaker", "speed"];
const SENTENCES = /(?<=[.!?…।؟።])\s+|(?<=[。！？\n])/u;
const [SLOWEST, FASTEST] = [0.1, 10];
const NOT_FINITE = "The model's output holds NaN or infinity.";

/**
 * A text that is too long for one run is spoken sentence by sentence.
 * @param {Session} session @param {string} given @param {CallOptions} options
 */
export async function run(session, given, { seed, speaker = 0, speed = session.task.speed }) {
  const { task, model } = session;
  need(typeof given === "string", `This model reads text, not ${Object(given).constructor?.name}.`);
  const known = Number.isInteger(speaker) && speaker >= 0 && speaker < task.speakers;
  need(known, `speaker must be from 0 to ${task.speakers - 1}, not ${speaker}.`);
  const sane = typeof speed === "number" && speed >= SLOWEST && speed <= FASTEST;
  need(sane, `speed must be from ${SLOWEST} to ${FASTEST}, not ${speed}.`);
  const roman = !task.romanised || !/\P{ASCII}/u.test(given);
  need(roman, "This model reads only ASCII: romanise the text first, with uroman.");
  const chosen = chosenSeed(seed);
  const [mostTokens, mostFrames] = [model.programs.text_encoder, model.programs.decoder].map(
    ({ inputs: [{ length, maxLength = length }] }) => maxLength,
  );
  /** @type {Float32Array[]} */
  const pieces = [];
  let draws = 0;

  /** @param {string} text */
  async function speak(text) {
    const ids = Int32Array.from(tokens(task, text));
    if (!ids.length) return;
    if (ids.length <= mostTokens) {
      await session.submit("text_encoder", [
        { data: ids, shape: [1, ids.length] },
        ...[seedOfDraw(chosen, draws++), Int32Array.of(speaker), Float32Array.of(speed ?? 1)],
      ]);
      const [count] = await session.fetch("text_encoder", "frames");
      need(Number.isFinite(count), NOT_FINITE);
      if (count <= mostFrames) {
        const places = { data: new Int32Array(count).map((_, at) => at), shape: [count] };
        const [sound] = await session.submit("decoder", [places, seedOfDraw(chosen, draws++)]);
        need(sound.every(Number.isFinite), NOT_FINITE);
        return void pieces.push(/** @type {Float32Array} */ (sound));
      }
    }
    need([...text].length > 1, "The model gives one character more frames than it takes.");
    for (const part of partsOf(text)) await speak(part);
  }

  await speak(given);
  need(pieces.length, "The text has no character that this model can speak.");
  const lacking = String(tokens(task, "\0"));
  const own = new Set(given.match(/[\p{L}\p{N}]/gu));
  const unspoken = [...own].filter((each) => String(tokens(task, each)) === lacking).join("");
  if (unspoken) console.warn(`The model cannot speak "${unspoken}", which it left out.`);
  const samples = new Float32Array(pieces.reduce((sum, { length }) => sum + length, 0));
  let at = 0;
  for (const piece of pieces) {
    samples.set(piece, at);
    at += piece.length;
  }
  return { samples, rate: task.rate };
}

/** @param {any} task @param {string} text @returns {number[]} */
export function tokens({ vocabulary, wholeTokens, unknown, spellings, blanks }, text) {
  const known = (/** @type {string} */ each) => Object.hasOwn(vocabulary, each);
  if (unknown === null) text = Array.from(text, (c) => (known(c) ? c : c.toLowerCase())).join("");
  text = Array.from(text, (each) => spellings[each] ?? each).join("");
  if (unknown === null) text = [...text].filter(known).join("").trim();
  const whole = Object.keys(wholeTokens).sort((a, b) => b.length - a.length);
  const choices = whole.map((each) => each.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")).join("|");
  const blank = blanks ? [0] : [];
  const parts = text.split(new RegExp(`(${choices || "(?!)"})`, "u")).filter(Boolean);
  return parts.flatMap((part) =>
    whole.includes(part)
      ? [wholeTokens[part]]
      : blank.concat([...part].flatMap((each) => [vocabulary[each] ?? unknown, ...blank])),
  );
}

/** Its sentences, or else its halves, with their words whole if it has several. @param {string} text */
export function partsOf(text) {
  const sentences = text.split(SENTENCES).filter(Boolean);
  if (sentences.length > 1) return sentences;
  const characters = [...text];
  const middle = characters.length >> 1;
  const space = characters.lastIndexOf(" ", middle);
  const cut = space > middle >> 1 ? space : middle;
  return [characters.slice(0, cut).join(""), characters.slice(cut).join("")];
}
