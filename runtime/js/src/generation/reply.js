// The tokens of one request as they arrive, and all that is read from them.

/** @import * as Api from "../../generate.js" */
/** @import { Format } from "./markers.js" */
/** @import { Text } from "./text.js" */

import { Cleaner, Stopper } from "./detokenising.js";
import { Splitter } from "./markers.js";

/** From tokens to pieces of a reply. Those for which `isSilent` holds have no text. */
export class Reader {
  stopped = false;
  #special;
  #stops;
  #isSilent;
  #detokenizer;
  #splitter;
  #cleaner;
  #stopper;

  /**
   * @param {Text} text @param {Format} format @param {readonly string[]} stops
   * @param {number[]} after @param {(token: number) => boolean} isSilent
   */
  constructor(text, format, stops, after, isSilent) {
    this.#special = text.specialTokens;
    this.#stops = stops;
    this.#isSilent = isSilent;
    this.#detokenizer = text.detokenizer(after);
    this.#splitter = new Splitter(format);
    this.#cleaner = new Cleaner(text.facts.cleanUpSpaces && !format.constrained);
    this.#stopper = new Stopper(stops);
    // A grammar does not finish the prompt's last character.
    if (format.constrained) this.#detokenizer.dropUnfinished();
  }

  /** Null is the end. @param {number | null} token @returns {Api.Piece[]} */
  push(token) {
    if (this.stopped || (token !== null && this.#isSilent(token))) return [];
    const special = this.#special.get(token ?? -1) ?? "";
    const last = token === null || this.#stops.includes(special);
    let text = token === null || special ? "" : this.#detokenizer.push(token);
    if (special && !last && this.#splitter.heeds(special)) {
      text = special;
      this.#detokenizer.dropUnfinished();
    }
    /** @param {string} value @returns {Api.Piece} */
    const answer = (value, ends = false) => ({
      kind: "text",
      value: this.#stopper.push(this.#cleaner.push(value, ends), ends),
    });
    const split = this.#splitter.push(text, last);
    const pieces = split.map((piece) => (piece.kind === "text" ? answer(piece.value) : piece));
    if (last) pieces.push(answer("", true));
    this.stopped = this.#stopper.stopped || (last && token !== null);
    return pieces.filter(({ value }) => value);
  }
}

/**
 * @typedef {object} Reading
 * @property {Reader | null} reader Null with no tokenizer.
 * @property {((at: number, token: number) => Api.Logprob) | null} logprob
 * @property {boolean} givesText
 */

/** @template {number | string} T @implements {Api.Reply<T>} */
export class Reply {
  /** @type {number[]} */
  tokens = [];
  text = "";
  reasoning = "";
  /** @type {Api.ToolCall[]} */
  toolCalls = [];
  /** @type {Api.Logprob[] | null} */
  logprobs;
  #source;
  #reading;
  /** @type {Api.Piece[]} */
  #pieces = [];
  /** @type {any[]} */
  #items = [];
  #ended = false;
  #loop = this.#each(this.#items);

  /** @param {AsyncGenerator<number, void>} source @param {Api.Outcome} outcome @param {Reading} reading */
  constructor(source, outcome, reading) {
    this.outcome = outcome;
    this.logprobs = reading.logprob && [];
    this.#source = source;
    this.#reading = reading;
  }

  get message() {
    return {
      role: "assistant",
      content: this.text,
      ...(this.reasoning && { reasoning_content: this.reasoning }),
      ...(this.toolCalls.length > 0 && { tool_calls: this.toolCalls }),
    };
  }

  [Symbol.asyncIterator]() {
    return this;
  }

  /** @returns {Promise<IteratorResult<T, void>>} */
  next() {
    return this.#loop.next();
  }

  /** @returns {Promise<IteratorResult<T, void>>} */
  async return() {
    const result = await this.#loop.return();
    await this.#close();
    return result;
  }

  /** @param {unknown} error @returns {Promise<IteratorResult<T, void>>} */
  async throw(error) {
    await this.return();
    throw error;
  }

  pieces() {
    return this.#each(this.#pieces);
  }

  async finish() {
    while (await this.#advance());
    return this;
  }

  /** @template Item @param {Item[]} items They grow. @returns {AsyncGenerator<Item, void>} */
  async *#each(items) {
    try {
      for (let at = 0; at < items.length || (await this.#advance()) || at < items.length; ) {
        if (at < items.length) yield items[at++];
      }
    } finally {
      await this.#close();
    }
  }

  async #close() {
    if (this.#ended) return;
    this.#ended = true;
    this.#keep(null);
    await this.#source.return();
  }

  async #advance() {
    if (this.#ended) return false;
    const { done, value } = await this.#source.next();
    const { reader, logprob, givesText } = this.#reading;
    if (!done && !this.#ended) {
      if (logprob) this.logprobs?.push(logprob(this.tokens.length, value));
      this.tokens.push(value);
      if (!givesText) this.#items.push(value);
      this.#keep(value);
    }
    if (done || reader?.stopped) await this.#close();
    return true;
  }

  /** @param {number | null} token */
  #keep(token) {
    const { reader, givesText } = this.#reading;
    for (const piece of reader?.push(token) ?? []) {
      this.#pieces.push(piece);
      if (piece.kind === "call") this.toolCalls.push(piece.value);
      else this[piece.kind] += piece.value;
      if (givesText && piece.kind === "text") this.#items.push(piece.value);
    }
    if (reader?.stopped) this.outcome.stop = "stop";
  }
}
