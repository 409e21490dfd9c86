// Whisper's log-mel spectrogram of a recording, a window at a time.

/** @typedef {{window: number, filters: [first: number, weights: number[]][]}} Mel */

/** Powers of ten below the loudest level at which levels are cut off. */
const RANGE = 8;

/**
 * As transformers makes it of the whole recording, which silence brings up to `width` frames.
 * `window(start)` is filters x `width`, from a frame on. Zeros follow the last.
 * @param {Float32Array} samples @param {Mel} mel @param {number} hop @param {number} width
 * @param {AbortSignal} [signal]
 */
export async function spectrogram(samples, { window: size, filters }, hop, width, signal) {
  const last = Math.max(samples.length, width * hop) - 1;
  const [frames, half] = [Math.floor((last + 1) / hop), Math.floor(size / 2)];
  const powerOf = spectrumOf(size);
  const taper = Float64Array.from({ length: size }, (_, n) => Math.sin((Math.PI * n) / size) ** 2);
  const piece = new Float64Array(size);

  /** @param {number} start */
  function levelsFrom(start) {
    const levels = new Float32Array(filters.length * width).fill(-10);
    for (let frame = 0; frame < Math.min(width, frames - start); frame++) {
      const origin = (start + frame) * hop - half;
      if (origin >= samples.length) break;
      for (let n = 0; n < size; n++) {
        const mirrored = last - Math.abs(last - Math.abs(origin + n));
        piece[n] = mirrored < samples.length ? samples[Math.abs(mirrored)] * taper[n] : 0;
      }
      const power = powerOf(piece);
      for (let row = 0; row < filters.length; row++) {
        const [first, weights] = filters[row];
        let band = 0;
        for (let bin = 0; bin < weights.length; bin++) band += weights[bin] * power[first + bin];
        levels[row * width + frame] = Math.log10(Math.max(band, 1e-10));
      }
    }
    return levels;
  }

  const opening = levelsFrom(0);
  let peak = opening.reduce((most, level) => Math.max(most, level));
  for (let start = width; start < frames; start += width) {
    // An hour takes seconds, in which the page must answer.
    await (Reflect.get(globalThis, "scheduler")?.yield?.() ?? new Promise((go) => setTimeout(go)));
    signal?.throwIfAborted();
    peak = levelsFrom(start).reduce((most, level) => Math.max(most, level), peak);
  }
  /** @param {number} start */
  const window = (start) =>
    (start ? levelsFrom(start) : opening).map((level, at) =>
      start + (at % width) < frames ? Math.max(level, peak - RANGE) / 4 + 1 : 0,
    );
  return { frames, window };
}

/**
 * The power in each bin of `size` samples, by Stockham's FFT. Whisper's size is no power of two.
 * @param {number} size @returns {(samples: Float64Array) => Float64Array}
 */
function spectrumOf(size) {
  const cosines = Float64Array.from({ length: size }, (_, n) => Math.cos((2 * Math.PI * n) / size));
  const sines = Float64Array.from({ length: size }, (_, n) => -Math.sin((2 * Math.PI * n) / size));
  let [real, imaginary, nextReal, nextImaginary] = [0, 0, 0, 0].map(() => new Float64Array(size));
  return (samples) => {
    real.set(samples);
    imaginary.fill(0);
    // There are `count` transforms of `size / count` bins, interleaved. A pass joins `radix` to one.
    for (let count = size, radix = 2; count > 1; count /= radix) {
      while (count % radix) radix++;
      const [joined, bins] = [count / radix, size / count];
      for (let bin = 0; bin < bins * radix; bin++) {
        const [from, step] = [(bin % bins) * count, bin * joined];
        for (let which = 0; which < joined; which++) {
          let x = 0;
          let y = 0;
          for (let at = from + which, turn = 0; at < from + count; at += joined) {
            x += real[at] * cosines[turn] - imaginary[at] * sines[turn];
            y += real[at] * sines[turn] + imaginary[at] * cosines[turn];
            turn += turn + step < size ? step : step - size;
          }
          nextReal[step + which] = x;
          nextImaginary[step + which] = y;
        }
      }
      [real, imaginary, nextReal, nextImaginary] = [nextReal, nextImaginary, real, imaginary];
    }
    for (let bin = 0; bin < size; bin++) nextReal[bin] = real[bin] ** 2 + imaginary[bin] ** 2;
    return nextReal;
  };
}
