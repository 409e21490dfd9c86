// A tokenizer's normalising, on text that remembers where each of its characters came from.

/** @typedef {{text: string, places: number[][]}} Piece A start and an end for each UTF-16 unit. */

const RARE_HAN = /[\u{20000}-\u{2A6DF}\u{2A700}-\u{2B81F}\u{2B920}-\u{2CEAF}\u{2F800}-\u{2FA1F}]/u;
const utf8 = new TextEncoder();
/** @type {WeakMap<object, (text: string) => string | undefined>} */
const tables = new WeakMap();

/** @param {string} text @returns {Piece} */
export function whole(text) {
  const places = [...text.matchAll(/./gsu)].flatMap(({ 0: { length }, index }) =>
    Array(length).fill([index, index + length]),
  );
  return { text, places };
}

/** @param {Piece} _ @param {number} start @param {number} [end] @returns {Piece} */
export const slice = ({ text, places }, start, end) => ({
  text: text.slice(start, end),
  places: places.slice(start, end),
});

/** @param {string} text @param {number[]} place @returns {Piece} */
const at = (text, place) => ({ text, places: Array(text.length).fill(place) });

/** @param {Piece[]} pieces @returns {Piece} */
const joined = (pieces) => ({
  text: pieces.map(({ text }) => text).join(""),
  places: pieces.flatMap(({ places }) => places),
});

/** @param {Piece} piece @param {string} text */
export const prepended = (piece, text) =>
  piece.text ? joined([at(text, piece.places[0]), piece]) : piece;

/** @param {Piece} piece @param {RegExp} pattern @param {string} text */
export function replaced(piece, pattern, text) {
  let done = 0;
  const parts = [...piece.text.matchAll(pattern)].flatMap(({ 0: { length }, index }) => {
    const before = slice(piece, done, index);
    done = index + length;
    return [before, at(text, piece.places[Math.max(done - 1, 0)])];
  });
  return joined([...parts, slice(piece, done)]);
}

/**
 * Each step that is no sequence: its definition, and the library's object for it.
 * @param {any} config @param {any} step @param {string} configs @param {string} steps
 * @returns {[any, any][]}
 */
export function leaves(config, step, configs, steps) {
  if (config?.type !== "Sequence") return config ? [[config, step]] : [];
  /** @type {any[]} */
  const inner = config[configs];
  return inner.flatMap((each, index) => leaves(each, step[steps][index], configs, steps));
}

/** @param {Piece} piece @param {any} definition @param {any} normalizer */
export function normalised(piece, definition, normalizer) {
  for (const [config, step] of leaves(definition, normalizer, "normalizers", "normalizers")) {
    if (piece.text) piece = apply(piece, config, step);
  }
  return piece;
}

/** @param {Piece} piece @param {any} config @param {(text: string) => string} step */
function apply(piece, config, step) {
  const { text } = piece;
  switch (config.type) {
    case "Prepend":
      return prepended(piece, config.prepend);
    case "Strip": {
      const start = config.strip_left ? text.length - text.trimStart().length : 0;
      return slice(piece, start, config.strip_right ? text.trimEnd().length : undefined);
    }
    case "Replace": {
      const { Regex, String: literal } = config.pattern;
      const pattern = Regex ?? literal.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&");
      return replaced(piece, new RegExp(pattern, "gu"), config.content);
    }
    case "Precompiled": {
      const find = tables.get(config) ?? table(config.precompiled_charsmap ?? "");
      tables.set(config, find);
      return byCluster(piece, (part) => {
        const found = utf8.encode(part.text).length < 6 ? find(part.text) : undefined;
        return found === undefined ? byLetter(part, (c) => find(c) ?? c) : spread(part, found);
      });
    }
    case "NFC":
    case "NFKC":
    case "NFD":
    case "NFKD":
      return byCluster(piece, (part) => {
        const [apart, together] = [byLetter(part, step), step(part.text)];
        return apart.text === together ? apart : spread(part, together);
      });
    default:
      // One at a time, as in Python: a sigma at the end of a word is then like any other.
      return byLetter(piece, (letter) => {
        return config.handle_chinese_chars && RARE_HAN.test(letter) ? ` ${letter} ` : step(letter);
      });
  }
}

/** @param {Piece} piece @param {(letter: string) => string} change */
const byLetter = ({ text, places }, change) =>
  joined([...text.matchAll(/./gsu)].map(({ 0: old, index }) => at(change(old), places[index])));

/** By what a reader sees as one character. @param {Piece} piece @param {(part: Piece) => Piece} change */
const byCluster = (piece, change) =>
  joined(
    Array.from(new Intl.Segmenter().segment(piece.text), ({ segment, index }) =>
      change(slice(piece, index, index + segment.length)),
    ),
  );

/** Each new letter in the place of an old one, or of the last. @param {Piece} old @param {string} text */
function spread(old, text) {
  const places = [...old.text.matchAll(/./gsu)].map(({ index }) => old.places[index]);
  return joined([...text].map((letter, n) => at(letter, places[Math.min(n, places.length - 1)])));
}

/**
 * SentencePiece's table of replacements: a length, a double-array trie of that many bytes, and then
 * texts that end in zeros. It gives the replacement for the shortest start of a text that has one.
 * @param {string} base64 @returns {(text: string) => string | undefined}
 */
function table(base64) {
  const bytes = Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));
  if (!bytes.length) return () => undefined;
  const length = new DataView(bytes.buffer).getUint32(0, true);
  const [units, texts] = [new Uint32Array(bytes.buffer, 4, length / 4), bytes.subarray(4 + length)];
  const offset = (/** @type {number} */ unit) => (unit >>> 10) << ((unit & 512) >> 6);
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  return (text) => {
    let node = offset(units[0]);
    for (const byte of utf8.encode(text)) {
      node ^= byte;
      const unit = units[node];
      if (!byte || (unit & 0x800000ff) !== byte) return undefined;
      node ^= offset(unit);
      const start = units[node] & 0x7fffffff;
      if (unit & 256) return decoder.decode(texts.subarray(start, texts.indexOf(0, start)));
    }
    return undefined;
  };
}
