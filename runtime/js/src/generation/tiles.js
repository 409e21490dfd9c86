// How a picture is cut up, and its text. It is the twin of wgtorch/program/vision.py.

/** @import { Image, Vision } from "../format.js" */
/** @typedef {NonNullable<Vision["patching"]>} Patching */

import { need, needRoom } from "../errors.js";
import { rounded } from "../tasks/inputs/lengths.js";
import { fixedPoint, resize, taps } from "../tasks/inputs/resampling.js";

const THINNEST = 200;
const LARGEST_SQUARE = 8192;

/**
 * The squares of a picture, by transformers' `smart_resize`.
 * @param {{width: number, height: number}} picture @param {{count: number}} vision @param {Patching} patching
 */
export function gridOf({ width, height }, vision, { side, least, most }) {
  const [sides, area, size] = [[width, height], width * height, `${width} × ${height}`];
  need(
    Math.max(...sides) <= THINNEST * Math.min(...sides),
    `The picture is ${size}, and the model's processor takes none that is over ${THINNEST} times ` +
      "as long as it is wide.",
  );
  let grid = sides.map((n) => rounded(n / side));
  if (grid[0] * grid[1] * side ** 2 > most) {
    grid = sides.map((n) => Math.max(Math.floor(n / Math.sqrt(area / most) / side), 1));
  } else if (grid[0] * grid[1] * side ** 2 < least) {
    grid = sides.map((n) => Math.ceil((n * Math.sqrt(least / area)) / side));
  }
  const [columns, rows, count] = [grid[0], grid[1], grid[0] * grid[1]];
  needRoom(
    count <= vision.count,
    `A picture of ${size} makes ${count} tokens, and this export takes ${vision.count}. Shrink ` +
      "it, or export with a larger --context, or with --max-pixels.",
  );
  return { columns, rows, count };
}

/** The vision program's inputs. @param {ImageData} picture @param {Vision} vision @param {Patching} patching */
export function squaresOf(picture, vision, patching) {
  const [{ side, window }, { mean, std }] = [patching, vision.image];
  const { columns, rows, count } = gridOf(picture, vision, patching);
  const { data, width } = resized(picture, [columns * side, rows * side], vision.image);
  const squares = new Float32Array(count * 3 * side * side);
  for (let plane = 0, at = 0; plane < 3 * count; plane++) {
    const [square, channel] = [Math.floor(plane / 3), plane % 3];
    const corner = (Math.floor(square / columns) * width + (square % columns)) * side;
    for (let y = 0; y < side; y++) {
      for (let x = 0; x < side; x++) {
        const level = data[4 * (corner + y * width + x) + channel];
        squares[at++] = (level / 255 - mean[channel]) / std[channel];
      }
    }
  }
  const windows = window && Math.ceil(columns / window) * Math.ceil(rows / window);
  const inputs = [
    { data: squares, shape: [count, 3, side, side] },
    { data: Int32Array.of(rows, columns), shape: [2] },
    ...(windows ? [{ data: new Float32Array(0), shape: [windows, 0] }] : []),
  ];
  return { inputs, count, columns };
}

/**
 * What a picture is resized to, in turn, and the columns and rows of tiles that it is then cut into.
 * @param {Vision["tiling"]} tiling @param {{width: number, height: number}} picture
 */
export function layoutOf(tiling, { width, height }) {
  if (!tiling) return { sizes: [], columns: 0, rows: 0 };
  const { side, longest, split } = tiling;
  /** @param {number[]} sides @param {number} long @param {(short: number) => number} round */
  const scaled = ([wide, tall], long, round) =>
    wide >= tall
      ? [long, round(Math.floor(long / (wide / tall)))]
      : [round(Math.floor(long * (wide / tall))), long];
  const even = (/** @type {number} */ short) => Math.max(short + (short % 2), 1);
  const first = longest ? scaled([width, height], longest, even) : [width, height];
  const whole = (/** @type {number} */ length) => Math.max(Math.ceil(length / side), 1) * side;
  const last = scaled(first, whole(Math.max(...first)), whole);
  const [columns, rows] = split && Math.max(...last) > side ? last.map((n) => n / side) : [0, 0];
  return { sizes: split ? [first, last] : [first], columns, rows };
}

/** What stands in a prompt for a picture. @param {Vision} vision @param {ImageData} picture */
export function textOf(vision, picture) {
  const { tiling, patching, whole } = vision;
  if (patching) return whole.repeat(gridOf(picture, vision, patching).count);
  const { columns, rows } = layoutOf(tiling, picture);
  const lines = Array.from({ length: rows }, (_, row) =>
    Array.from({ length: columns }, (_, column) =>
      tiling?.tile.replaceAll("{row}", `${row + 1}`).replaceAll("{column}", `${column + 1}`),
    ).join(""),
  );
  return rows ? [...lines, "", whole].join("\n") : whole;
}

/** In the order of their tokens. @param {ImageData} given @param {Vision} vision */
export async function* tilesOf(given, { tiling, image, border }) {
  const [{ sizes, columns, rows }, side] = [layoutOf(tiling, given), tiling?.side ?? 0];
  const whole = border ? squared(given, border) : given;
  const picture = sizes.reduce((last, sides) => resized(last, sides, image), whole);
  /** @type {ImageBitmapOptions} */
  const asStored = { colorSpaceConversion: "none" };
  for (let at = 0; at < rows * columns; at++) {
    const [left, top] = [(at % columns) * side, Math.floor(at / columns) * side];
    yield createImageBitmap(picture, left, top, side, side, asStored);
  }
  yield createImageBitmap(picture, asStored);
}

/** @param {ImageData} picture @param {number[]} colour */
function squared({ data, width, height }, colour) {
  const side = Math.max(width, height);
  need(
    side <= LARGEST_SQUARE,
    `The picture is ${width} × ${height}, and this model pads it to a square, whose side can be ` +
      `at most ${LARGEST_SQUARE}: shrink it.`,
  );
  const square = new ImageData(side, side);
  new Uint32Array(square.data.buffer).fill(
    new Uint32Array(Uint8Array.of(...colour, 255).buffer)[0],
  );
  const [left, top] = [width, height].map((length) => Math.floor((side - length) / 2));
  for (let y = 0; y < height; y++) {
    square.data.set(
      data.subarray(4 * y * width, 4 * (y + 1) * width),
      4 * ((top + y) * side + left),
    );
  }
  return square;
}

/** On 8 bits, in the library's own arithmetic. @param {ImageData} picture @param {number[]} sides @param {Image} filter */
function resized({ data, width, height }, [wide, tall], filter) {
  const [across, down] = [taps(width, wide, filter), taps(height, tall, filter)].map((exact) => {
    const { bits, whole } = fixedPoint(exact, filter);
    return whole.map(
      ([first, weights]) =>
        /** @type {[number, number[]]} */ ([first, weights.map((each) => each / 2 ** bits)]),
    );
  });
  const level = (/** @type {number} */ sum) => Math.min(Math.max(Math.round(sum), 0), 255);
  const [result, plane] = [new ImageData(wide, tall), new Uint8Array(width * height)];
  result.data.fill(255);
  for (let channel = 0; channel < 3; channel++) {
    for (let at = 0; at < plane.length; at++) plane[at] = data[4 * at + channel];
    const made = resize(plane, width, across, down, level);
    for (let at = 0; at < made.length; at++) result.data[4 * at + channel] = made[at];
  }
  return result;
}
