// A recording's way through the program that makes Whisper's spectrogram, a window at a time.

/** @import { Model } from "../../../wgtorch.js" */

const SILENCE = -10;

/**
 * As transformers makes it of the whole recording, which silence brings up to one window.
 * `window(start)` is filters x frames, from a frame on. Zeros follow the last.
 * @param {Float32Array} samples @param {Model} filters @param {number} hop @param {AbortSignal} [signal]
 */
export async function spectrogram(samples, filters, hop, signal) {
  const [{ length }, width] = [filters.inputs[0], filters.outputs[0].shape[1]];
  const last = Math.max(samples.length, width * hop) - 1;
  const [frames, half] = [Math.floor((last + 1) / hop), (length - (width - 1) * hop) >> 1];
  let [opening, peak] = /** @type {ArrayLike<number>[]} */ ([[], [SILENCE]]);

  /** @param {number} start */
  function featuresFrom(start) {
    signal?.throwIfAborted();
    // Both ends are mirrored.
    const piece = new Float32Array(length).map(
      (_, at) => samples[Math.abs(last - Math.abs(last - Math.abs(start * hop - half + at)))] ?? 0,
    );
    return filters.run([piece, Int32Array.of(frames - start), Float32Array.from(peak)]);
  }

  // The first window comes last, when the peak is known, and so need not be made again.
  for (let start = frames - 1 - ((frames - 1) % width); start >= 0; start -= width) {
    [opening, peak] = await featuresFrom(start);
  }
  /** @param {number} start */
  const window = async (start) => (start ? (await featuresFrom(start))[0] : opening);
  return { frames, window };
}
