// A generator's texts and conversations as ids, and its ids as text. It needs no device.

/** @import { Tokenizer } from "@huggingface/tokenizers" */
/** @import * as Format from "../format.js" */
/** @import { Library } from "./jinja.js" */
/** @import { Inputs } from "./templates.js" */

import { imported, need, needRoom } from "../errors.js";
import { loadTokenizer, tokenizerLibrary } from "../tokenizer.js";
import { ControlTokens } from "./control_tokens.js";
import { clean, cleaned, stream } from "./detokenising.js";
import { renderer, templateInputs, templatesOf } from "./templates.js";

/** More tokens than cutting a text inside a word can add. */
const CUT = 256;

/** @param {Format.Tokenizing} facts */
export const librariesFor = (facts) =>
  Promise.all([
    tokenizerLibrary(),
    Object.keys(templatesOf(facts)).length ? imported(import("@huggingface/jinja")) : null,
  ]);

/** @param {Format.Tokenizing} facts @param {Uint8Array} definition */
export async function loadText(facts, definition) {
  const [, jinja] = await librariesFor(facts);
  return new Text(facts, await loadTokenizer(definition), jinja);
}

/** A prompt far past `limit` tokens is refused before all of it is tokenised. */
export class Text {
  #facts;
  #tokenizer;
  #render;
  #controlTokens;

  /** @param {Format.Tokenizing} facts @param {Tokenizer} tokenizer @param {Library | null} jinja */
  constructor(facts, tokenizer, jinja) {
    this.#facts = facts;
    this.#tokenizer = tokenizer;
    this.#render = renderer(facts, jinja);
    this.#controlTokens = new ControlTokens(facts, tokenizer, (text) => this.#ids(text, false));
  }

  /** @param {string} text */
  encode(text, special = true, limit = Infinity) {
    this.#needRoom(text, limit);
    return this.#ids(text, special);
  }

  /** @param {unknown} messages @param {Inputs} [variables] */
  encodeChat(messages, variables, limit = Infinity) {
    const inputs = templateInputs(messages, variables);
    this.#needRoom(this.#render(inputs), limit);
    return this.#controlTokens.encode(inputs, this.#render);
  }

  /**
   * Pieces of text, none of which ends inside a character. Special tokens are left out.
   * @param {AsyncIterable<number>} tokens @param {number[]} ends @param {number[]} prompt
   */
  stream(tokens, ends, prompt) {
    const pieces = stream((ids) => this.#decoded(ids), tokens, ends, prompt);
    return this.#facts.cleanUpSpaces ? cleaned(pieces) : pieces;
  }

  /** @param {number[]} tokens */
  decode(tokens) {
    const text = this.#decoded(tokens);
    return this.#facts.cleanUpSpaces ? clean(text) : text;
  }

  /** @param {string} text @param {boolean} special */
  #ids(text, special) {
    need(!/\p{Surrogate}/u.test(text), "The text is not valid Unicode: it has half a pair.");
    return this.#tokenizer.encode(text, { add_special_tokens: special }).ids;
  }

  /** A model may have more logits than its tokenizer has tokens. @param {number[]} tokens */
  #decoded(tokens) {
    const known = tokens.filter((token) => this.#tokenizer.id_to_token(token) !== undefined);
    return known.length ? this.#tokenizer.decode(known, { skip_special_tokens: true }) : "";
  }

  /** @param {string} text @param {number} limit */
  #needRoom(text, limit) {
    for (let length = 16 * (limit + CUT); length < text.length; length *= 4) {
      const { length: count } = this.#ids(
        text.slice(0, length).replace(/\p{Surrogate}$/u, ""),
        false,
      );
      needRoom(
        count <= limit + CUT,
        `The prompt has far more than ${limit} tokens, which leaves no room.`,
      );
    }
  }
}
