// Speech recognition: one text from the windows of a recording.

/** @import { Generator } from "../../generate.js" */
/** @import { CallOptions, Recording } from "../../pipeline.js" */
/** @import { Mel } from "./inputs/audio.js" */
/** @import { Session } from "./session.js" */
/** @typedef {{rate: number, hop: number, blank: number, separator: string, mel: Mel}} Settings */

import { need } from "../errors.js";
import { listen, loadAudio, logMel, windows } from "./inputs/audio.js";
import { holding, rounded } from "./inputs/lengths.js";
import { highest, rowsOf } from "./scores.js";

export const OPTIONS = ["language", "onText"];

/** @param {Session<Settings>} session @param {Recording} given @param {CallOptions} options */
export async function run(session, given, { language, signal, onText }) {
  const { task, generator } = session;
  need(generator || !language, "This model takes no language.");
  const samples = await loadAudio(given, task.rate);
  const texts = generator
    ? dictated(generator, task, samples, { language, signal })
    : spelled(session, samples);
  let text = "";
  for await (text of texts) onText?.(text);
  return text;
}

/**
 * For a model that scores each frame's letters (CTC). It yields the whole text so far.
 * @param {Session<Settings>} session @param {Float32Array} recording
 */
async function* spelled(session, recording) {
  const { hop, blank, separator } = session.task;
  const { lengths } = session.task.row;
  let [text, previous] = ["", blank];
  for (const { samples, before, after } of windows(recording, lengths.max, hop)) {
    const frames = Math.max(rounded(samples.length / hop), 1);
    const [first, spare] = [before, after].map((n) => rounded((n / samples.length) * frames));
    const padded = holding(lengths, samples.length) > samples.length;
    const end = spare || padded ? frames - spare : undefined;
    const [result] = await listen(session, samples);
    for (const scores of rowsOf(result).slice(first, end)) {
      const letter = scores.indexOf(highest(scores));
      if (letter !== previous && letter !== blank) text += session.nameOf(letter);
      previous = letter;
    }
    yield text.replaceAll(separator, " ").trim();
  }
}

/**
 * For a model that writes tokens. The end of the text may change with the next window.
 * @param {Generator} generator @param {Settings} task @param {Float32Array} recording
 * @param {{language?: string, signal?: AbortSignal}} options
 */
async function* dictated(generator, { hop, mel }, recording, options) {
  const { shape } = generator.model.inputs[2];
  /** @type {number[][]} */
  let [settled, open] = [[], []];
  for (const { samples } of windows(recording, shape[2] * hop, hop)) {
    const data = logMel(samples, mel, hop, shape[2]);
    /** @type {number[]} */
    const later = [];
    let [keep, skip] = [open.length, 0];
    for await (const token of generator.generate({ data, shape }, options)) {
      if (!generator.endTokens.includes(token)) later.push(token);
      [keep, skip] = seam(open, later);
      yield generator.decode([...settled, ...open.slice(0, keep), ...later.slice(skip)]).trim();
    }
    [settled, open] = [[...settled, ...open.slice(0, keep)], later.slice(skip)];
  }
}

/**
 * Where to leave one and enter the other: the middle of the overlap that agrees best.
 * @param {number[]} earlier @param {number[]} later
 */
export function seam(earlier, later) {
  let [best, place] = [0, [earlier.length, 0]];
  for (let reach = 1; reach < earlier.length + later.length; reach++) {
    const [left, right] = [earlier.length - reach, reach - earlier.length].map((n) =>
      Math.max(n, 0),
    );
    const count = Math.min(earlier.length - left, later.length - right);
    let equal = 0;
    for (let at = 0; at < count; at++) equal += Number(earlier[left + at] === later[right + at]);
    const merit = equal / reach + reach / 10_000;
    if (equal > 1 && merit > best)
      [best, place] = [merit, [left + (count >> 1), right + (count >> 1)]];
  }
  return place;
}
