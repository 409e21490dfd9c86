// JSON schemas and regular expressions as masks over the vocabulary, as in
// wgtorch/tasks/generation/constraints.py.
//
// llguidance has no npm package, and the libraries that do let wrong texts through. web-xgrammar
// 0.1.27 allows 1.5 under a maximum of 1, and transformers-structured-output 4.3.0 a trailing comma.

/** @import { Rule } from "./grammar.js" */
/** @import { Format } from "./markers.js" */
/** @import { Text } from "./text.js" */

/** @typedef {Uint32Array<ArrayBuffer>} Mask It has a bit for each token, set if that may come next. */
/** @typedef {Generator<Mask, never, number>} Masks Each follows the token that is sent. */
/** @typedef {{opening: number[], closer?: number, following?: number[], optional?: boolean}} Thought */
/** @typedef {{key: string, grammar: Grammar, start: Rule, masks: Map<Rule, Mask>}} Compiled */

import { attempt, need } from "../errors.js";
import { Grammar } from "./grammar.js";
import { CHANNEL, END, inHeader, MESSAGE, opened, REASONING, START } from "./markers.js";
import { fromRegex } from "./regex.js";
import { fromSchema } from "./schema.js";

const SPACE = "\u2581";
/** The characters that stand for themselves in a byte-level vocabulary. */
const VISIBLE = /[!-~¡-¬®-ÿ]/;
/** What is kept of the last grammar, for the next request. */
const [MOST_MASKS, MOST_RULES] = [512, 2 ** 16];

export class Grammars {
  #text;
  #words;
  #ends;
  #losesASpace;
  #bytes;
  /** The tokens that write something, in the order of their bytes. */
  #order;
  /** How many bytes each of those shares with the one before. */
  #shared;
  /** @type {Compiled | undefined} */
  #last;

  /** @param {Text} text @param {number} vocabulary @param {number[]} ends */
  constructor(text, vocabulary, ends) {
    need(ends.length, "This model has no end token, which a schema or a regular expression needs.");
    this.#text = text;
    this.#words = Math.ceil(vocabulary / 32);
    this.#ends = ends;
    const space = text.tokenizer.token_to_id(SPACE);
    this.#losesASpace = space !== undefined && text.decode([space]) === "";
    const bytes = bytesOfTokens(text, vocabulary);
    this.#bytes = bytes;
    this.#order = [...bytes.keys()]
      .filter((id) => bytes[id] && !text.specialTokens.has(id) && !ends.includes(id))
      .sort((a, b) => (bytes[a] < bytes[b] ? -1 : 1));
    this.#shared = Int32Array.from(this.#order, (id, at) => {
      let [count, before] = [0, bytes[this.#order[at - 1]] ?? ""];
      while (count < before.length && before[count] === bytes[id][count]) count++;
      return count;
    });
  }

  /**
   * A reply that `continues` a text has no space of its own before it.
   * @param {object | null} schema @param {string | null} regex @param {Format} format
   * @param {boolean} continues
   */
  masks(schema, regex, format, continues) {
    const thought = this.#thought(format);
    const lead = this.#losesASpace && !continues && !thought ? " " : "";
    const key = JSON.stringify([lead, schema, regex]);
    if (this.#last?.key !== key || this.#last.grammar.size > MOST_RULES) {
      const [grammar, what] = [new Grammar(), regex === null ? "schema" : "regular expression"];
      const start = attempt("usage", `The ${what} cannot be enforced`, () => {
        const body = regex === null ? fromSchema(grammar, schema ?? {}) : fromRegex(grammar, regex);
        need(body !== grammar.none, "nothing fits it");
        grammar.after(body, 0); // A reference that is only itself fails here.
        return grammar.sequence(grammar.text(lead), body);
      });
      this.#last = { key, grammar, start, masks: new Map() };
    }
    return this.#masks(this.#last, thought ?? { opening: [] });
  }

