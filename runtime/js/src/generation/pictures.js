// Pictures in a conversation, and their features. It is the twin of pictures.py and encoder.py.

/** @import { Picture } from "../../pipeline.js" */
/** @import { Input, Model } from "../../wgtorch.js" */
/** @import { Vision } from "../format.js" */
/** @import { Inputs } from "./templates.js" */
/** @import { Text } from "./text.js" */
/** @typedef {{tokens: PictureToken[]}} Encoded */

import { need } from "../errors.js";
import { engineOf } from "../load.js";
import { Frame } from "../tasks/inputs/frame.js";
import { loadPicture } from "../tasks/inputs/image_files.js";
import { pixelsOf } from "../tasks/inputs/pixels.js";
import { PictureToken } from "./features.js";
import { squaresOf, textOf, tilesOf } from "./tiles.js";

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

  /** Opaque, as Pillow makes it. @param {Picture | Promise<Picture>} source A worker's comes later. */
  async #read(source) {
    const bitmap = await loadPicture(source instanceof Promise ? await source : source);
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
    const { token, bothWays } = this.#vision;
    /** @type {Encoded} */
    const encoded = { tokens: [] };
    for await (const { inputs, count, columns } of this.#tiles(picture)) {
      signal?.throwIfAborted();
      const [features] = await this.#model.run(inputs, { outputs: "gpu" });
      const tile = { features, count, columns, bothWays, picture: encoded };
      for (let row = 0; row < count; row++) encoded.tokens.push(new PictureToken(token, tile, row));
    }
    for (const [other, held] of this.#known) if (!held.deref()) this.#known.delete(other);
    this.#known.set(key, new WeakRef(encoded));
    let room = RECENT_BYTES / (4 * this.#model.outputs[0].shape[1]);
    this.#recent = [encoded, ...this.#recent].filter(({ tokens }) => {
      room -= tokens.length;
      return room >= 0;
    });
    return encoded;
  }

  /** @param {ImageData} picture @returns {AsyncGenerator<{inputs: Input[], count: number, columns: number}>} */
  async *#tiles(picture) {
    const vision = this.#vision;
    if (vision.patching) return yield squaresOf(picture, vision, vision.patching);
    for await (const bitmap of tilesOf(picture, vision)) {
      await this.#frame.take(bitmap);
      yield { inputs: this.#frame.inputs, count: vision.count, columns: 0 };
    }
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
