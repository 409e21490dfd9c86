// What the GPU remembers of one sequence, and how much of it the next prompt can reuse.
// wgtorch/tasks/generation/cache.py explains it.

/** @import * as Format from "../format.js" */

/**
 * @typedef {object} Memory
 * @property {number} chunk
 * @property {{length: number, rereads: boolean}} ropeSwitch
 * @property {number} ring The shortest, or Infinity.
 * @property {number} snapshots Of each recurrent state, or 0.
 */

/** @typedef {Record<"slot" | "past" | "count" | "source" | "target", number>} Row */

/** @param {Format.Generation} facts @param {number} chunk @returns {Memory} */
export function memoryOf({ extents = {}, ropeSwitch }, chunk) {
  const kinds = Object.values(extents);
  return {
    chunk,
    ropeSwitch: ropeSwitch ?? { length: Infinity, rereads: false },
    ring: Math.min(...kinds.map(({ ring }) => ring || Infinity)),
    snapshots: Math.max(0, ...kinds.map(({ snapshots }) => snapshots)),
  };
}

/**
 * Give a plan's state room for so many sequences. No shader holds those lengths.
 * @param {Format.Plan} plan @param {Format.Generation} facts
 * @param {{context: number, slots: number, shrinks: boolean}} wanted
 * @returns {number} The bytes of the largest.
 */
export function resize(plan, { extents = {} }, { context, slots, shrinks }) {
  /** @type {Map<number, number>} */
  const sizes = new Map();
  for (const { name, buffer, entryBytes } of plan.state ?? []) {
    if (!extents[name]) continue;
    const { ring, snapshots } = extents[name];
    const bytes = slots * (snapshots || Math.min(context, ring || context)) * entryBytes;
    const size = Math.max(Math.ceil(bytes / 16) * 16, shrinks ? 0 : plan.buffers[buffer].size);
    sizes.set(buffer, size);
    plan.buffers[buffer].size = size;
  }
  for (const { dispatches } of plan.sizing?.tiers ?? []) {
    for (const binding of dispatches.flatMap(({ bindings }) => bindings)) {
      binding[2] = sizes.get(binding[0]) ?? binding[2];
    }
  }
  return Math.max(0, ...sizes.values());
}

export class Slot {
  /** Those whose steps have ended well. @type {number[]} */
  tokens = [];
  /** It also counts steps in flight. */
  past = 0;
  long = false;
  #number;
  #memory;
  #written = 0;
  /** How many tokens each has read. @type {Map<number, number>} */
  #snapshots = new Map();
  /** The same, once the steps in flight have ended. @type {Map<number, number>} */
  #due = new Map();
  /** @type {number | undefined} */
  #latest;

  /** @param {number} number @param {Memory} memory */
  constructor(number, memory) {
    this.#number = number;
    this.#memory = memory;
  }

  /** The last token is always run, since its logits are not kept. @param {number[]} prompt */
  reusable(prompt) {
    const { ropeSwitch, snapshots, ring, chunk } = this.#memory;
    // On the other side of the switch, the keys were rotated by the other factors.
    if (prompt.length > ropeSwitch.length !== this.long) return 0;
    const same = prompt.findIndex((id, at) => id !== this.tokens[at] || at === prompt.length - 1);
    const kept = [...this.#snapshots.values()].filter((length) => length <= same);
    const count = snapshots ? Math.max(0, ...kept) : same;
    return ring < this.#written && this.#written - count > chunk ? 0 : count;
  }

  /** Keep only what the prompt reuses, and return how much that is. @param {number[]} prompt */
  begin(prompt) {
    const count = this.reusable(prompt);
    this.#snapshots = new Map([...this.#snapshots].filter(([, length]) => length <= count));
    this.#latest = [...this.#snapshots].find(([, length]) => length === count)?.[0];
    this.tokens = prompt.slice(0, count);
    this.past = count;
    this.long = prompt.length > this.#memory.ropeSwitch.length;
    if (!count) this.#written = 0;
    return count;
  }

  /** Whether the next token crosses a RoPE switch at which the model starts again. */
  get mustReread() {
    const { length, rereads } = this.#memory.ropeSwitch;
    return rereads && !this.long && this.past >= length;
  }

  /**
   * The row that reads the next `count` tokens. It keeps a `checkpoint` if it ends there.
   * @param {number} count @param {number} checkpoint @returns {Row}
   */
  take(count, checkpoint) {
    const row = { slot: this.#number, past: this.past, count, source: -1, target: -1 };
    const { snapshots } = this.#memory;
    this.past += count;
    this.#written = Math.max(this.#written, this.past);
    if (snapshots) {
      const [first, last, latest] = [this.#number * snapshots, snapshots - 1, this.#latest];
      const turn = latest === undefined || latest === last ? 0 : (latest + 1) % last;
      this.#latest = this.past === checkpoint ? last : turn;
      this.#snapshots.delete(this.#latest);
      this.#due.set(this.#latest, this.past);
      [row.source, row.target] = [latest === undefined ? -1 : first + latest, first + this.#latest];
    }
    return row;
  }

  /** A row of this text has ended well. @param {Row} row @param {number[]} text */
  confirm({ past, count, target }, text) {
    const { snapshots } = this.#memory;
    if (past + count > text.length) return;
    while (this.tokens.length < past + count) this.tokens.push(text[this.tokens.length]);
    // A later step may be overwriting its snapshot, and may never be confirmed.
    const intact = snapshots && this.#due.get(target % snapshots) === past + count;
    if (intact) this.#snapshots.set(target % snapshots, past + count);
  }
}
