// One text from the windows of a recording, as in wgtorch/tasks/transcripts.py.
// Each function yields the whole text so far.

/** @import { Generation, Mel } from "../format.js" */
/** @import { Generator } from "../generate.js" */

import { highest, nameOf, rowsOf } from "./answers.js";
import { logMel, standardised, windows } from "./audio.js";
import { holding, rounded } from "./lengths.js";
import { engineOf, session } from "./page.js";
import { rowOf, runRow } from "./rows.js";

/** @param {Float32Array} samples */
export const runSamples = (samples) =>
  runRow(session.demo.task.standardise ? standardised(samples) : samples);

/** For a model that scores each frame's letters. @param {Float32Array} recording */
export async function* spelled(recording) {
  const [{ hop, blank, separator }, { lengths }] = [session.demo.task, rowOf()];
  let [text, previous] = ["", blank];
  for (const { samples, before, after } of windows(recording, lengths.max, hop)) {
    const frames = Math.max(rounded(samples.length / hop), 1);
    const [first, spare] = [before, after].map((n) => rounded((n / samples.length) * frames));
    const padded = holding(lengths, samples.length) > samples.length;
    const end = spare || padded ? frames - spare : undefined;
    for (const scores of rowsOf(await runSamples(samples)).slice(first, end)) {
      const letter = scores.indexOf(highest(scores));
      if (letter !== previous && letter !== blank) text += nameOf(letter);
      previous = letter;
    }
    yield text.replaceAll(separator, " ").trim();
  }
}

/**
 * For a model that writes tokens. The end of the text may change with the next window.
 * @param {Float32Array} recording @param {Generator} generator @param {string} [language]
 */
export async function* dictated(recording, generator, language) {
  const { hop, mel } = session.demo.task;
  const { endTokens } = /** @type {Generation} */ (engineOf(generator.model).manifest.generation);
  const [shape, text] = [generator.model.inputs[2].shape, Reflect.get(generator, TEXT)];
  /** @type {number[][]} */
  let [settled, open] = [[], []];
  for (const { samples } of windows(recording, shape[2] * hop, hop)) {
    const data = logMel(samples, /** @type {Mel} */ (mel), hop, shape[2]);
    /** @type {number[]} */
    const later = [];
    let [keep, skip] = [open.length, 0];
    for await (const token of generator.generate({ data, shape }, { language })) {
      if (!endTokens.includes(token)) later.push(token);
      [keep, skip] = seam(open, later);
      yield text.decode([...settled, ...open.slice(0, keep), ...later.slice(skip)]).trim();
    }
    [settled, open] = [[...settled, ...open.slice(0, keep)], later.slice(skip)];
  }
}

const TEXT = Symbol.for("wgtorch.text");

/**
 * Where to leave one and enter the other: the middle of the overlap that agrees best.
 * @param {number[]} earlier @param {number[]} later
 */
function seam(earlier, later) {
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
