// Whisper's sequential decoding: the next window starts where the last finished segment ended.

/** @import { Generator } from "../../generate.js" */
/** @import { CallOptions, Segment } from "../../pipeline.js" */
/** @import { Generation } from "../format.js" */
/** @import { Session } from "./session.js" */
/** @typedef {{start: number, end: number, tokens: number[]}} Span From one frame to another. */

import { need } from "../errors.js";
import { openingFor } from "../generation/speech.js";
import { spectrogram } from "./inputs/spectrogram.js";
import { clock } from "./subtitles.js";
import { tokenEnds, UNSPACED, wordsOf } from "./words.js";

/** Frames from one timestamp to the next, and to each of the encoder's. */
const STRIDE = 2;

/**
 * Checks a request, and gives the function that carries it out.
 * @param {Generator} generator @param {Session<{rate: number, hop: number, generation: Generation}>} session
 * @param {CallOptions} options @returns {(samples: Float32Array) => Promise<string | Segment[]>}
 */
export function dictation(generator, { task, beside }, options) {
  const { rate, hop, generation: facts } = task;
  const { timestamps, signal, onText, onProgress, onCut = warnOfCut } = options;
  const { speech, endTokens, languages, settings } = facts;
  const [{ shape }] = generator.model.inputs.filter(({ name }) => name === "source");
  const [width, memory] = [shape[2], Math.floor(generator.context / 2) - 1];
  const zero = (speech?.noTimestamps ?? facts.vocabulary) + 1;
  const tellsTime = zero < facts.vocabulary;
  const known = timestamps === undefined || ["segment", "word"].includes(timestamps);
  need(known, `timestamps must be "segment" or "word", not ${timestamps}.`);
  need(tellsTime || !timestamps, "This model has no tokens for timestamps.");
  const aligned = generator.model.outputs.find(({ name }) => name === "alignment");
  need(
    timestamps !== "word" || aligned,
    "This program cannot time words: export it again, from a checkpoint whose generation_config " +
      "has alignment_heads. Its segments do have timestamps.",
  );
  const [, heads, row] = aligned?.shape ?? [];
  let opening = openingFor(facts, options);
  let earlier = promptOf(generator, facts, options.prompt ?? "", memory);
  const textOf = (/** @type {number[]} */ ids) => generator.decode(ids.filter((id) => id < zero));

  return async (samples) => {
    const sounding = Math.floor(samples.length / hop);
    const [seconds, most] = [samples.length, width * hop].map((n) => (n / rate).toFixed(1));
    need(
      tellsTime || sounding <= width,
      `The recording lasts ${seconds} s. Past ${most} s this model needs tokens for timestamps, ` +
        "and it has none: split the recording.",
    );
    const { frames, window } = await spectrogram(samples, beside.spectrogram, hop, signal);
    const begun = Math.min(Math.ceil(samples.length / hop), frames);
    const timed = sounding > width || timestamps;
    if (timed && opening.at(-1) === speech?.noTimestamps) opening = opening.slice(0, -1);
    // transformers adds each window's prompt to max_length. The facts have the usual one in it.
    let maxLength = settings.maxLength && settings.maxLength - facts.opening.length;
    /** @type {Segment[]} */
    const segments = [];
    let text = "";
    for (let seek = 0; seek < frames; ) {
      const shown = [...(earlier.length ? [speech?.previous ?? 0, ...earlier] : []), ...opening];
      maxLength &&= maxLength + Math.min(shown.length, memory);
      /** @type {Float32Array[][]} */
      const scores = [];
      /** @param {Float32Array} data */
      const onAlignment = (data) =>
        scores.push(
          Array.from({ length: heads }, (_, at) => data.subarray(at * row, (at + 1) * row)),
        );
      const request = {
        opening: shown,
        maxLength,
        signal,
        ...(timestamps === "word" && { onAlignment }),
      };
      const source = { data: await window(seek), shape };
      /** @type {number[]} */
      const tokens = [];
      for await (const token of generator.generate(source, request)) {
        if (!endTokens.includes(token)) tokens.push(token);
        onText?.((text + textOf(tokens)).trim());
      }
      const { stop, language } = generator.outcome;
      opening = opening.map((token) => token ?? languages[language ?? ""]);
      const room = Math.min(frames - seek, width);
      const [spans, finished] = split(tokens, zero, Math.min(room, Math.max(sounding - seek, 0)));
      if (!finished && stop === "context") onCut({ start: (seek * hop) / rate });
      const ends = tokenEnds(scores, Math.floor((begun - seek) / STRIDE), speech?.smoothing ?? 1);
      const edges = [0, ...ends].map((frame) => STRIDE * frame);
      for (const span of spans) {
        const pieces =
          timestamps === "word"
            ? wordsOf(span.tokens, textOf, isSpaced(facts, opening)).map(
                ({ text, first, last }) => ({ text, start: edges[first], end: edges[last + 1] }),
              )
            : [{ ...span, text: textOf(span.tokens) }];
        for (const piece of pieces.filter(({ text }) => text.trim())) {
          const [start, end] = [piece.start, piece.end].map((at) => ((seek + at) * hop) / rate);
          segments.push({ start, end, text: piece.text.trim() });
        }
        edges.splice(0, span.tokens.length);
      }
      const kept = spans.flatMap((span) => span.tokens);
      if (speech?.conditioned && speech.previous !== null) {
        earlier = [...earlier, ...kept].slice(-memory);
      }
      text += textOf(kept);
      seek += finished || room;
      onText?.(text.trim());
      onProgress?.({ done: Math.min(seek, frames), total: frames });
    }
    return timestamps ? segments : text.trim();
  };
}

