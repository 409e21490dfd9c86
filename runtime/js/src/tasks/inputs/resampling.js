// Where a picture lands in the model's input, and Pillow's filters, as in images.py.

/** @import { Image, Lengths } from "../../format.js" */

import { rounded } from "./lengths.js";

/**
 * The input is `length` long. It starts at `offset` in the picture, once that is `resized`.
 * @typedef {{length: number, resized: number, offset: number}} Axis
 */

/** @param {number} x */
const sinc = (x) => (x ? Math.sin(Math.PI * x) / (Math.PI * x) : 1);

/** Each one's reach, and its weights within that. @type {Record<string, [number, (x: number) => number]>} */
const FILTERS = {
  box: [0.5, () => 1],
  bilinear: [1, (x) => 1 - x],
  hamming: [1, (x) => sinc(x) * (0.54 + 0.46 * Math.cos(Math.PI * x))],
  bicubic: [2, (x) => (x < 1 ? (1.5 * x - 2.5) * x * x + 1 : ((2.5 - 0.5 * x) * x - 4) * x + 2)],
  lanczos: [3, (x) => sinc(x) * sinc(x / 3)],
};

/**
 * Across, and then down. A shift of half a pixel visibly moves the scores.
 * @param {Image} image @param {number[]} own The picture's width and height. @returns {Axis[]}
 */
export function place(image, own) {
  const sides = image.edges ? nearest(within(own, image.edges), image.sides) : image.size;
  let resized = sides;
  if (image.fit === "letterbox") {
    const scale = Math.min(sides[0] / own[0], sides[1] / own[1]);
    resized = own.map((side) => Math.max(Math.round(side * scale), 1));
  } else if (image.fit === "crop") {
    const [across, down] = sides.map((side) => Math.max(Math.floor(side / image.crop), 1));
    const narrow = own[0] * down <= own[1] * across;
    resized = narrow
      ? [across, Math.floor((across * own[1]) / own[0])]
      : [Math.floor((down * own[0]) / own[1]), down];
  }
  const half = image.fit === "crop" ? rounded : Math.ceil;
  return sides.map((length, axis) => {
    return { length, resized: resized[axis], offset: half((resized[axis] - length) / 2) };
  });
}

/** @param {number[]} size @param {number[]} edges */
function within(size, [shortest, longest]) {
  const [short, long] = [Math.min(...size), Math.max(...size)];
  const wanted = (long / short) * shortest > longest ? (longest * short) / long : shortest;
  if (rounded(wanted) === short) return size;
  const sides = [Math.max(rounded(wanted), 1), Math.floor((wanted * long) / short)];
  return size[0] < size[1] ? sides : sides.reverse();
}

/** @param {number[]} size @param {Lengths[]} allowed */
function nearest(size, allowed) {
  const least = Math.max(1, ...allowed.map(({ min }, axis) => min / size[axis]));
  const scale = Math.min(least, ...allowed.map(({ max }, axis) => max / size[axis]));
  return allowed.map(({ min, max, step }, axis) => {
    const steps = Math.ceil((size[axis] * scale - min) / step - 0.5);
    return Math.min(min + step * Math.max(steps, 0), max);
  });
}

/**
 * For each pixel of the input: the first pixel of the picture that it reads, and the weights.
 * One that lies outside the picture has none.
 * @param {Axis} axis @param {number} own @param {string} interpolation
 * @returns {[number, number[]][]}
 */
export function taps({ length, resized, offset }, own, interpolation) {
  const pitch = own / resized;
  /** Pillow adds the pitch up, and how that rounds decides which pixel is the nearest. */
  let [reached, centre] = [0, pitch / 2];
  return Array.from({ length }, (_, index) => {
    const pixel = index + offset;
    if (pixel < 0 || pixel >= resized) return [0, []];
    if (interpolation === "nearest") {
      for (; reached < pixel; reached++) centre += pitch;
      return [Math.floor(centre), [1]];
    }
    const [[reach, weight], spread] = [FILTERS[interpolation], Math.max(pitch, 1)];
    const middle = (pixel + 0.5) * pitch;
    const first = Math.max(Math.trunc(middle - reach * spread + 0.5), 0);
    const end = Math.min(Math.trunc(middle + reach * spread + 0.5), own);
    const weights = Array.from({ length: end - first }, (_, tap) => {
      const x = (first + tap - middle + 0.5) * (1 / spread);
      return -reach < x && x <= reach ? weight(Math.abs(x)) : 0;
    });
    const total = weights.reduce((sum, each) => sum + each, 0);
    return [first, weights.map((each) => each / (total || 1))];
  });
}
