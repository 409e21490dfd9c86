// Starting a view's work, and stopping it.

import { button, element, onToggle, sendOnEnter } from "./dom.js";
import { whenFree } from "./page.js";

/** Work that ends sooner never shows its Stop. */
const BRIEF_MS = 250;

/** A Stop button, which is there while work is under way. */
export class Stop {
  #turn = new AbortController();
  #node = Object.assign(element("button", {}, "Stop"), { id: "stop", hidden: true });
  #beside;

  /** @param {HTMLElement} [beside] The button that it follows. Without one it is never shown. */
  constructor(beside) {
    this.#beside = beside;
    beside?.after(this.#node);
    onToggle(this.#node, () => this.press());
    addEventListener("failure", () => this.press());
  }

  press() {
    this.#turn.abort();
  }

  /** Whether the work came to its end. @param {(signal: AbortSignal) => unknown} work */
  async during(work) {
    this.#turn = new AbortController();
    const { signal } = this.#turn;
    const timer = setTimeout(() => this.#node.removeAttribute("hidden"), BRIEF_MS);
    try {
      await work(signal);
      return true;
    } catch (error) {
      if (!signal.aborted || error !== signal.reason) throw error;
      return false;
    } finally {
      clearTimeout(timer);
      if (document.activeElement === this.#node) this.#beside?.focus();
      this.#node.hidden = true;
    }
  }
}

/**
 * The button under a text, and Enter in these fields. A press during the work runs it next.
 * @param {HTMLElement[]} fields @param {(signal: AbortSignal) => unknown} work
 * @param {() => void} onStopped @returns The work, for a caller whose turn it is.
 */
export function offerRun(fields, work, onStopped) {
  const stop = new Stop(button("read"));
  const refresh = async () => (await stop.during(work)) || onStopped();
  const run = whenFree(refresh);
  onToggle(button("read"), run);
  for (const field of fields) sendOnEnter(field, run);
  return refresh;
}