/** A translation is in English. @param {Generation} facts @param {(number | null)[]} opening */
const isSpaced = ({ languages, speech }, opening) =>
  opening.includes(speech?.tasks.translate ?? -1) ||
  !UNSPACED.some((code) => opening.includes(languages[code]));

/** @param {Generator} generator @param {Generation} facts @param {string} prompt @param {number} most */
function promptOf(generator, { speech, endTokens }, prompt, most) {
  need(typeof prompt === "string", "The prompt is a text.");
  if (!prompt.trim()) return [];
  need(Number.isInteger(speech?.previous), "This model has no token to open a prompt with.");
  const tokens = generator.encode(` ${prompt.trim()}`);
  const plain = tokens.every((token) => token < Math.min(...endTokens));
  need(plain, "The prompt holds one of the model's control tokens: give it plain text.");
  const limit = `this model takes ${most}: shorten it`;
  need(tokens.length <= most, `The prompt has ${tokens.length} tokens, and ${limit}.`);
  return tokens;
}

/**
 * A window's segments, and the frame from which it must be heard again, or else 0.
 * @param {number[]} tokens @param {number} zero The first timestamp. @param {number} frames
 * @returns {[Span[], number]}
 */
function split(tokens, zero, frames) {
  const times = tokens.map((token) => STRIDE * (token - zero));
  const ends = [...times.keys()].filter((at) => times[at - 1] >= 0 && times[at] >= 0);
  if (!ends.length) {
    const [start, end] = [Math.max(times[0] ?? 0, 0), Math.max(0, ...times)];
    return [[{ start, end: end > start ? end : Math.max(frames, start), tokens }], 0];
  }
  const closed = times[times.length - 2] < 0 && times[times.length - 1] >= 0;
  const spans = (closed ? [...ends, tokens.length] : ends).map((end, index, all) => {
    const start = all[index - 1] ?? 0;
    return {
      start: Math.max(times[start], 0),
      end: times[end - 1],
      tokens: tokens.slice(start, end),
    };
  });
  return [spans, closed ? 0 : spans[spans.length - 1].end];
}

/** @param {{start: number}} window */
function warnOfCut({ start }) {
  console.warn(`wgtorch: the text of the window at ${clock(start)} is cut off by a full context.`);
}
