// The filters that Pillow and torch resize with, each in its own arithmetic.

/** @import { Image } from "../../format.js" */
/** @typedef {Pick<Image, "interpolation" | "resampler" | "antialias">} Filter */
/** @typedef {[first: number, weights: number[]]} Taps */

/** @param {number} x */
const sinc = (x) => (x ? Math.sin(Math.PI * x) / (Math.PI * x) : 1);

/** @param {number} x */
const cubic = (x, a = -0.5) =>
  x < 1 ? ((a + 2) * x - (a + 3)) * x * x + 1 : (((x - 5) * x + 8) * x - 4) * a;

/** Each one's reach, and its weights within that. @type {Record<string, [number, (x: number) => number]>} */
const FILTERS = {
  box: [0.5, () => 1],
  bilinear: [1, (x) => 1 - x],
  hamming: [1, (x) => sinc(x) * (0.54 + 0.46 * Math.cos(Math.PI * x))],
  bicubic: [2, cubic],
  lanczos: [3, (x) => sinc(x) * sinc(x / 3)],
};

/**
 * For each pixel of the result: the first pixel that it reads, and the weights from there on.
 * @param {number} own @param {number} resized @param {Filter} filter @returns {Taps[]}
 */
export function taps(own, resized, { interpolation, resampler, antialias }) {
  const pitch = own / resized;
  /** Pillow adds the pitch up, and how that rounds decides which pixel is the nearest. */
  let centre = pitch / 2;
  const within = (/** @type {number} */ pixel) => Math.min(Math.max(pixel, 0), own - 1);
  return Array.from({ length: resized }, (_, pixel) => {
    if (interpolation === "nearest") {
      const { fround } = Math;
      const torchs = fround(fround((pixel + 0.5) * fround(pitch) - 0.5) + 0.5);
      const nearest = within(Math.floor(resampler === "pillow" ? centre : torchs));
      centre += pitch;
      return [nearest, [1]];
    }
    const [[reach, weight], spread] = [FILTERS[interpolation], antialias ? Math.max(pitch, 1) : 1];
    const middle = (pixel + 0.5) * pitch;
    const [start, end] = [-1, 1].map((way) => Math.floor(middle + way * reach * spread + 0.5));
    const first = within(start);
    const weights = Array(within(end - 1) + 1 - first).fill(0);
    for (let at = start; at < end; at++) {
      // With antialiasing, what lies past the edge is left out. Otherwise the edge is repeated.
      const x = (at - middle + 0.5) * (1 / spread);
      if ((antialias && at !== within(at)) || x <= -reach || x > reach) continue;
      const sharper = interpolation === "bicubic" && !antialias;
      weights[within(at) - first] += sharper ? cubic(Math.abs(x), -0.75) : weight(Math.abs(x));
    }
    const total = weights.reduce((sum, each) => sum + each, 0);
    return [first, weights.map((each) => each / (total || 1))];
  });
}

/**
 * On 8 bits, weights are whole numbers with `bits` after the point. torch keeps them within 16.
 * @param {Taps[]} exact @param {Filter} filter @returns {{bits: number, whole: Taps[]}}
 */
export function fixedPoint(exact, { resampler }) {
  const most = exact.reduce((most, [, weights]) => Math.max(most, ...weights), 0);
  let bits = 0;
  while (bits < 22 && (resampler === "pillow" || most * 2 ** (bits + 1) + 0.5 < 2 ** 15)) bits++;
  const round = (/** @type {number} */ x) => Math.sign(x) * Math.round(Math.abs(x) * 2 ** bits);
  return { bits, whole: exact.map(([first, weights]) => [first, weights.map(round)]) };
}

/**
 * One plane, resized with no rounding but that of `between`, which is applied after each pass.
 * @param {ArrayLike<number>} plane @param {number} width @param {Taps[]} across @param {Taps[]} down
 */
export function resize(plane, width, across, down, between = (/** @type {number} */ x) => x) {
  const [height, wide] = [plane.length / width, across.length];
  const [narrow, result] = [height, down.length].map((rows) => new Float32Array(rows * wide));
  for (let y = 0; y < height; y++) {
    for (let x = 0; x < wide; x++) {
      narrow[y * wide + x] = between(weighed(plane, y * width, 1, across[x]));
    }
  }
  for (let y = 0; y < down.length; y++) {
    for (let x = 0; x < wide; x++)
      result[y * wide + x] = between(weighed(narrow, x, wide, down[y]));
  }
  return result;
}

/** @param {ArrayLike<number>} values @param {number} start @param {number} stride @param {Taps} taps */
export function weighed(values, start, stride, taps) {
  const weights = taps[1];
  let sum = 0;
  for (let tap = 0, at = start + taps[0] * stride; tap < weights.length; tap++, at += stride) {
    sum += weights[tap] * values[at];
  }
  return sum;
}

/**
 * Across and down, as `torch.nn.functional.interpolate` brings a map to a picture's size.
 * @param {readonly number[]} shape @param {{width: number, height: number}} picture
 * @param {string} interpolation
 */
export const enlarging = (shape, { width, height }, interpolation) =>
  [width, height].map((side, axis) =>
    taps(shape[shape.length - 1 - axis], side, {
      interpolation,
      resampler: "float",
      antialias: false,
    }),
  );
