// Text to tokens and back, and conversations to text, for generate.js.

/** @import * as Format from "./format.js" */

import { WgtorchError } from "./wgtorch.js";

/** @typedef {NonNullable<Format.Generation["tokenizer"]>} Facts */

/** The tokens that an unfinished character can span. */
const MOST_HELD = 3;

/** @param {Format.Engine} engine @param {Facts} facts */
export async function loadText(engine, facts) {
  const [bytes, { Tokenizer }, jinja] = await Promise.all([
    engine.download(facts.definition),
    vendored("tokenizers"),
    facts.chatTemplate && vendored("jinja"),
  ]);
  const tokenizer = attempt("format", "The bundle's tokenizer cannot be read", () => {
    const definition = JSON.parse(new TextDecoder().decode(bytes));
    return new Tokenizer(definition, { clean_up_tokenization_spaces: false });
  });
  return new Text(facts, tokenizer, jinja);
}

export class Text {
  #facts;
  #tokenizer;
  #jinja;
  /** @type {Format.Template | undefined} */
  #template;

  /** @param {Facts} facts @param {Format.Tokenizer} tokenizer @param {any} jinja */
  constructor(facts, tokenizer, jinja) {
    this.#facts = facts;
    this.#tokenizer = tokenizer;
    this.#jinja = jinja;
  }

  /** @param {string} text */
  encode(text, special = true) {
    if (/\p{Surrogate}/u.test(text)) refuse("The text is not valid Unicode: it has half a pair.");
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
    if (!chatTemplate) refuse("This model has no chat template, so it can only continue a prompt.");
    if (!Array.isArray(messages) || !messages.length || !messages.every((each) => each?.role)) {
      refuse('messages must be an array such as [{role: "user", content: "Hello"}].');
    }
    const mute = messages.findIndex((each) => each.content === undefined && !each.tool_calls);
    if (mute >= 0) refuse(`Message ${mute} has no content.`);
    const usual = { add_generation_prompt: true, tools: null, documents: null };
    const known = { ...specialTokens, ...usual, ...variables, messages };
    return attempt("usage", "The model's chat template refuses this", () => {
      this.#template ??= /** @type {Format.Template} */ (new this.#jinja.Template(chatTemplate));
      return this.#template.render(known);
    });
  }

  /** A model may have more logits than its tokenizer has tokens. @param {number[]} tokens */
  decode(tokens) {
    const known = tokens.filter((token) => this.#tokenizer.id_to_token(token) !== undefined);
    return known.length ? this.#tokenizer.decode(known, { skip_special_tokens: true }) : "";
  }
}

/** @param {string} name */
function vendored(name) {
  const url = new URL(`vendor/${name}.js`, import.meta.url);
  return import(url.href).catch((error) => {
    throw new WgtorchError("download", `Could not load ${url}: ${error.message}`);
  });
}

/** @param {string} message @returns {never} */
function refuse(message) {
  throw new WgtorchError("usage", message);
}

/** @template T @param {"format" | "usage"} code @param {string} what @param {() => T} work */
function attempt(code, what, work) {
  try {
    return work();
  } catch (error) {
    throw new WgtorchError(code, `${what}: ${/** @type {Error} */ (error).message}`);
  }
}
