// From a text, a recording or a picture to the answer that a bundle's task gives.

/** @import * as Api from "../../pipeline.js" */

/**
 * What a task's file exports. It is the twin of the file of the same name in wgtorch/tasks.
 * @typedef {object} Twin
 * @property {(session: Session, given: any, options: any) => Promise<unknown>} run One answer.
 * @property {string[]} [OPTIONS] Those that `run` takes, besides the ones for any task.
 * @property {(task: any) => Promise<unknown>} [preload] Imports what only some models need.
 */

import { imported, need } from "../errors.js";
import { bundleFor, loadWith } from "../load.js";
import { loadTokenizer, tokenizerLibrary } from "../tokenizer.js";
import { Session } from "./session.js";

/** Each is spelled out, so that a bundler can follow it. @type {Record<string, () => Promise<Twin>>} */
const TWINS = {
  boxes: () => import("./boxes.js"),
  caption: () => import("./caption.js"),
  click_mask: () => import("./click_mask.js"),
  depth: () => import("./depth.js"),
  diffusion: () => import("./diffusion.js"),
  embedding: () => import("./embedding.js"),
  features: () => import("./features.js"),
  labels: () => import("./labels.js"),
  mask: () => import("./mask.js"),
  picture: () => import("./picture.js"),
  question: () => import("./question.js"),
  spans: () => import("./spans.js"),
  tensors: () => import("./tensors.js"),
  transcript: () => import("./transcript.js"),
  voice: () => import("./voice.js"),
  zero_shot: () => import("./zero_shot.js"),
};
/** A task with no use for one of these passes it over. */
const FOR_ANY_TASK = ["top", "threshold", "signal", "onProgress", "onRun", "onPicture"];

/** @type {typeof Api.pipeline} */
export const pipeline = async (source, options = {}) => {
  const bundle = await bundleFor(source, options);
  const { task, generation, beside, wgtorch } = bundle.manifest;
  const again =
    "This bundle is from before pipelines: bundle it again with this version, or use load.";
  need(task !== undefined, again, "format");
  need(task || !generation, "This bundle generates text: use loadGenerator.");
  need(task, "This bundle records no task: export it with --task, or use load.");
  const newer = `This bundle's ${task.answer} task needs wgtorch ${wgtorch}, as in its pipeline.js.`;
  need(Object.hasOwn(TWINS, task.answer), newer, "format");

  const twin = imported(TWINS[task.answer]());
  const preloaded = twin.then(
    ({ preload }) => preload && imported(preload({ ...task, generation })),
  );
  const code = Promise.all([preloaded, task.tokenizer && tokenizerLibrary()]);
  code.catch(() => {}); // It is heard while the model loads.
  const generating = generation && (await imported(import("../generation/generator.js")));
  const loadModel = generating ? generating.loadGeneratorWith : loadWith;
  const session = new Session(
    { ...task, generation },
    await loadModel(bundle, options, { records: task, code, beside }),
  );
  try {
    if (task.tokenizer) session.tokenizer = await loadTokenizer(session.read(task.tokenizer));
    return callable(session, await twin);
  } catch (error) {
    session.model.destroy();
    throw error;
  }
};

/** @param {Session} session @param {Twin} twin @returns {Api.Pipeline<any>} */
function callable(session, twin) {
  /** Calls take turns, since they share the session. @type {Promise<unknown>} */
  let last = Promise.resolve();
  /** @param {unknown} given @param {Api.CallOptions} [all] @returns {Promise<any>} */
  const call = async (given, all = {}) => {
    const options = checked(all, twin);
    const answer = last.then(async () => {
      session.call = options;
      if (!Array.isArray(given)) return twin.run(session, given, options);
      const answers = [];
      for (const each of given) answers.push(await twin.run(session, each, options));
      return answers;
    });
    last = answer.catch(() => {});
    return answer;
  };
  const { task, model, generator } = session;
  const facts = { task, model, generator, truncated: 0, destroy: () => model.destroy() };
  const answer = Object.assign(call, facts);
  const get = () => [session, ...session.programs.values()].reduce((n, s) => n + s.truncated, 0);
  return Object.defineProperty(answer, "truncated", { get });
}

/** Without those that are null or undefined. @param {Api.CallOptions} all @param {Twin} twin */
function checked(all, { OPTIONS = [] }) {
  const given = Object.entries(all).filter(([, value]) => (value ?? null) !== null);
  for (const [name] of given) {
    need([...OPTIONS, ...FOR_ANY_TASK].includes(name), `This model takes no ${name}.`);
  }
  const options = Object.fromEntries(given);
  const { top = 0, threshold = 0 } = options;
  need(Number.isInteger(top) && top >= 0, `top must be 0 or more, not ${top}.`);
  need(Number.isFinite(threshold), `threshold must be a number, not ${threshold}.`);
  return options;
}

/** @type {typeof Api.loadAudio} */
export const loadAudio = async (source, rate) =>
  (await imported(import("./inputs/audio.js"))).loadAudio(source, rate);

/** @type {typeof Api.loadPicture} */
export const loadPicture = async (source) =>
  (await imported(import("./inputs/image_files.js"))).loadPicture(source);
