// Where a picture lands in the model's input. The order of the arithmetic is placement.py's.

/** @import { Image, Lengths } from "../../format.js" */

import { need } from "../../errors.js";
import { rounded } from "./lengths.js";

/**
 * The input is `length` long. It starts at `offset` in the picture, once that is `resized`.
 * @typedef {{length: number, resized: number, offset: number}} Span
 */

const ROUNDINGS = { floor: Math.floor, even: rounded, "half-up": Math.round, ceil: Math.ceil };
const LARGEST_RESIZE = 2 ** 27;

/**
 * Across, and then down. A shift of half a pixel visibly moves the scores.
 * @param {Image} image @param {number[]} own The picture's width and height. @returns {Span[]}
 */
export function place(image, own) {
  const { sides, longest, pad, crop } = image;
  const varying = sides.filter(({ min, max }) => min < max).length;
  const plain = { ...image, edges: null };
  let [frame, resized] = [image.frame, own];
  if (longest) {
    resized = resize(own, image.size ?? own, image);
    const wanted = resized.map((side) => Math.ceil(side / pad) * pad);
    frame = nearest(wanted, sides);
    if (String(frame) !== String(wanted)) {
      const beyond = wanted.some((side, axis) => side < sides[axis].min || side > longest);
      const ranges = sides.map(({ min, max }) => `${min} to ${max}`).join(" by ");
      const problem = `The model's processor makes this picture ${wanted.join(" × ")}`;
      need(
        varying < 2 || !beyond,
        `${problem}, and the program takes ${ranges}: crop or resize it.`,
      );
      resized = frame;
    }
  } else if (image.follows && varying) {
    frame = nearest(image.edges ? withinEdges(own, image) : own, sides);
    // A margin is cropped to fill a fixed frame well, and this frame is the picture's own.
    resized = resize(own, frame, { ...plain, fit: null, rounding: "floor", multiple: 1 });
  } else {
    const target = image.size ?? frame.map((side) => Math.max(Math.floor(side / (crop ?? 1)), 1));
    resized = resize(own, target, image.fit ? image : plain);
  }
  const problem = `The picture would have to be resized to ${resized.join(" × ")}`;
  need(resized[0] * resized[1] <= LARGEST_RESIZE, `${problem}, which is too large.`);
  return frame.map((length, axis) => {
    const margin = image.align === "start" ? 0 : resized[axis] - length;
    const even = image.align === "even" && (margin > 0 || !image.fit);
    return { length, resized: resized[axis], offset: (even ? rounded : Math.trunc)(margin / 2) };
  });
}

/** @param {number[]} own @param {number[]} target @param {Image} image */
function resize(own, target, image) {
  const fit = image.fit ?? (image.crop ? "cover" : "stretch");
  const [[width, height], [wide, tall]] = [own, target];
  const [across, down] = [wide / width, tall / height];
  let exact;
  if (image.edges) exact = withinEdges(own, image);
  else if (fit === "own" || fit === "stretch") exact = fit === "own" ? own : target;
  else if (fit === "closest") {
    exact = own.map((side) => side * (Math.abs(1 - across) < Math.abs(1 - down) ? across : down));
  } else if (image.rounding === "even") {
    const ratio = (fit === "cover" ? Math.min : Math.max)(width / wide, height / tall);
    exact = own.map((side) => side / ratio);
  } else if (fit === "contain") exact = own.map((side) => side * Math.min(across, down));
  else if (width * tall <= height * wide) exact = [wide, (wide * height) / width];
  else exact = [(tall * width) / height, tall];
  const { rounding, multiple } = image;
  if (rounding === "ceil") exact = exact.map(Math.floor); // Processors take whole pixels first.
  return exact.map((side) => Math.max(ROUNDINGS[rounding](side / multiple), 1) * multiple);
}

/** @param {number[]} own @param {Image} image */
function withinEdges(own, { edges, multiple, rounding }) {
  const [shortest, longest] = /** @type {number[]} */ (edges);
  const [short, long, tall] = [Math.min(...own), Math.max(...own), own[0] < own[1]];
  const wanted = (long / short) * shortest > longest ? (longest * short) / long : shortest;
  if (rounded(wanted) === short && !(tall && multiple > 1 && rounding === "floor")) return own;
  const sides = [Math.max(rounded(wanted), 1), Math.floor((wanted * long) / short)];
  return tall ? sides : sides.reverse();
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
