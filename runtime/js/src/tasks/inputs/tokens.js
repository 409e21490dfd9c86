// A text's tokens and where each lies, as Python's tokenizers library gives them.
//
// The JavaScript library keeps no offsets, and some of its steps only come near Python's. So its
// steps are taken one by one here, on text that remembers where it came from.

/** @import { Piece } from "./normalising.js" */
/** @typedef {{id: number, text: string, word: number, start: number, end: number}} Token */

import { leaves, normalised, prepended, replaced, slice, whole } from "./normalising.js";

const LETTER = String.raw`\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}`;
const WORDS = new RegExp(`[${LETTER}]+|[^${LETTER}\\s]+`, "gu");
const utf8 = new TextEncoder();

/**
 * Without the special tokens that go around a text. Offsets count UTF-16 units.
 * @param {any} tokenizer @param {string} text @returns {Token[]}
 */
export function tokensOf(tokenizer, text) {
  const { normalizer, pre_tokenizer: splitter, post_processor: after } = tokenizer.tokenizer;
  const steps = leaves(splitter, tokenizer.pre_tokenizer, "pretokenizers", "tokenizers");
  /** @type {Token[]} */
  const tokens = [];
  let word = 0;
  /** @param {Piece} piece @param {any} finder @param {(rest: Piece) => void} ordinary */
  const separate = (piece, finder, ordinary) => {
    for (const { part, added } of sections(tokenizer, piece, finder)) {
      if (!added) ordinary(part);
      else tokens.push({ id: added.id, text: part.text, word: word++, ...extent(part) });
    }
  };
  separate(whole(text), tokenizer.splitter_unnormalized, (section) => {
    const clean = normalised(section, normalizer, tokenizer.normalizer);
    separate(clean, tokenizer.splitter_normalized, (rest) => {
      let words = [rest];
      for (const step of steps) words = words.flatMap((each) => split(each, ...step));
      for (const each of words) {
        for (const token of pieces(tokenizer.model, each, word)) tokens.push(token);
        word++;
      }
    });
  });
  const trimmer = (after?.processors ?? [after]).find((/** @type {any} */ p) => p?.trim_offsets);
  return trimmer ? tokens.map((token, at) => trimmed(token, at, trimmer.add_prefix_space)) : tokens;
}

/** @param {Piece} piece */
const extent = ({ places }) => ({ start: places[0][0], end: places[places.length - 1][1] });

/**
 * The added tokens, with the spaces that they swallow, and the text between them.
 * @param {any} tokenizer @param {Piece} piece @param {any} finder
 */
function sections({ added_tokens_map: known }, piece, finder) {
  const found = [];
  let [done, at] = [0, 0];
  for (const text of finder.split(piece.text)) {
    const [added, start] = [known.get(text), at];
    at += text.length;
    if (!added) continue;
    const [before, rest] = [piece.text.slice(done, start), piece.text.slice(at)];
    const first = added.lstrip ? done + before.trimEnd().length : start;
    const end = added.rstrip ? piece.text.length - rest.trimStart().length : at;
    found.push({ part: slice(piece, done, first) }, { part: slice(piece, first, end), added });
    done = end;
  }
  return [...found, { part: slice(piece, done) }].filter(({ part }) => part.text);
}

/** One step of splitting into words. @param {Piece} piece @param {any} config @param {any} step */
function split(piece, config, step) {
  /** @type {string[]} */
  let words;
  if (config.type === "Metaspace") {
    const { replacement: mark, prepend_scheme: scheme = "always" } = config;
    piece = replaced(piece, / /g, mark);
    const wanted = scheme === "always" || (scheme === "first" && piece.places[0][0] === 0);
    if (wanted && !piece.text.startsWith(mark)) piece = prepended(piece, mark);
    const [first, ...rest] = piece.text.split(mark);
    words = config.split === false ? [piece.text] : [first, ...rest.map((word) => mark + word)];
  } else if (config.type === "ByteLevel") {
    if (config.add_prefix_space && !piece.text.startsWith(" ")) piece = prepended(piece, " ");
    words = step.pre_tokenize_text(piece.text);
    const { text, places } = piece;
    const bytes = [...text.matchAll(/./gsu)].flatMap(({ 0: letter, index }) =>
      Array(utf8.encode(letter).length).fill(places[index]),
    );
    piece = { text: words.join(""), places: bytes };
  } else if (config.type === "Whitespace") {
    words = piece.text.match(WORDS) ?? [];
  } else {
    words = step.pre_tokenize_text(piece.text);
  }
  let end = 0;
  return words.filter(Boolean).map((word) => {
    const start = piece.text.indexOf(word, end);
    end = start + word.length;
    return slice(piece, start, end);
  });
}

/** The tokens of one word. @param {any} model @param {Piece} piece @param {number} word */
function pieces(model, piece, word) {
  const { continuing_subword_prefix: prefix, end_of_word_suffix: suffix } = model.config;
  /** @type {string[]} */
  const texts = model([piece.text]);
  const letters = texts.map((text, at) => {
    const own = at && prefix && text.startsWith(prefix) ? text.slice(prefix.length) : text;
    return suffix && own.endsWith(suffix) ? own.slice(0, -suffix.length) : own;
  });
  let [start, end, bytes] = [0, 0, 0];
  return texts.map((text, at) => {
    if (bytes) {
      bytes--; // A further byte of the same character.
    } else {
      start = Math.min(end, piece.text.length - 1);
      const [letter] = piece.text.slice(start, start + 2);
      if (piece.text.startsWith(letters[at], start)) {
        end = start + Math.max(letters[at].length, 1);
      } else if (/^<0x..>$/.test(text)) {
        [end, bytes] = [start + letter.length, utf8.encode(letter).length - 1];
      } else {
        const next = at + 1 < texts.length ? letters[at + 1] : undefined;
        end = next ? piece.text.indexOf(next, start + 1) : piece.text.length;
        end = Math.max(end, start + letter.length);
      }
    }
    const id = model.tokens_to_ids.get(text) ?? model.unk_token_id;
    return { id, text, word, ...extent(slice(piece, start, end)) };
  });
}

/** Without the spaces at its ends. @param {Token} token @param {number} at @param {boolean} prefixed */
function trimmed(token, at, prefixed) {
  const spaced = token.text.replaceAll("Ġ", " ");
  const leading = spaced.length - spaced.trimStart().length;
  const trailing = spaced.length - spaced.trimEnd().length;
  const added = prefixed && leading === 1 && (at === 0 || token.start === 0);
  const start = Math.min(token.start + (added ? 0 : leading), token.end);
  const end = token.end >= trailing ? Math.max(token.end - trailing, start) : token.end;
  return { ...token, start, end };
}

/**
 * A text or a pair with its special tokens, as ids and the type of each. `own` has the rest.
 * @param {any} tokenizer @param {Token[][]} texts
 */
export function framed(tokenizer, texts) {
  const result = tokenizer.post_processor?.(texts[0], texts[1] ?? null, true);
  /** @type {(Token | string)[]} */
  const all = result ? [...result.tokens, ...(result.tokens_pair ?? [])] : texts.flat();
  const untyped = tokenizer.tokenizer.post_processor?.type === "RobertaProcessing";
  /** @type {number[]} */
  const types = result?.token_type_ids ?? all.map((_, at) => Number(at >= texts[0].length));
  return {
    /** @type {number[]} */
    ids: all.map((each) => (typeof each === "string" ? tokenizer.token_to_id(each) : each.id)),
    types: untyped ? types.fill(0) : types,
    own: all.map((each) => (typeof each === "string" ? undefined : each)),
  };
}
