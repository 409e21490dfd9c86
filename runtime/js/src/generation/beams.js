// Beam search, by the rules of transformers' generate. It is the twin of beams.py.

/** @import { Settings } from "../../generate.js" */
/** @import * as Format from "../format.js" */
/** @typedef {{score: number, text: number[]}} Beam */

import { need } from "../errors.js";
import { NO_CHOICE } from "./scheduler.js";

/** The length from which a text may end. @param {Settings} settings @param {number} prompt */
export const longEnough = ({ minNewTokens, minLength }, prompt) =>
  minNewTokens ? prompt + minNewTokens : minLength;

/**
 * The best text of up to `count` tokens after the prompt.
 * @param {(texts: number[][]) => Promise<ArrayLike<number>[]>} logitsAfter @param {number[]} prompt
 * @param {number} count @param {Settings} settings @param {Format.Generation} facts
 * @param {number | null} forcedLast
 */
export async function search(logitsAfter, prompt, count, settings, facts, forcedLast) {
  const { numBeams: width, lengthPenalty, earlyStopping } = settings;
  /** @type {Beam[][]} */
  let [beams, finished] = [[{ score: 0, text: prompt }], []];
  for (let made = 1; made <= count && beams.length; made++) {
    const first = prompt.length + made === 2 ? facts.forcedFirst : null;
    const forced = (made === count ? forcedLast : null) ?? first;
    let best = beams.map((beam) => ({ beam, score: beam.score, token: forced ?? 0 }));
    if (forced === null) {
      const rows = await logitsAfter(beams.map(({ text }) => text));
      const most = Math.max(2, 1 + facts.endTokens.length) * width;
      best = [];
      for (const [number, beam] of beams.entries()) {
        const scores = logChances(rows[number], beam.text, prompt.length, settings, facts);
        for (let token = 0; token < scores.length; token++) {
          const score = Math.fround(beam.score + scores[token]);
          if (!(score > (best[most - 1]?.score ?? -Infinity))) continue;
          const place = best.findLastIndex((other) => other.score >= score) + 1;
          best = best.toSpliced(place, 0, { beam, score, token }).slice(0, most);
        }
      }
    }
    beams = [];
    for (const [rank, { beam, score, token }] of best.entries()) {
      const text = [...beam.text, token];
      if (!facts.endTokens.includes(token) && made < count) beams.push({ score, text });
      else if (rank < width) finished.push({ score: score / made ** lengthPenalty, text });
    }
    beams = beams.slice(0, width);
    finished = finished.sort((a, b) => b.score - a.score).slice(0, width);
    const longest = earlyStopping === "never" && lengthPenalty > 0 ? count : made;
    const hope = (beams[0]?.score ?? -Infinity) / longest ** lengthPenalty;
    const worst = finished[width - 1];
    if (worst && (earlyStopping === true || hope <= worst.score)) break;
  }
  need(finished.length, NO_CHOICE);
  return finished[0].text.slice(prompt.length);
}

/**
 * The sampler's rules, which here apply after the softmax.
 * @param {ArrayLike<number>} logits @param {number[]} tokens @param {number} prompt
 * @param {Settings} settings @param {Format.Generation} facts
 */
function logChances(logits, tokens, prompt, settings, facts) {
  const text = tokens.map(Number); // A picture's tokens count by their ids.
  const [scores, n, { length }] = [normalised(logits), settings.noRepeatNgramSize, text];
  for (const token of new Set(text)) scores[token] *= settings.repetitionPenalty;
  const tail = text.slice(length - n + 1);
  const repeats = text.filter(
    (_, at) => n && at >= n - 1 && tail.every((id, i) => id === text[at - n + 1 + i]),
  );
  const first = prompt + Number(prompt === 1 && facts.forcedFirst !== null);
  const early = length < longEnough(settings, prompt) ? facts.endTokens : [];
  const opening = length === first ? facts.suppressedFirst : [];
  for (const token of [repeats, facts.suppressed ?? [], early, opening ?? []].flat()) {
    scores[token] = -Infinity;
  }
  return facts.renormalises ? normalised(scores) : scores;
}

/** @param {ArrayLike<number>} logits */
function normalised(logits) {
  const scores = Float32Array.from(logits);
  const peak = scores.reduce((a, b) => Math.max(a, b));
  const shift = peak + Math.log(scores.reduce((sum, score) => sum + Math.exp(score - peak), 0));
  return scores.map((score) => score - shift);
}
