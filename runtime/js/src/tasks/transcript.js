// Speech recognition: the text of a recording, by a model that spells (CTC) or by Whisper.

/** @import { CallOptions, Recording } from "../../pipeline.js" */
/** @import { Generation } from "../format.js" */
/** @import { Session } from "./session.js" */
/** @typedef {{blank: number, separator: string, cleanUpSpaces: boolean}} Spelling */
/** @typedef {{rate: number, hop: number, generation: Generation} & Spelling} Settings */

import { imported, need } from "../errors.js";
import { clean } from "../generation/detokenising.js";
import { listen, loadAudio, windows } from "./inputs/audio.js";
import { holding, rounded } from "./inputs/lengths.js";
import { highest, rowsOf } from "./scores.js";

const FOR_WHISPER = ["language", "task", "prompt", "timestamps"];
export const OPTIONS = [...FOR_WHISPER, "onText", "onCut"];

/** @param {Settings} task */
export const preload = async (task) => task.generation && import("./dictation.js");

/** @param {Session<Settings>} session @param {Recording} given @param {CallOptions} options */
export async function run(session, given, options) {
  const { task, generator } = session;
  if (generator) {
    const { dictation } = await imported(import("./dictation.js"));
    return dictation(generator, session, options)(await loadAudio(given, task.rate));
  }
  for (const name of FOR_WHISPER) {
    need(!(name in options), `This model takes no ${name}: that is for Whisper.`);
  }
  let text = "";
  for await (text of spelled(session, await loadAudio(given, task.rate))) options.onText?.(text);
  return text;
}

/**
 * For a model that scores each frame's letters (CTC). It yields the whole text so far.
 * @param {Session<Settings>} session @param {Float32Array} recording
 */
async function* spelled(session, recording) {
  const { hop, blank, separator, cleanUpSpaces } = session.task;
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
    const spaced = text.replaceAll(separator, " ").trim();
    yield cleanUpSpaces ? clean(spaced) : spaced;
  }
}
