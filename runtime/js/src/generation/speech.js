// The prompt that a decoder is given, as in wgtorch/program/speech.py.

/** @import { Generation } from "../format.js" */

import { need } from "../errors.js";

/**
 * A null in it is a language to detect. As in transformers, naming a language or a task sets the
 * model's `forced_decoder_ids` aside.
 * @param {Generation} facts @param {{language?: string, task?: string}} asked
 * @returns {(number | null)[]}
 */
export function openingFor({ opening, languages, speech }, { language, task }) {
  const tasks = speech?.tasks ?? {};
  needOneOf("language", language, Object.keys(languages));
  needOneOf("task", task, Object.keys(tasks));
  if (!language && !task) return [...opening];
  if (!speech) return opening.map((token) => token ?? languages[language ?? ""]);
  const chosen = tasks[task || speech.task || "transcribe"];
  return [
    opening[0],
    ...(Object.keys(languages).length
      ? [languages[language || speech.language || ""] ?? null]
      : []),
    ...(chosen === undefined ? [] : [chosen]),
    ...opening.slice(-1).filter((token) => token !== null && token === speech.noTimestamps),
  ];
}

/** @param {Generation} facts @param {readonly (number | null)[]} given @param {unknown} asked */
export function needOpening({ opening, languages, vocabulary }, given, asked) {
  need(opening.length, "This model has no encoder, so its prompt is its opening.");
  need(!asked, "An opening has its own language and task.");
  const ids = given.filter((id) => id !== null);
  const sound = ids.every((id) => Number.isInteger(id) && id >= 0 && id < vocabulary);
  need(ids.length && sound, `An opening is token ids, of which there are ${vocabulary}.`);
  const holes = Object.keys(languages).length && given[0] !== null ? 1 : 0;
  const limit = "An opening may have one null, for a language, after its first token.";
  need(given.length - ids.length <= holes, limit);
}

/** @param {string} name @param {string | undefined} given @param {string[]} known */
export function needOneOf(name, given, known) {
  const choices = known.length ? `one of ${known.join(", ")}` : "left out for this model";
  need(!given || known.includes(given), `${name} must be ${choices}.`);
}
