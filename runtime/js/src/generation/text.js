// A generator's texts and conversations as ids, and its ids as text. It needs no device.

/** @import { Tokenizer } from "@huggingface/tokenizers" */
/** @import * as Format from "../format.js" */
/** @import { Library } from "./jinja.js" */
/** @import { Inputs } from "./templates.js" */

import { imported, need, needRoom } from "../errors.js";
import { loadTokenizer, tokenizerLibrary } from "../tokenizer.js";
import { ControlTokens } from "./control_tokens.js";
import { Cleaner, Detokenizer } from "./detokenising.js";
import { ignoresTools, withParts, withToolsAsText } from "./messages.js";
import { renderer, templateInputs, templatesOf } from "./templates.js";

/** More tokens than cutting a text inside a word can add. */
const CUT = 256;

/** @param {Format.Tokenizing} facts */
export const librariesFor = (facts) =>
  Promise.all([
    tokenizerLibrary(),
    Object.keys(templatesOf(facts)).length ? imported(import("@huggingface/jinja")) : null,
  ]);

/** @param {Format.Tokenizing} facts @param {(file: Format.File) => Uint8Array} read */
export async function loadText(facts, read) {
  const [, jinja] = await librariesFor(facts);
  const segmenter = facts.segmenter ? await loadTokenizer(read(facts.segmenter)) : null;
  return new Text(facts, await loadTokenizer(read(facts.definition)), segmenter, jinja);
}

/** A prompt far past `limit` tokens is refused before all of it is tokenised. */
export class Text {
  #segmenter;
  #render;
  #controlTokens;

  /**
   * @param {Format.Tokenizing} facts @param {Tokenizer} tokenizer
   * @param {Tokenizer | null} segmenter @param {Library | null} jinja
   */
  constructor(facts, tokenizer, segmenter, jinja) {
    const added = [...tokenizer.get_added_tokens_decoder().values()];
    this.facts = facts;
    this.tokenizer = tokenizer;
    this.addedTokens = new Map(added.map(({ content, id }) => [content, id]));
    this.specialTokens = new Map(added.filter((t) => t.special).map((t) => [t.id, t.content]));
    this.#segmenter = segmenter;
    this.#render = renderer(facts, jinja);
    this.#controlTokens = new ControlTokens(facts, tokenizer, (text) => this.#ids(text, false));
  }

  /** @param {string} text */
  encode(text, special = true, limit = Infinity) {
    this.#needRoom(text, limit);
    return this.#ids(text, special);
  }

  /**
   * The model learns of the tools even if its template has no place for them.
   * For a model that sees, `expand` writes the pictures into the template's text.
   * @param {unknown} messages @param {Inputs} [variables] @param {(text: string) => string} [expand]
   */
  encodeChat(messages, variables, limit = Infinity, expand = undefined) {
    const given = templateInputs(messages, variables);
    const inputs = expand ? given : withParts(given, this.#render);
    const tells = ignoresTools(inputs, this.#render);
    need(!(expand && tells), "This model's chat template takes no tools.");
    const render = (/** @type {Inputs} */ all) => this.#render(tells ? withToolsAsText(all) : all);
    this.#needRoom(render(inputs), limit);
    return this.#controlTokens.encode(inputs, expand ? (all) => expand(render(all)) : render);
  }

  /** @param {number[]} after */
  detokenizer(after) {
    return new Detokenizer((ids) => this.#decoded(ids), after);
  }

  /** Without special tokens. @param {number[]} tokens */
  decode(tokens) {
    return new Cleaner(this.facts.cleanUpSpaces).push(this.#decoded(tokens), true);
  }

  /** With the special tokens, and the space that a text's first token would lose. @param {number[]} tokens */
  spelled(tokens) {
    const first = tokens.slice(0, 1);
    return this.#decoded([...first, ...tokens], false).slice(this.#decoded(first, false).length);
  }

  /** @param {string} text @param {boolean} special */
  #ids(text, special) {
    need(!/\p{Surrogate}/u.test(text), "The text is not valid Unicode: it has half a pair.");
    const options = { add_special_tokens: special };
    if (!this.#segmenter) return this.tokenizer.encode(text, options).ids;
    const unknown = Number(this.tokenizer.token_to_id(this.facts.specialTokens.unk_token));
    const { tokens } = this.#segmenter.encode(text, options);
    return tokens.map((piece) => this.tokenizer.token_to_id(piece) ?? unknown);
  }

  /** A model may have more logits than its tokenizer has tokens. @param {number[]} tokens */
  #decoded(tokens, skip_special_tokens = true) {
    const known = tokens.filter((token) => this.tokenizer.id_to_token(token) !== undefined);
    return known.length ? this.tokenizer.decode(known, { skip_special_tokens }) : "";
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
