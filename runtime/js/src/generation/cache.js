// Which tokens the KV cache holds, and how many of them the next prompt can reuse.

/** @import * as Format from "../format.js" */

export class Cached {
  /** @type {number[]} */
  tokens = [];
  #switch;
  #long = false;

  /** @param {Format.Generation["ropeSwitch"]} ropeSwitch */
  constructor(ropeSwitch) {
    this.#switch = ropeSwitch ?? { length: Infinity, rereads: false };
  }

  /** The last token is always run, since its logits are not kept. @param {number[]} prompt */
  reusable(prompt) {
    // On the other side of the switch, the keys were rotated by the other factors.
    if (prompt.length > this.#switch.length !== this.#long) return 0;
    return prompt.findIndex((token, at) => token !== this.tokens[at] || at === prompt.length - 1);
  }

  /** Keep only what the prompt reuses, and return how much that is. @param {number[]} prompt */
  begin(prompt) {
    this.tokens = prompt.slice(0, this.reusable(prompt));
    this.#long = prompt.length > this.#switch.length;
    return this.tokens.length;
  }

  /**
   * How `count` tokens after `length` divide. Each stretch begins as a new prompt does.
   * @param {number} length @param {number} count
   */
  stretches(length, count) {
    const before = this.#switch.rereads ? this.#switch.length + 1 - length : 0;
    return 0 < before && before < count ? [before, count - before] : [count];
  }
}
