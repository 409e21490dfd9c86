// A recording as a model's input.

/** @import { Recording } from "../../../pipeline.js" */
/** @import { Session } from "../session.js" */

import { need, WgtorchError } from "../../errors.js";
import { runRow } from "../rows.js";
import { holding, rounded } from "./lengths.js";

/** @param {Session} session @param {Recording} given */
export const read = async (session, given) => ({
  results: await listen(session, await loadAudio(given, session.task.rate)),
});

/** The outputs for some samples. @param {Session} session @param {Float32Array} samples */
export function listen(session, samples) {
  const { rate, row, standardise, padding } = session.task;
  const [seconds, room] = [samples.length, row.lengths.max].map((n) => (n / rate).toFixed(1));
  const limit = `this model takes ${room}: shorten or split it`;
  need(samples.length <= row.lengths.max, `The recording lasts ${seconds} s, and ${limit}.`);
  const length = holding(row.lengths, samples.length);
  need(
    padding !== "none" || length === samples.length,
    `The recording, or its last window, has ${samples.length} samples, and padding it to ${length} ` +
      "would change this model's answer. Export it with a length that varies.",
  );
  return runRow(session, standardise ? standardised(samples) : samples);
}

/** One channel at `rate`. @param {Recording} source @param {number} rate */
export async function loadAudio(source, rate) {
  const samples = await samplesOf(source, rate);
  need(samples.length, "The recording is empty.");
  need(samples.every(Number.isFinite), "The recording holds NaN or infinity.");
  return samples;
}

/** @param {any} source @param {number} rate @returns {Promise<Float32Array>} */
async function samplesOf(source, rate) {
  if (source instanceof Blob) return decoded(source, rate);
  const isBuffer = typeof source?.getChannelData === "function";
  const own = isBuffer ? { samples: mixed(source), rate: source.sampleRate } : source;
  const kinds = "a Blob, an AudioBuffer, or {samples, rate} with a Float32Array";
  need(own?.samples instanceof Float32Array && own.rate > 0, `This model takes ${kinds}.`);
  if (own.rate === rate || !own.samples.length) return own.samples;
  return decoded(asWav(own.samples, own.rate), rate);
}

/**
 * A browser filters when it resamples a file. It only interpolates when it plays a buffer.
 * @param {Float32Array<ArrayBuffer>} samples @param {number} rate
 */
function asWav(samples, rate) {
  const { byteLength } = samples;
  const monoFloats = [16, 3 | (1 << 16), rate, 4 * rate, 4 | (32 << 16)];
  const head = ["RIFF", Uint32Array.of(36 + byteLength), "WAVEfmt ", Uint32Array.from(monoFloats)];
  return new Blob([...head, "data", Uint32Array.of(byteLength), samples]);
}

/** @param {Blob} file @param {number} rate */
async function decoded(file, rate) {
  const advice = "A worker cannot decode or resample sound: call loadAudio in the page.";
  need(globalThis.OfflineAudioContext, advice, "unsupported");
  const context = new OfflineAudioContext(1, 1, rate);
  const sound = await context.decodeAudioData(await file.arrayBuffer()).catch((error) => {
    const what = file instanceof File ? file.name : "the recording";
    throw new WgtorchError("usage", `This browser cannot read ${what} as audio: ${error.message}`);
  });
  return mixed(sound);
}

/** @param {AudioBuffer} sound */
function mixed(sound) {
  const mono = new Float32Array(sound.length);
  for (let channel = 0; channel < sound.numberOfChannels; channel++) {
    const samples = sound.getChannelData(channel);
    for (let at = 0; at < mono.length; at++) mono[at] += samples[at] / sound.numberOfChannels;
  }
  return mono;
}

/**
 * Each shares a third of its length with the next. `before` and `after` count the samples at its
 * ends that are there only as context.
 * @param {Float32Array} samples @param {number} length @param {number} hop
 */
export function* windows(samples, length, hop) {
  const context = rounded(length / 6 / hop) * hop;
  for (let start = 0; ; start += length - 2 * context) {
    const last = start + length >= samples.length;
    const [before, after] = [start && context, last ? 0 : context];
    yield { samples: samples.subarray(start, start + length), before, after };
    if (last) return;
  }
}

/** @param {Float32Array} samples */
export function standardised(samples) {
  const mean = samples.reduce((sum, value) => sum + value, 0) / samples.length;
  const variance = samples.reduce((sum, value) => sum + (value - mean) ** 2, 0) / samples.length;
  return samples.map((value) => (value - mean) / Math.sqrt(variance + 1e-7));
}
