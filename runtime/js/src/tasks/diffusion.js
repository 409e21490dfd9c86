// Stable Diffusion and its kin: noise becomes a picture, in steps that a text guides.

/** @import { CallOptions } from "../../pipeline.js" */
/** @import { Session } from "./session.js" */

import { need } from "../errors.js";
import { loadTokenizer } from "../tokenizer.js";
import { enough, textsOf } from "./inputs/text.js";
import { framed } from "./inputs/tokens.js";
import { rowsOf } from "./scores.js";
import { chosenSeed, seedOfDraw } from "./seeds.js";
import { inTiles } from "./tiled_decoding.js";

export const OPTIONS = [
  ...["negativePrompt", "steps", "guidance", "seed", "latents"],
  ...["onPreview", "onWithheld", "onTiled"],
];
const CARRIED = ["latents", "history", "sample", "timestep"];
const [NEGATIVE, PROMPT] = [0, 1];
const WITHHELD =
  "The model's safety checker withheld the picture, so it is black. Try another prompt or seed.";

/** @param {Session} session @param {string} given @param {CallOptions} options */
export async function run(session, given, options) {
  const { task, model } = session;
  const { negativePrompt, steps = task.steps, guidance = task.guidance, latents } = options;
  const { onPreview, onProgress, onWithheld = console.warn } = options;
  const [first, total] = rowsFor(task.evaluations, steps);
  const finite = typeof guidance === "number" && Math.abs(guidance) < 1e4;
  need(finite, `guidance must be a number, such as 7.5, not ${guidance}.`);
  const seed = chosenSeed(options.seed);
  const noise = firstNoise(latents, model.programs.start.inputs[2]);
  const guided = guidance > 1 && !task.distilled;
  const passes = guided ? [NEGATIVE, PROMPT] : [PROMPT];
  if (negativePrompt && !guided) {
    const cause = task.distilled ? "this model takes none" : "guidance is 1 or less";
    console.warn(`The negative prompt has no effect, since ${cause}.`);
  }

  const kept = Float32Array.of(Number(negativePrompt !== undefined || !task.zerosForNoNegative), 1);
  const ids = await idsOf(session, [negativePrompt ?? "", given]);
  await session.submit("text_encoder", [kept, ...ids]);
  const isGiven = Int32Array.of(Number(latents !== undefined));
  await session.submit("start", [seedOfDraw(seed, 0), Int32Array.of(first), noise, isGiven]);
  for (let done = 1; done <= total; done++) {
    for (const prompt of passes) {
      const weight = prompt === PROMPT && (guided || task.distilled) ? guidance : 1;
      await session.submit(task.denoiser, [Int32Array.of(prompt), Float32Array.of(weight)]);
      session.carry(`${task.denoiser}.prediction`, "start.prediction");
    }
    await session.submit("step", [seedOfDraw(seed, done), Int32Array.of(first + done - 1)]);
    for (const port of CARRIED) session.carry(`step.next_${port}`, `start.${port}`);
    // Reading waits for the step. Otherwise all would be queued at once, and none could be stopped.
    if (onPreview || onProgress || options.signal) {
      const small = pictureOf(await session.fetch("step", "preview"));
      onPreview?.(small);
      onProgress?.({ done, total });
    }
  }

  const tiled = model.programs.vae_decoder.inputs[0].varying;
  const [decoded] = tiled
    ? [await inTiles(session.program("vae_decoder"), await session.fetch("step", "next_latents"))]
    : await session.submit("vae_decoder", []);
  const picture = pictureOf(decoded ?? (await session.fetch("vae_decoder", "picture")));
  if (!task.safetyChecker) return picture;
  const [excess] = tiled
    ? await session.program("safety_checker").run([decoded])
    : await session.submit("safety_checker", []);
  if (rowsOf(excess, 1, false)[0][0] <= 0) return picture;
  onWithheld(WITHHELD);
  picture.data.set(picture.data.map((_, at) => (at % 4 < 3 ? 0 : 255)));
  return picture;
}

/** The first row of the scheduler's table, and how many. @param {number[]} counts @param {number} steps */
function rowsFor(counts, steps) {
  const most = counts.reduce((last, count, at) => (count ? at + 1 : last), 0);
  const whole = Number.isInteger(steps) && steps >= 1 && steps <= most;
  need(whole, `steps must be a whole number from 1 to ${most}, not ${steps}.`);
  need(counts[steps - 1], `This model's scheduler cannot take ${steps} steps.`);
  return [counts.slice(0, steps - 1).reduce((sum, count) => sum + count, 0), counts[steps - 1]];
}

/** @param {any} latents @param {{length: number, shape: readonly number[]}} port */
function firstNoise(latents, { length, shape }) {
  if (latents === undefined) return new Float32Array(length);
  const fits = latents.length === length && Array.from(latents).every(Number.isFinite);
  need(fits, `latents must be an array of finite numbers, of shape [${shape.join(", ")}], flat.`);
  return Float32Array.from(latents);
}

/** @param {Session} session */
const moreTokenizers = ({ task, read }) =>
  Promise.all(task.moreTokenizers.map((/** @type {any} */ file) => loadTokenizer(read(file))));

/** For each tokenizer, a row for each text. @param {Session} session @param {string[]} texts */
async function idsOf(session, texts) {
  const { task, model } = session;
  for (const text of texts) textsOf(task, text);
  const cut = new Set();
  const tokenizers = [session.tokenizer, ...(await session.kept(moreTokenizers))];
  const arrays = tokenizers.map((tokenizer, at) => {
    const limit = model.programs.text_encoder.inputs[at + 1].shape[1];
    const room = limit - framed(tokenizer, [[]]).ids.length;
    const array = new Int32Array(texts.length * limit).fill(task.padTokens[at]);
    for (const [row, text] of texts.entries()) {
      const { tokens } = enough(tokenizer, text, limit, "right");
      if (tokens.length > room) cut.add(row);
      array.set(framed(tokenizer, [tokens.slice(0, room)]).ids, row * limit);
    }
    return array;
  });
  session.truncated += cut.size;
  return arrays;
}

/** @param {import("./session.js").Result} values Height x width x 3, from 0 to 1. */
function pictureOf(values) {
  need(values.every(Number.isFinite), "The model's output holds NaN or infinity.");
  const picture = new ImageData(values.shape[1], values.shape[0]);
  picture.data.fill(255);
  for (let at = 0; at < values.length; at++)
    picture.data[at + Math.floor(at / 3)] = 255 * values[at];
  return picture;
}
