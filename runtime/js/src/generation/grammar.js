// Grammars over bytes, matched by Brzozowski's derivatives: the state after some bytes is the grammar
// of what may follow them. Equal grammars are one object, so each state's transitions are found once.

/** @typedef {[number, number]} Range Both ends are in it. */

/**
 * @typedef {object} Rule
 * @property {number} id
 * @property {boolean} ends Whether it matches the empty text.
 * @property {(byte: number) => Rule} derive
 * @property {Rule[]} next What `derive` has given.
 * @property {Rule[]} [options] Of a choice.
 * @property {[Rule, Rule]} [pair] Of a sequence.
 */

const UTF8 = new TextEncoder();
/** The last code points of one, two and three bytes. */
const EDGES = [0x7f, 0x7ff, 0xffff];

export class Grammar {
  /** @type {Map<string, Rule>} */
  #rules = new Map();
  /** @type {Rule} */
  none = this.#rule("none", false, () => this.none);
  empty = this.#rule("empty", true, () => this.none);

  get size() {
    return this.#rules.size;
  }

  /** @param {Rule} rule @param {number} byte */
  after(rule, byte) {
    rule.next[byte] ??= rule.derive(byte);
    return rule.next[byte];
  }

  /** @param {string} text */
  text(text) {
    return this.sequence(...Array.from(UTF8.encode(text), (byte) => this.#bytes(byte, byte)));
  }

  /** Any one character of these. @param {Range[]} ranges */
  characters(ranges) {
    const parts = ranges.flatMap(([low, high]) => [
      this.#encoded(low, Math.min(high, 0xd7ff)),
      this.#encoded(Math.max(low, 0xe000), high),
    ]);
    return this.choice(...parts);
  }

  /** @param {Rule[]} rules */
  sequence(...rules) {
    return rules.reduceRight((rest, first) => this.#pair(first, rest), this.empty);
  }

  /** @param {Rule[]} rules @returns {Rule} */
  choice(...rules) {
    const distinct = new Set(rules.flatMap((rule) => rule.options ?? [rule]));
    const options = [...distinct].filter((rule) => rule !== this.none).sort((a, b) => a.id - b.id);
    if (options.length < 2) return options[0] ?? this.none;
    const derive = (/** @type {number} */ byte) =>
      this.choice(...options.map((rule) => this.after(rule, byte)));
    const ends = options.some((rule) => rule.ends);
    return this.#rule(options.map(({ id }) => id).join("|"), ends, derive, { options });
  }

  /** @param {Rule} rule @returns {Rule} */
  repeat(rule, least = 0, most = Infinity) {
    if (least > most || (rule === this.none && least)) return this.none;
    if (!most || rule === this.none || rule === this.empty) return this.empty;
    const fewest = rule.ends ? 0 : least;
    /** @param {number} byte */
    const derive = (byte) =>
      this.#pair(this.after(rule, byte), this.repeat(rule, Math.max(fewest - 1, 0), most - 1));
    return this.#rule(`${rule.id}{${fewest},${most}}`, !fewest, derive);
  }

  /** A rule that may hold itself, and matches no empty text. @param {string} name @param {() => Rule} define */
  named(name, define) {
    const known = this.#rules.has(`#${name}`);
    let body = this.none;
    const rule = this.#rule(`#${name}`, false, (byte) => this.after(body, byte));
    if (!known) body = define();
    if (!known && body === this.none) this.#rules.set(`#${name}`, body);
    return known || body !== this.none ? rule : body;
  }

  /** @param {Rule} first @param {Rule} rest @returns {Rule} */
  #pair(first, rest) {
    if (first === this.none || rest === this.empty) return first;
    if (rest === this.none || first === this.empty) return rest;
    if (first.pair) return this.#pair(first.pair[0], this.#pair(first.pair[1], rest));
    /** @param {number} byte */
    const derive = (byte) => {
      const within = this.#pair(this.after(first, byte), rest);
      return first.ends ? this.choice(within, this.after(rest, byte)) : within;
    };
    const ends = first.ends && rest.ends;
    return this.#rule(`${first.id},${rest.id}`, ends, derive, { pair: [first, rest] });
  }

  /** @param {number} low @param {number} high */
  #bytes(low, high) {
    /** @param {number} byte */
    const derive = (byte) => (byte >= low && byte <= high ? this.empty : this.none);
    return this.#rule(`${low}-${high}`, false, derive);
  }

  /** A range is split until each byte of its UTF-8 has a range of its own. @param {number} low @param {number} high @returns {Rule} */
  #encoded(low, high) {
    if (low > high) return this.none;
    const cuts = [0x3f, 0xfff, 0x3ffff].flatMap((tail) => {
      if (high < 0x80 || (low | tail) >= high) return [];
      return low & tail ? [low | tail] : (high & tail) !== tail ? [(high & ~tail) - 1] : [];
    });
    const cut = [...EDGES, ...cuts].find((last) => low <= last && last < high);
    if (cut !== undefined)
      return this.choice(this.#encoded(low, cut), this.#encoded(cut + 1, high));
    const [from, to] = [low, high].map((code) => UTF8.encode(String.fromCodePoint(code)));
    return this.sequence(...Array.from(from, (byte, at) => this.#bytes(byte, to[at])));
  }

  /** @param {string} key @param {boolean} ends @param {Rule["derive"]} derive @param {Partial<Rule>} [parts] */
  #rule(key, ends, derive, { options, pair } = {}) {
    const rule = this.#rules.get(key) ?? { id: this.size, ends, derive, next: [], options, pair };
    this.#rules.set(key, rule);
    return rule;
  }
}
