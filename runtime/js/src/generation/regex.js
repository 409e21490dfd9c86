// A regular expression as a grammar. The browser's own engine says what each class holds.

/** @import { Grammar, Range, Rule } from "./grammar.js" */

import { need } from "../errors.js";

const PART =
  /\((?:\?(?::|P?<\w+>))?|\[(?:\\.|[^\]\\])*\]|\\(?:[pPu]\{[^}]*\}|u\w{4}|x\w\w|.)|(?:[*+?]|\{\d+(?:,\d*)?\})\??|./gsu;
const COUNTS = /^(?:([*+?])|\{(\d+)(,?)(\d*)\})/;
/** @type {string[] | undefined} */
let everyCharacter;
/** @type {Map<string, Range[]>} */
const classes = new Map();

/**
 * @param {Grammar} grammar @param {string} source It must match a whole text.
 * @param {(ranges: Range[]) => Rule} [written] How one character is written.
 */
export function fromRegex(grammar, source, written = (ranges) => grammar.characters(ranges)) {
  const flags = /^\(\?([is]+)\)/.exec(source);
  const parts = source.slice(flags?.[0].length).match(PART) ?? [];
  let at = 0;
  const isOver = () => at === parts.length || parts[at] === "|" || parts[at] === ")";

  /** @param {boolean} outermost @returns {Rule} */
  function alternatives(outermost) {
    const options = [];
    do {
      const items = [];
      if (outermost && parts[at] === "^") at++;
      while (!isOver()) {
        const part = parts[at++];
        if (!(part === "$" && outermost && isOver())) items.push(repeated(atom(part)));
      }
      options.push(grammar.sequence(...items));
    } while (parts[at] === "|" && ++at);
    return grammar.choice(...options);
  }

  /** @param {string} part */
  function atom(part) {
    const looks = part === "(" && parts[at]?.startsWith("?");
    need(!looks && !/^(\\[bBkAZz1-9]|[$^])/.test(part), `${part} looks around or refers back`);
    if (!part.startsWith("(")) return written(rangesOf(part, flags?.[1] ?? ""));
    const inner = alternatives(false);
    need(parts[at++] === ")", "a group is not closed");
    return inner;
  }

  /** @param {Rule} rule */
  function repeated(rule) {
    const [found, sign, least, comma, most] = COUNTS.exec(parts[at] ?? "") ?? [];
    if (!found) return rule;
    at++;
    if (sign) return grammar.repeat(rule, sign === "+" ? 1 : 0, sign === "?" ? 1 : Infinity);
    return grammar.repeat(rule, Number(least), Number(comma ? most || Infinity : least));
  }

  const rule = alternatives(true);
  need(at === parts.length, "a group is not opened");
  return rule;
}

/** @param {string} part One character, or a class of them. @param {string} flags @returns {Range[]} */
function rangesOf(part, flags) {
  const code = (/** @type {string} */ text) => Number(text.codePointAt(0));
  const [, literal] = /^\\([^a-zA-Z\d])$/su.exec(part) ?? /^([^.*+?[\\])$/su.exec(part) ?? [];
  if (literal && !flags.includes("i")) return [[code(literal), code(literal)]];
  // Other dialects let any punctuation be escaped.
  const plain = (literal ? `\\u{${code(literal).toString(16)}}` : part).replace(
    /\\(.)/gsu,
    (all, c) => (/[a-zA-Z\d]/.test(c) ? all : `\\u{${code(c).toString(16)}}`),
  );
  const pattern = new RegExp(`(?:${plain}){1,4096}`, `gu${flags}`);
  everyCharacter ??= [charactersIn(0, 0xd7ff), charactersIn(0xe000, 0x10ffff)];
  const known = classes.get(String(pattern));
  if (known) return known;
  /** @type {Range[]} */
  const ranges = [];
  for (const run of everyCharacter.flatMap((text) => text.match(pattern) ?? [])) {
    const [low, high] = [code(run), code([...run.slice(-2)].at(-1) ?? "")];
    const last = ranges.at(-1);
    if (last?.[1] === low - 1) last[1] = high;
    else ranges.push([low, high]);
  }
  classes.set(String(pattern), ranges);
  return ranges;
}

/** @param {number} low @param {number} high Their count is a multiple of 1,024. */
function charactersIn(low, high) {
  const block = (/** @type {number} */ start) =>
    String.fromCodePoint(...Array.from({ length: 1024 }, (_, n) => start + n));
  return Array.from({ length: (high + 1 - low) / 1024 }, (_, n) => block(low + 1024 * n)).join("");
}
