// Pictures in a conversation: their text, their tiles and their features.
// It is the twin of wgtorch/program/vision.py, and of pictures.py and encoder.py.

/** @import { Picture } from "../../pipeline.js" */
/** @import { Model } from "../../wgtorch.js" */
/** @import { Image, Vision } from "../format.js" */
/** @import { Inputs } from "./templates.js" */
/** @import { Text } from "./text.js" */
/** @typedef {{tokens: PictureToken[]}} Encoded */

import { need } from "../errors.js";
import { engineOf } from "../load.js";
import { Frame } from "../tasks/inputs/frame.js";
import { loadPicture } from "../tasks/inputs/image_files.js";
import { pixelsOf } from "../tasks/inputs/pixels.js";
import { fixedPoint, resize, taps } from "../tasks/inputs/resampling.js";
import { PictureToken } from "./features.js";

/** Of features that are kept although no KV cache holds their tokens. */
const RECENT_BYTES = 2 ** 26;

/** Features stay on the GPU, where a picture that comes again finds them. */
export class Pictures {
  #model;
  #vision;
  #frame;
  /** By digest. @type {Map<string, WeakRef<Encoded>>} */
  #known = new Map();
  /** @type {Encoded[]} */
  #recent = [];
  /** Pictures take turns, since they share the frame. @type {Promise<unknown>} */
  #last = Promise.resolve();

  /** @param {Model} model The vision program. @param {Vision} vision */
  constructor(model, vision) {
    this.#model = model;
    this.#vision = vision;
    this.#frame = new Frame(engineOf(model).gpu, vision.image, model.inputs[0]);
  }

