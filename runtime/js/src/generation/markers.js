// Splits a reply into its answer, its reasoning and its tool calls.
// wgtorch/tasks/generation/markers.py says which models write which markers.

/** @import { Piece } from "../../generate.js" */
/** @import { Tools } from "./calls.js" */

/**
 * @typedef {object} Format What a reply may hold.
 * @property {Set<string>} tokens The texts of the tokens that may be markers.
 * @property {string} prompt How the prompt ends.
 * @property {boolean} chat Whether reasoning may also open the reply in ordinary tokens.
 * @property {Tools} tools
 * @property {boolean} constrained Such an answer has no markers, and is a call if there are tools.
 */

import { callsIn, isInsideAString } from "./calls.js";
import { unfinished } from "./detokenising.js";

/** @type {Record<string, string>} */
export const REASONING = {
  "<think>": "</think>",
  "[THINK]": "[/THINK]",
  "<|channel>thought": "<channel|>",
  "<seed:think>": "</seed:think>",
  "<|START_THINKING|>": "<|END_THINKING|>",
};
/** The end of the reply closes a call too. @type {Record<string, string>} */
const CALLS = {
  "<tool_call>": "</tool_call>",
  "<|tool_call|>": "<|/tool_call|>",
  "<|tool_call_start|>": "<|tool_call_end|>",
  "<|tool_call>": "<tool_call|>",
  "<start_function_call>": "<end_function_call>",
  "```tool_code": "```",
  "<|python_tag|>": "<|eom_id|>",
  "[TOOL_CALLS]": "[TOOL_CALLS]",
};
export const [START, CHANNEL, MESSAGE, END] = ["start", "channel", "message", "end"].map(
  (name) => `<|${name}|>`,
);
const HARMONY_ENDS = [END, "<|call|>", "<|return|>"];
const FUNCTION = "<function=";
const BARE_CALL = /^\s*(\{|\[|<function=)/;

/** @param {Format} format */
const isHarmony = ({ tokens }) => tokens.has(CHANNEL) && tokens.has(MESSAGE);

/** @param {Format} format */
export const inHeader = (format) =>
  isHarmony(format) && format.prompt.endsWith(`${START}assistant`);

/** The marker with which the prompt has opened the reasoning. @param {Format} format */
export const opened = ({ chat, tokens, prompt }) =>
  Object.keys(REASONING).find(
    (each) => (chat || tokens.has(REASONING[each])) && prompt.trimEnd().endsWith(each),
  );

export class Splitter {
  #format;
  #own;
  /** @type {Piece[]} */
  #pieces = [];
  #kind = "text";
  #opener = "";
  /** @type {string[]} */
  #closers = [];
  #held = "";
  #space = "";
  #body = "";
  #name = "";
  #answered = false;
  #trims = false;
  #reasoned = false;
  #called = false;

  /** @param {Format} format */
  constructor(format) {
    this.#format = format;
    this.#own = Object.keys(REASONING).filter((each) => format.tokens.has(REASONING[each]));
    const opener = inHeader(format) ? CHANNEL : opened(format);
    if (opener) this.#open(opener);
  }

  /** Whether a special token means something where it stands. @param {string} special */
  heeds(special) {
    const within = this.#kind === "header" || (this.#kind === "call" && this.#isMarked);
    return within || this.#markers().some((each) => each.startsWith(special));
  }

  /** @param {string} text */
  push(text, last = false) {
    this.#held += text;
    for (let marker = this.#firstMarker(); marker; marker = this.#firstMarker()) {
      const before = this.#held.indexOf(marker);
      const taken = this.#take(before || marker.length);
      // What comes before it may change which markers count.
      if (before) this.#add(taken);
      else if (this.#kind === "text") this.#open(marker);
      else this.#close(marker);
    }
    const held = last ? 0 : unfinished(this.#held, this.#markers());
    this.#add(this.#take(this.#held.length - held));
    if (last && this.#kind === "call") this.#close("");
    else if (last && this.#kind === "text" && !this.#called) this.#give("text", this.#space);
    return this.#pieces.splice(0);
  }

  get #isMarked() {
    return Boolean(this.#opener || this.#name);
  }

  /** @param {number} length */
  #take(length) {
    const taken = this.#held.slice(0, length);
    this.#held = this.#held.slice(length);
    return taken;
  }

  /** @param {"text" | "reasoning"} kind @param {string} value */
  #give(kind, value) {
    if (value) this.#pieces.push({ kind, value });
  }

  /** @param {string} kind @param {string[]} closers */
  #enter(kind, opener = "", ...closers) {
    [this.#kind, this.#opener, this.#closers, this.#body] = [kind, opener, closers, ""];
  }

  #markers() {
    const { chat, constrained, tools } = this.#format;
    if (this.#closers.length) return this.#closers;
    const begun = this.#answered || this.#kind === "call";
    if (constrained && begun) return [];
    const [anew, calls] = [chat && !begun && !constrained, tools.size && !constrained];
    return [
      ...(anew ? Object.keys(REASONING) : this.#own),
      ...this.#own.map((each) => REASONING[each]),
      ...(isHarmony(this.#format) ? [START, CHANNEL, ...HARMONY_ENDS] : []),
      ...(calls ? [...Object.keys(CALLS), ...(begun ? [] : [FUNCTION])] : []),
    ];
  }

  #firstMarker() {
    const present = this.#markers().filter((each) => this.#held.includes(each));
    return present.sort((a, b) => this.#held.indexOf(a) - this.#held.indexOf(b)).at(0);
  }

  /** @param {string} marker */
  #open(marker) {
    if (marker in REASONING) this.#enter("reasoning", marker, REASONING[marker]);
    else if (marker in CALLS) this.#enter("call", marker, CALLS[marker]);
    else if (marker === START || marker === CHANNEL) this.#enter("header", marker, MESSAGE);
    else if (marker === FUNCTION) this.#add(marker);
    this.#trims ||= !this.#answered;
  }

  /** @param {string} marker */
  #close(marker) {
    const [kind, opener, body, name] = [this.#kind, this.#opener, this.#body, this.#name];
    const marked = this.#isMarked;
    if (kind === "call" && marker && isInsideAString(body)) {
      this.#body += marker;
      return;
    }
    this.#enter("text");
    this.#name = "";
    if (kind === "header") {
      this.#name = /to=(?:functions\.)?([\w.-]+)/.exec(body)?.[1] ?? "";
      if (this.#name) this.#enter("call", "", ...HARMONY_ENDS);
      else if (body.includes("analysis")) this.#enter("reasoning", "", END);
    } else if (kind === "call") {
      const again = marker && (marker === opener || !marked);
      const calls = callsIn(name + body, this.#format.tools, marked);
      if (calls.length) {
        for (const value of calls) this.#pieces.push({ kind: "call", value });
        [this.#space, this.#trims, this.#called] = ["", true, true];
      } else {
        // What cannot be read as a call is not lost.
        this.#answered = true;
        this.#add(opener + body + (again || name ? "" : marker));
      }
      if (again) this.#open(marker);
    }
  }

  /** Spaces beside a marker belong to the format, so they wait until it is known. @param {string} given */
  #add(given) {
    const { chat, constrained, tools } = this.#format;
    if (this.#kind === "reasoning") {
      const text = this.#reasoned ? this.#body + given : given.trimStart();
      this.#reasoned ||= Boolean(text);
      this.#body = text.slice(text.trimEnd().length);
      this.#give("reasoning", text.trimEnd());
    } else if (this.#kind !== "text") {
      this.#body += given;
    } else if (tools.size && !this.#answered && BARE_CALL.test(given)) {
      this.#enter("call"); // It may prove to be an answer, so any marker of one ends it.
      this.#body = this.#trims && !constrained ? given.trimStart() : given;
    } else if (given) {
      const trims = this.#trims && !this.#answered && !constrained;
      const text = trims ? given.trimStart() : this.#space + given;
      const waits = tools.size || (chat && !this.#answered && !text.trim());
      const ready = waits && !constrained ? text.trimEnd() : text;
      this.#space = text.slice(ready.length);
      this.#answered ||= Boolean(ready);
      this.#give("text", ready);
    }
  }
}
