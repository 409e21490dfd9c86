// Segment Anything: the mask of what some points or a box pick out of a picture.

/** @import { CallOptions, Picture, Seen } from "../../pipeline.js" */
/** @import { Session } from "./session.js" */
/** @typedef {{given?: unknown, pixels?: Uint32Array, seen?: Seen}} Latest */

import { need } from "../errors.js";
import { engineOf } from "../load.js";
import { loadPicture } from "./inputs/image_files.js";
import { frameOf } from "./inputs/images.js";
import { place } from "./inputs/placement.js";

export const OPTIONS = ["points", "negativePoints", "box"];
const [INSIDE, OUTSIDE, NOT_A_POINT] = [1, 0, -1];
/** As in wgtorch/tasks/outline.py, whose program enlarges a tile of a mask and packs its bits. */
const [TILE, BITS] = [2048, 16];

/** The picture whose embeddings are on the GPU. @returns {Latest} */
const latestPicture = () => ({});

/** @param {any} given @param {number} count */
const areNumbers = (given, count) =>
  given?.length === count &&
  Array.from(given).every((each) => typeof each === "number" && Math.abs(each) < 1e9);

/** @param {Session} session @param {Picture} given @param {CallOptions} options */
export async function run(session, given, { points = [], negativePoints = [], box }) {
  const { task, model } = session;
  for (const [name, list] of Object.entries({ points, negativePoints })) {
    const fits = Array.isArray(list) && Array.from(list).every((each) => areNumbers(each, 2));
    need(fits, `${name} must be a list of [x, y], in pixels.`);
  }
  const isBox = box === undefined || (areNumbers(box, 4) && box[0] < box[2] && box[1] < box[3]);
  need(isBox, "box must be [left, top, right, bottom], in pixels.");
  need(points.length || box, "You must say what to mask: give points, as [[x, y]], or a box.");
  const clicks = [...points, ...negativePoints];
  const slots = model.programs.decoder.inputs[1].length;
  need(clicks.length < slots, `This model takes ${slots - 1} points, not ${clicks.length}.`);

  const seen = await encode(session, given);
  const { width, height } = seen;
  const beyond = `is outside the picture, which is ${width} x ${height}.`;
  for (const [x, y] of clicks)
    need(x >= 0 && y >= 0 && x <= width && y <= height, `The point (${x}, ${y}) ${beyond}`);
  const meets = !box || (box[0] < width && box[1] < height && box[2] > 0 && box[3] > 0);
  need(meets, `The box ${beyond}`);
  const spans = place(task.programs.encoder.image, [width, height]);
  /** @param {number} value @param {number} at */
  const inFrame = (value, at) =>
    value * (spans[at % 2].resized / [width, height][at % 2]) - spans[at % 2].offset;
  const places = new Float32Array(2 * slots);
  places.set(clicks.flatMap((each) => Array.from(each, inFrame)));
  const labels = new Int32Array(slots).fill(NOT_A_POINT);
  labels.fill(OUTSIDE, 0, clicks.length).fill(INSIDE, 0, points.length);
  // Where there is no box, the model was trained with one more point that is none.
  const rest = box ? Array.from({ length: task.boxTokens }, (_, n) => slots + n) : [clicks.length];
  const tokens = Int32Array.from([...clicks.keys(), ...rest]);
  const results = await session.leave("decoder", [
    places,
    labels,
    box ? Float32Array.from(box, inFrame) : new Float32Array(4),
    { data: tokens, shape: [tokens.length] },
  ]);

  const { shape } = model.programs.decoder.outputs[0];
  const [xs, ys] = [width, height].map((own, axis) => {
    const side = shape[3 - axis];
    return placesIn(
      own,
      task.throughFrame ? spans[axis] : { length: side, resized: side, offset: 0 },
    );
  });
  const mask = new Uint8Array(height * width);
  for (let top = 0; top < height; top += TILE) {
    for (let left = 0; left < width; left += TILE) {
      const [rows, count] = [ys.subarray(top, top + TILE), Math.min(TILE, width - left)];
      const [words, across] = [Math.ceil(count / BITS), xs.subarray(left, left + TILE)];
      const columns = new Float32Array(words * BITS);
      columns.set(across);
      const [bits] = await session.beside.enlarging.run([
        ...results,
        { data: rows, shape: [rows.length, 1] },
        { data: columns, shape: [words, BITS] },
      ]);
      need(bits[0] >= 0, "The model's output holds NaN or infinity.");
      for (let y = 0; y < rows.length; y++) {
        for (let x = 0; x < count; x++) {
          mask[(top + y) * width + left + x] =
            (bits[y * words + Math.floor(x / BITS)] >> (x % BITS)) & 1;
        }
      }
    }
  }
  return Object.assign(mask, { shape: [height, width] });
}

/**
 * Where each of `own` pixels lies in the part of a side that shows the picture, from -1 to 1.
 * @param {number} own @param {{length: number, resized: number, offset: number}} span
 */
function placesIn(own, { length, resized, offset }) {
  const first = Math.max(-offset, 0);
  const count = Math.min(resized - offset, length) - first;
  return new Float32Array(own).map((_, at) => {
    const centre = Math.min(Math.max((at + 0.5) * (count / own) - 0.5, 0), count - 1);
    return (centre + first) * (2 / Math.max(length - 1, 1)) - 1;
  });
}

/**
 * Run the encoder, unless it has just seen this picture. A file or a bitmap cannot change. Anything
 * else, such as a canvas, is told by the pixels that the encoder would get.
 * @param {Session} session @param {Picture} given
 */
async function encode(session, given) {
  const latest = session.kept(latestPicture);
  const constant = given instanceof Blob || given instanceof ImageBitmap;
  if (!(constant && given === latest.given && latest.seen)) {
    const encoder = session.program("encoder");
    const frame = encoder.kept(frameOf);
    const bitmap = await loadPicture(given);
    const before = latest.pixels;
    // A run that fails may have left another picture's embeddings.
    latest.given = latest.pixels = undefined;
    latest.seen = await frame.take(bitmap);
    const { transfers } = engineOf(encoder.model);
    const { results } = await transfers.submit(() => {}, [[frame.tensor, 0, frame.tensor.size]]);
    const pixels = new Uint32Array(results[0]);
    const same = before?.every((word, at) => word === pixels[at]);
    if (!same) await session.submit("encoder", frame.inputs);
    Object.assign(latest, { given, pixels });
  }
  session.call.onPicture?.(latest.seen);
  return latest.seen;
}
