// Keeps control tokens that were typed in a message as text, while the template's own stay.
// wgtorch/tasks/generation/control_tokens.py explains how.

/** @import { Tokenizer } from "@huggingface/tokenizers" */
/** @import * as Format from "../format.js" */
/** @import { Inputs } from "./templates.js" */

/** @typedef {(text: string) => number[]} Encode */

const TRUSTED_ROLES = ["system", "developer"];

export class ControlTokens {
  #tokenizer;
  #usual;
  #all;
  #special;
  #ids;
  /** These also match other spellings, such as capitals. */
  #respelled;

  /** @param {Format.Tokenizing} facts @param {Tokenizer} tokenizer @param {Encode} usual */
  constructor(facts, tokenizer, usual) {
    const added = [...tokenizer.get_added_tokens_decoder().values()];
    const tokens = added.filter(({ id, special }) => special || facts.controlTokens?.includes(id));
    const known = tokens.filter(({ content }) => content !== facts.specialTokens.unk_token);
    this.#tokenizer = tokenizer;
    this.#usual = usual;
    this.#all = patternOf(tokens);
    this.#special = patternOf(tokens.filter(({ special }) => special));
    this.#ids = known.map(({ id }) => id);
    this.#respelled = known.filter((t) => t.normalized && tokenizer.normalizer).map(({ id }) => id);
  }

  /** The ids of what `render` makes. @param {Inputs} inputs @param {(inputs: Inputs) => string} render */
  encode(inputs, render) {
    /** @type {string[]} */
    const typed = [];
    const mark = `~${crypto.getRandomValues(new BigUint64Array(1))}:`;
    const standIn = (/** @type {string} */ text) => `${mark}${typed.push(text) - 1}~`;
    /** @param {unknown} value @param {string} role */
    const hidden = (value, role = "") => {
      // A model's own reply holds its markers of reasoning and of calls, but no special token.
      const pattern = role === "assistant" ? this.#special : this.#all;
      return TRUSTED_ROLES.includes(role) ? value : this.#hidden(value, pattern, standIn);
    };
    const messages = inputs.messages.map((/** @type {Inputs} */ each) => hidden(each, each.role));
    const safe = { messages, tools: hidden(inputs.tools), documents: hidden(inputs.documents) };
    const pieces = render({ ...inputs, ...safe }).split(new RegExp(`${mark}(\\d+)~`));
    return pieces.flatMap((piece, at) => {
      if (at % 2) return this.#asText(typed[Number(piece)]);
      return at ? continuing(this.#usual, piece) : this.#usual(piece);
    });
  }

  /** @param {any} value @param {RegExp} pattern @param {(text: string) => string} standIn @returns {any} */
  #hidden(value, pattern, standIn) {
    const again = (/** @type {unknown} */ each) => this.#hidden(each, pattern, standIn);
    const respells = (/** @type {string} */ text) =>
      pattern === this.#all &&
      this.#respelled.length &&
      this.#usual(text).some((id) => this.#respelled.includes(id));
    const holds = (/** @type {string} */ text) => text.search(pattern) >= 0 || respells(text);
    if (typeof value === "string") {
      const text = value.replace(pattern, standIn);
      if (!respells(text)) return text;
      return value.replace(/\S+/g, (word) => (holds(word) ? standIn(word) : word));
    }
    if (!value || typeof value !== "object") return value;
    if (!Array.isArray(value)) return Object.fromEntries(Object.entries(value).map(again));
    const items = value.map(again);
    // A template joins the parts of a message, so a token may be spread over several.
    const parts = items.filter((part) => typeof part?.text === "string");
    if (holds(parts.map(({ text }) => text.trim()).join(""))) {
      for (const part of parts) part.text += standIn("");
    }
    return items;
  }

  /** @param {string} text @returns {number[]} */
  #asText(text) {
    const ids = continuing((each) => this.#bare(each), text);
    // Some vocabularies, such as T5's, hold control tokens as ordinary pieces too.
    const split = [...text].length > 1 && ids.some((id) => this.#ids.includes(id));
    return split ? [...text].flatMap((character) => this.#asText(character)) : ids;
  }

  /** The ids without added tokens. @param {string} text @returns {number[]} */
  #bare(text) {
    const { normalizer, pre_tokenizer, model } = /** @type {any} */ (this.#tokenizer);
    const normal = normalizer ? normalizer(text) : text;
    if (!normal) return [];
    const words = pre_tokenizer ? pre_tokenizer(normal, { section_index: 0 }) : [normal];
    const idOf = (/** @type {string} */ token) => model.tokens_to_ids.get(token);
    return model(words).map((/** @type {string} */ token) => idOf(token) ?? model.unk_token_id);
  }
}

/** @param {{content: string}[]} tokens */
function patternOf(tokens) {
  const texts = tokens.map(({ content }) => content).sort((a, b) => b.length - a.length);
  const escaped = texts.map((text) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
  return new RegExp(escaped.join("|") || "(?!)", "g");
}

/**
 * The ids of a text after a line break, where SentencePiece puts no space before it.
 * @param {Encode} encode @param {string} text
 */
function continuing(encode, text) {
  const [lead, ids] = [encode("\n"), encode(`\n${text}`)];
  return lead.every((id, at) => id === ids[at]) ? ids.slice(lead.length) : encode(text);
}
