// Tokens to text, a piece at a time, as wgtorch/tasks/generation/detokenising.py does it.

/** The tokens that an unfinished character can span. */
const MOST_HELD = 3;
/** What `clean_up_tokenization_spaces` takes the spaces from, in its order. */
const SPACED = [" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"];

/** @param {string} text */
const wholeOf = (text) => text.replace(/\ufffd+$/, "");

/** Gives each character as soon as it is whole, so a text that is cut off loses none. */
export class Detokenizer {
  #decode;
  #shown;
  /** @type {number[]} */
  #fresh = [];
  #sent;

  /** @param {(tokens: number[]) => string} decode @param {number[]} after */
  constructor(decode, after) {
    this.#decode = decode;
    // A token's text can depend on those before it, so each piece is decoded after the last.
    this.#shown = [...after];
    while (this.#fresh.length < MOST_HELD && decode(this.#shown).endsWith("\ufffd")) {
      this.#fresh.unshift(...this.#shown.splice(-1));
    }
    this.#sent = this.#fresh.length && wholeOf(this.#freshText()).length;
  }

  /** @param {number} token */
  push(token) {
    this.#fresh.push(token);
    const text = this.#freshText();
    const piece = wholeOf(text).slice(this.#sent);
    this.#sent += piece.length;
    if (text && text === wholeOf(text))
      [this.#shown, this.#fresh, this.#sent] = [this.#fresh, [], 0];
    return piece;
  }

  /** The stray bytes of one part of a reply must not open the next. */
  dropUnfinished() {
    [this.#fresh, this.#sent] = [[], 0];
  }

  #freshText() {
    return this.#decode([...this.#shown, ...this.#fresh]).slice(this.#decode(this.#shown).length);
  }
}

/** @param {string} text */
export const clean = (text) => new Cleaner(true).push(text, true);

/** Takes out the spaces before punctuation and contractions, wherever the pieces divide. */
export class Cleaner {
  #held;

  /** @param {boolean | undefined} active */
  constructor(active) {
    this.#held = new Map(active ? SPACED.map((old) => [old, ""]) : []);
  }

  /** @param {string} piece */
  push(piece, last = false) {
    let text = piece;
    for (const [old, held] of this.#held) {
      const parts = (held + text).split(old);
      const rest = parts.pop() ?? "";
      const cut = rest.length - (last ? 0 : unfinished(rest, [old]));
      text = [...parts, rest.slice(0, cut)].join(old.trim());
      this.#held.set(old, rest.slice(cut));
    }
    return text;
  }
}

/** Gives a text up to the stop string that is complete first, and so holds back their starts. */
export class Stopper {
  stopped = false;
  #stops;
  #held = "";

  /** @param {readonly string[]} stops */
  constructor(stops) {
    this.#stops = stops;
  }

  /** @param {string} piece */
  push(piece, last = false) {
    if (this.stopped) return "";
    const text = this.#held + piece;
    const [first] = this.#stops
      .filter((stop) => text.includes(stop))
      .map((stop) => ({ at: text.indexOf(stop), end: text.indexOf(stop) + stop.length }))
      .sort((a, b) => a.end - b.end || a.at - b.at);
    this.stopped = Boolean(first);
    const cut = first?.at ?? text.length - (last ? 0 : unfinished(text, this.#stops));
    this.#held = text.slice(cut);
    return text.slice(0, cut);
  }
}

/**
 * The length of the longest end of a text that more text could make one of the wholes.
 * @param {string} text @param {readonly string[]} wholes
 */
export function unfinished(text, wholes) {
  const lengths = wholes.map((whole) => {
    let at = text.indexOf(whole[0], text.length - whole.length + 1);
    while (at >= 0 && !whole.startsWith(text.slice(at))) at = text.indexOf(whole[0], at + 1);
    return at < 0 ? 0 : text.length - at;
  });
  return Math.max(0, ...lengths);
}
