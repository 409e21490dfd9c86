// Text to tokens and back, and conversations to text, for generate.js.

/** @import { Template } from "@huggingface/jinja" */
/** @import { Tokenizer } from "@huggingface/tokenizers" */
/** @import * as Format from "../format.js" */

import { attempt, imported, need } from "../errors.js";
import { loadTokenizer, tokenizerLibrary } from "../tokenizer.js";

/** @typedef {NonNullable<Format.Generation["tokenizer"]>} Facts */

/** The tokens that an unfinished character can span. */
const MOST_HELD = 3;

/** @param {Facts} facts */
export const librariesFor = ({ chatTemplate }) =>
  Promise.all([tokenizerLibrary(), chatTemplate && imported(import("@huggingface/jinja"))]);

/** @param {Facts} facts @param {Uint8Array} definition */
export async function loadText(facts, definition) {
  const [, jinja] = await librariesFor(facts);
  return new Text(facts, await loadTokenizer(definition), jinja);
}

export class Text {
  #facts;
  #tokenizer;
  #jinja;
  /** @type {Template | undefined} */
  #template;

  /** @param {Facts} facts @param {Tokenizer} tokenizer @param {any} jinja */
  constructor(facts, tokenizer, jinja) {
    this.#facts = facts;
    this.#tokenizer = tokenizer;
    this.#jinja = jinja;
  }

  /** @param {string} text */
  encode(text, special = true) {
    need(!/\p{Surrogate}/u.test(text), "The text is not valid Unicode: it has half a pair.");
    return this.#tokenizer.encode(text, { add_special_tokens: special }).ids;
  }

  /**
   * Pieces of text, none of which ends inside a character. Special tokens are left out.
   * @param {AsyncIterable<number>} tokens @param {number[]} ends @param {number[]} prompt
   */
  async *stream(tokens, ends, prompt) {
    // A token's text can depend on those before it, so each piece is decoded after the last.
    let [shown, fresh] = [[...prompt], /** @type {number[]} */ ([])];
    while (fresh.length < MOST_HELD && this.decode(shown).endsWith("\ufffd")) {
      fresh.unshift(...shown.splice(-1));
    }
    for await (const token of tokens) {
      if (ends.includes(token)) continue;
      fresh.push(token);
      const piece = this.decode([...shown, ...fresh]).slice(this.decode(shown).length);
      if (!piece || piece.endsWith("\ufffd")) continue;
      [shown, fresh] = [fresh, []];
      yield piece;
    }
  }

  /**
   * The conversation in the model's own format, up to where its reply begins.
   * @param {unknown} messages @param {object} [variables]
   */
  render(messages, variables) {
    const { chatTemplate, specialTokens } = this.#facts;
    need(chatTemplate, "This model has no chat template, so it can only continue a prompt.");
    need(
      Array.isArray(messages) && messages.length && messages.every((each) => each?.role),
      'messages must be an array such as [{role: "user", content: "Hello"}].',
    );
    const mute = messages.findIndex((each) => each.content === undefined && !each.tool_calls);
    need(mute < 0, `Message ${mute} has no content.`);
    const usual = { add_generation_prompt: true, tools: null, documents: null };
    const known = { ...specialTokens, ...usual, ...variables, messages };
    return attempt("usage", "The model's chat template refuses this", () => {
      this.#template ??= /** @type {Template} */ (new this.#jinja.Template(chatTemplate));
      return this.#template.render(known);
    });
  }

  /** A model may have more logits than its tokenizer has tokens. @param {number[]} tokens */
  decode(tokens) {
    const known = tokens.filter((token) => this.#tokenizer.id_to_token(token) !== undefined);
    return known.length ? this.#tokenizer.decode(known, { skip_special_tokens: true }) : "";
  }
}