  /** @param {Compiled} compiled @param {Thought} thought @returns {Masks} */
  *#masks(compiled, { opening, closer, following = [], optional }) {
    let state = compiled.start;
    /** @param {number} token */
    const take = (token) => {
      for (const byte of this.#bytes[token]) {
        state = compiled.grammar.after(state, byte.charCodeAt(0));
      }
    };
    const either = () => this.#with(opening.slice(0, 1), this.#allowed(compiled, state).slice());
    const first = optional ? yield either() : null;
    if (first === null || first === opening[0]) {
      for (const token of opening.slice(optional ? 1 : 0)) yield this.#with([token]);
      const free = this.#with(this.#ends).map((word) => ~word);
      while (closer !== undefined && (yield free) !== closer);
      for (const token of following) yield this.#with([token]);
    } else take(first);
    for (;;) take(yield this.#allowed(compiled, state));
  }

  /** Tokens that begin alike share the states of those bytes. @param {Compiled} compiled @param {Rule} state */
  #allowed({ grammar, masks }, state) {
    const known = masks.get(state);
    if (known) return known;
    const [mask, states] = [this.#with(state.ends ? this.#ends : []), [state]];
    const [order, shared] = [this.#order, this.#shared];
    for (let at = 0, matched = 0; at < order.length; at++) {
      if (shared[at] > matched) continue;
      const bytes = this.#bytes[order[at]];
      for (matched = shared[at]; matched < bytes.length; matched++) {
        states[matched + 1] = grammar.after(states[matched], bytes.charCodeAt(matched));
        if (states[matched + 1] === grammar.none) break;
      }
      if (matched === bytes.length) mask[order[at] >> 5] |= 1 << order[at];
    }
    need(mask.some(Boolean), "The grammar cannot be enforced: the model has no token for it.");
    if (masks.size >= MOST_MASKS) masks.clear();
    masks.set(state, mask);
    return mask;
  }

  /** @param {Format} format @returns {Thought | undefined} */
  #thought(format) {
    const { addedTokens, facts } = this.#text;
    const ids = (/** @type {string} */ text) => this.#text.encode(text, false);
    if (inHeader(format)) {
      const following = ids(`${START}assistant${CHANNEL}final${MESSAGE}`);
      const opening = ids(`${CHANNEL}analysis${MESSAGE}`);
      return { opening, closer: addedTokens.get(END), following };
    }
    const ending = REASONING[opened(format) ?? ""];
    if (ending) {
      const closer = addedTokens.get(ending);
      return { opening: closer === undefined ? ids(ending) : [], closer };
    }
    const templates = [facts.chatTemplate, ...Object.values(facts.namedTemplates ?? {})].join("");
    for (const [opener, closer] of format.chat ? Object.entries(REASONING) : []) {
      if (
        addedTokens.has(closer) &&
        templates.includes(closer) &&
        !format.prompt.includes(closer)
      ) {
        return { opening: ids(opener), closer: addedTokens.get(closer), optional: true };
      }
    }
  }

  /** @param {number[]} tokens */
  #with(tokens, mask = new Uint32Array(this.#words)) {
    for (const token of tokens) mask[token >> 5] |= 1 << token;
    return mask;
  }
}

/** The bytes that each token adds to a text, as characters. @param {Text} text @param {number} vocabulary */
function bytesOfTokens({ tokenizer, addedTokens }, vocabulary) {
  const decoder = JSON.stringify(tokenizer.decoder?.config ?? {});
  const [ofBytes, encoder] = [decoder.includes('"ByteLevel"'), new TextEncoder()];
  const known = ofBytes || /"(Metaspace|ByteFallback)"/.test(decoder);
  need(known, "This model's tokenizer cannot follow a grammar: its tokens are not plain bytes.");
  const hidden = [...Array(256).keys()].filter((byte) => !VISIBLE.test(String.fromCharCode(byte)));
  return Array.from({ length: vocabulary }, (_, id) => {
    const token = tokenizer.id_to_token(id) ?? "";
    const byte = /^<(0x[\dA-F]{2})>$/.exec(token)?.[1];
    const codes =
      ofBytes && !addedTokens.has(token)
        ? Array.from(token, (each) => hidden[each.charCodeAt(0) - 256] ?? each.charCodeAt(0))
        : encoder.encode(token.replaceAll(SPACE, " "));
    return String.fromCharCode(...(byte && !ofBytes ? [Number(byte)] : codes));
  });
}