  /**
   * The ids at once, as if each picture were one tile. `encoded` gives the real tokens, once `fits`
   * has passed their number.
   * @param {Text} text @param {unknown} given @param {Inputs} variables @param {number} limit
   */
  prompt(text, given, variables, limit) {
    const { placeholder, whole, token, before, after } = this.#vision;
    const { messages, sources } = takenOut(given);
    /** @param {string[]} texts */
    const idsWith = (texts) => {
      let begun = false;
      const ids = text.encodeChat(messages, variables, limit, (written) => {
        const [first, ...rest] = written.split(placeholder);
        const writes = `the chat template writes ${placeholder} ${rest.length} times.`;
        const problem = `The messages have ${texts.length} pictures, and ${writes}`;
        need(rest.length === texts.length, problem);
        const begins = text.facts.specialTokens.bos_token;
        begun = Boolean(begins) && first.startsWith(begins);
        return first + rest.map((following, at) => texts[at] + following).join("");
      });
      return begun ? ids : [...before, ...ids, ...after];
    };
    /** @param {(length: number) => void} fits @param {AbortSignal} [signal] */
    const encoded = async (fits, signal) => {
      const pictures = [];
      for (const source of sources) pictures.push(await this.#read(source));
      const ids = idsWith(pictures.map((picture) => textOf(this.#vision, picture)));
      fits(ids.length);
      /** @type {any[]} */
      let rows = [];
      for (const picture of pictures) {
        const turn = this.#last.then(() => this.#encode(picture, signal));
        this.#last = turn.catch(() => {});
        rows = rows.concat((await turn).tokens);
      }
      const places = ids.filter((id) => id === token).length;
      const problem = `The pictures make ${rows.length} tokens, and the prompt has places for`;
      need(places === rows.length, `${problem} ${places}.`);
      let next = 0;
      return ids.map((id) => (id === token ? /** @type {number} */ (rows[next++]) : id));
    };
    return { ids: idsWith(sources.map(() => whole)), encoded: sources.length ? encoded : null };
  }

  /** Opaque, as Pillow makes it. @param {Picture} source */
  async #read(source) {
    const bitmap = await loadPicture(source);
    const picture = await pixelsOf(this.#model, bitmap).finally(() => bitmap.close());
    const { data } = picture;
    for (let at = 3; at < data.length; at += 4) {
      for (let n = at - 3; n < at && data[at] < 255 && this.#vision.onWhite; n++) {
        data[n] = Math.round((data[n] * data[at]) / 255 + 255 - data[at]);
      }
      data[at] = 255;
    }
    return picture;
  }

  /** @param {ImageData} picture @param {AbortSignal} [signal] */
  async #encode(picture, signal) {
    const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", picture.data));
    const key = `${picture.width} ${digest}`;
    const kept = this.#known.get(key)?.deref();
    if (kept) return kept;
    const { token, count, bothWays } = this.#vision;
    /** @type {Encoded} */
    const encoded = { tokens: [] };
    for await (const bitmap of tilesOf(picture, this.#vision)) {
      await this.#frame.take(bitmap);
      signal?.throwIfAborted();
      const [features] = await this.#model.run(this.#frame.inputs, { outputs: "gpu" });
      const tile = { features, bothWays, picture: encoded };
      for (let row = 0; row < count; row++) encoded.tokens.push(new PictureToken(token, tile, row));
    }
    for (const [other, held] of this.#known) if (!held.deref()) this.#known.delete(other);
    this.#known.set(key, new WeakRef(encoded));
    let room = (RECENT_BYTES * count) / (4 * this.#model.outputs[0].length);
    this.#recent = [encoded, ...this.#recent].filter(({ tokens }) => {
      room -= tokens.length;
      return room >= 0;
    });
    return encoded;
  }
}

/** The messages as a processor's template takes them, all in parts, and their pictures. @param {unknown} given */
function takenOut(given) {
  /** @type {Picture[]} */
  const sources = [];
  const shapes = 'A part must be {type: "text", text} or {type: "image", image}';
  /** @param {any} part */
  const bare = (part) => {
    const type = part?.type ?? "text";
    need(type === "text" || type === "image", `${shapes}: this model reads no ${type}.`);
    if (type === "text") {
      need(typeof part?.text === "string", `${shapes}.`);
      return { ...part, type };
    }
    const problem = "A picture is a Blob, an image, a canvas or a bitmap, and no URL is fetched.";
    need(part.image && typeof part.image === "object", problem);
    sources.push(part.image);
    return { type };
  };
  if (!Array.isArray(given)) return { messages: given, sources };
  const messages = given.map((each) => {
    const content = typeof each?.content === "string" ? [{ text: each.content }] : each?.content;
    return Array.isArray(content) ? { ...each, content: content.map(bare) } : each;
  });
  return { messages, sources };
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
  const first = scaled([width, height], longest, (short) => Math.max(short + (short % 2), 1));
  const whole = (/** @type {number} */ length) => Math.max(Math.ceil(length / side), 1) * side;
  const last = scaled(first, whole(Math.max(...first)), whole);
  const [columns, rows] = split && Math.max(...last) > side ? last.map((n) => n / side) : [0, 0];
  return { sizes: split ? [first, last] : [first], columns, rows };
}

/** What stands in a prompt for a picture. @param {Vision} vision @param {ImageData} picture */
function textOf({ tiling, whole }, picture) {
  const { columns, rows } = layoutOf(tiling, picture);
  const lines = Array.from({ length: rows }, (_, row) =>
    Array.from({ length: columns }, (_, column) =>
      tiling?.tile.replaceAll("{row}", `${row + 1}`).replaceAll("{column}", `${column + 1}`),
    ).join(""),
  );
  return rows ? [...lines, "", whole].join("\n") : whole;
}

/** In the order of their tokens. @param {ImageData} given @param {Vision} vision */
async function* tilesOf(given, { tiling, image }) {
  const [{ sizes, columns, rows }, side] = [layoutOf(tiling, given), tiling?.side ?? 0];
  const picture = sizes.reduce((last, sides) => resized(last, sides, image), given);
  /** @type {ImageBitmapOptions} */
  const asStored = { colorSpaceConversion: "none" };
  for (let at = 0; at < rows * columns; at++) {
    const [left, top] = [(at % columns) * side, Math.floor(at / columns) * side];
    yield createImageBitmap(picture, left, top, side, side, asStored);
  }
  yield createImageBitmap(picture, asStored);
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
