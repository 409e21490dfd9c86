// Generates tokens and text, as Python's Generator does. generate.d.ts documents the interface.

/** @import * as Api from "../../generate.js" */
/** @import { Input, Model } from "../../wgtorch.js" */
/** @import { Bundle } from "../download.js" */
/** @import * as Format from "../format.js" */
/** @import { Extras } from "../load.js" */
/** @import { Text } from "./text.js" */

import { need, needRoom } from "../errors.js";
import { bundleFor, engineOf, loadWith } from "../load.js";
import { Decoder, roomFor } from "./decoding.js";
import { NO_TOKEN } from "./scheduler.js";
import { needOpening, openingFor, withoutTimestamps } from "./speech.js";
import { librariesFor, loadText } from "./text.js";

const FRACTIONAL = ["temperature", "topP", "minP", "repetitionPenalty"];
/** Older bundles do not have these settings. */
const ONE_BEAM = { numBeams: 1, lengthPenalty: 1, earlyStopping: false };

/** @type {typeof Api.loadGenerator} */
export const loadGenerator = async (source, options = {}) =>
  (await loadGeneratorWith(await bundleFor(source, options), options)).generator;

/** @param {Bundle} bundle @param {Api.GeneratorOptions} options @param {Extras} [extras] */
export async function loadGeneratorWith(bundle, options, extras = {}) {
  const facts = bundle.manifest.generation;
  need(facts, "This bundle does not generate: export the model with --generate.");
  const { tokenizer } = facts;
  const room = roomFor(facts, options);
  const { model, read } = await loadWith(bundle, options, {
    adjust: room.adjust,
    records: [facts, extras.records],
    code: Promise.all([tokenizer && librariesFor(tokenizer), extras.code]),
  });
  try {
    const text = tokenizer && (await loadText(tokenizer, read(tokenizer.definition)));
    options.signal?.throwIfAborted();
    return { model, read, generator: new Generator(model, facts, text, room) };
  } catch (error) {
    model.destroy();
    throw error;
  }
}

/** @implements {Api.Generator} */
class Generator {
  outcome = newOutcome(0);
  #engine;
  #facts;
  #text;
  #decoder;
  #longestPrompt;

  /**
   * @param {Model} model @param {Format.Generation} facts @param {Text | null} text
   * @param {ReturnType<typeof roomFor>} room
   */
  constructor(model, facts, text, room) {
    this.#engine = engineOf(model);
    this.#facts = facts;
    this.#text = text;
    this.#decoder = new Decoder(this.#engine, facts, room);
    this.model = model;
    this.context = room.context;
    this.batch = room.batch;
    this.settings = Object.freeze({ ...ONE_BEAM, ...facts.settings });
    this.languages = Object.keys(facts.languages);
    this.endTokens = Object.freeze([...facts.endTokens]);
    this.hasTokenizer = !!text;
    this.hasChatTemplate = !!facts.tokenizer?.chatTemplate;
    const source = model.inputs.find(({ name }) => name === "source");
    /** @type {Api.Generator["encoder"]} */
    this.encoder = source ? (source.dtype.includes("int") ? "ids" : "features") : null;
    this.#longestPrompt = source
      ? (this.#engine.plan.inputs[2].maxLength ?? source.length)
      : room.context;
  }

  /** @type {Api.Generator["generate"]} */
  generate(prompt, { seed, language, task, opening, signal, ...changes } = {}) {
    const [{ context }, { vocabulary }] = [this, this.#facts];
    const settings = changed({ ...this.settings, temperature: 0 }, changes);
    const seeding = halvesOf(seed ?? Math.floor(Math.random() * 2 ** 48));
    const first = this.#opening({ opening, language, task });
    const given = this.#encoded(prompt);
    const source = this.encoder ? this.#source(given) : null;
    const tokens = source ? first : idsOf(given, vocabulary);
    needRoom(
      tokens.length < context,
      `The prompt has ${tokens.length} tokens, which leaves no room in a context of ${context}. ` +
        "Shorten it, or load the model with a larger context.",
    );
    settings.maxNewTokens ??= mostNewTokens(settings, tokens.length, context);
    const outcome = newOutcome(tokens.length);
    const steps = this.#decoder.steps({
      outcome,
      prompt: tokens,
      source,
      settings,
      seeding,
      signal,
    });
    this.outcome = outcome;
    return steps;
  }

  /** @type {Api.Generator["complete"]} */
  complete(prompt, options) {
    const text = this.#needText();
    const given = this.#encoded(prompt);
    const tokens = withoutTimestamps(this.generate(given, options), this.#facts);
    return text.stream(tokens, this.#facts.endTokens, this.encoder ? [] : idsOf(given));
  }

  /** @type {Api.Generator["chat"]} */
  chat(messages, { tools, variables, ...options } = {}) {
    const text = this.#needText();
    const given = { ...variables, ...(tools && { tools }) };
    const prompt = text.encodeChat(messages, given, this.#longestPrompt);
    return text.stream(this.generate(prompt, options), this.#facts.endTokens, []);
  }

  /** @type {Api.Generator["encode"]} */
  encode(text) {
    return this.#needText().encode(text, false);
  }

  /** @type {Api.Generator["decode"]} */
  decode(ids) {
    return this.#needText().decode(ids);
  }

  destroy() {
    this.model.destroy();
  }

  #needText() {
    need(this.#text, "This bundle has no tokenizer: give token ids, or export with one.");
    return this.#text;
  }

  /** @param {Api.Prompt} prompt */
  #encoded(prompt) {
    if (typeof prompt !== "string") return prompt;
    need(
      this.encoder !== "features",
      "This model takes a recording's features or an array, not a text.",
    );
    return this.#needText().encode(prompt, true, this.#longestPrompt);
  }

  /** @param {Api.Options} options */
  #opening({ opening, language, task }) {
    const usual = openingFor(this.#facts, { language, task });
    if (opening) needOpening(this.#facts, opening, language || task);
    return (opening ?? usual).map((token) => token ?? NO_TOKEN);
  }

  /** The encoder's input, checked. @param {any} prompt */
  #source(prompt) {
    const port = this.model.inputs[2];
    const ids = this.encoder === "ids" && idsOf(prompt);
    const [count, most] = [ids ? ids.length : 0, this.#longestPrompt];
    const takes = `this model's encoder takes ${most}: shorten or split it.`;
    needRoom(count <= most, `The prompt has ${count} tokens, and ${takes}`);
    /** @type {Input} */
    let source = ids ? { data: ids, shape: [1, ids.length] } : prompt;
    if (!ids && prompt?.shape?.length === port.shape.length - 1) {
      source = { data: prompt.data ?? prompt, shape: [1, ...prompt.shape] };
    }
    const inputs = this.model.inputs.map(({ name, shape, length }) =>
      name === "source" ? source : { data: Array(length).fill(0), shape },
    );
    return this.#engine.accept(inputs);
  }
}

/** @param {number} promptTokens @returns {Api.Outcome} */
function newOutcome(promptTokens) {
  const times = { firstTokenSeconds: 0, seconds: 0, tokensPerSecond: 0 };
  return { promptTokens, reused: 0, newTokens: 0, ...times, stop: null };
}

/** @param {Api.Settings} settings @param {object} changes @returns {Api.Settings} */
function changed(settings, changes) {
  const names = Object.keys(settings);
  const given = Object.entries(changes).filter(([, value]) => (value ?? null) !== null);
  for (const [name, value] of given) {
    need(names.includes(name), `There is no setting "${name}": there are ${names.join(", ")}.`);
    if (name === "earlyStopping" || name === "lengthPenalty") {
      const stops = name === "earlyStopping";
      const sound = stops ? [true, false, "never"].includes(value) : Number.isFinite(value);
      need(
        sound,
        `${name} must be ${stops ? 'true, false or "never"' : "a number"}, not ${value}.`,
      );
      continue;
    }
    const [share, whole] = [name.endsWith("P"), !FRACTIONAL.includes(name)];
    const kind = whole ? Number.isInteger(value) : Number.isFinite(value);
    const span = `a ${whole ? "whole " : ""}number${share ? " from 0 to 1" : ", 0 or more"}`;
    const got = typeof value === "string" ? `"${value}"` : value;
    need(kind && value >= 0 && (value <= 1 || !share), `${name} must be ${span}, not ${got}.`);
    const positive = name === "repetitionPenalty" || name === "numBeams";
    need(value || !positive, `${name} must be above 0: 1 is none.`);
  }
  const chosen = Object.fromEntries(given);
  // It takes the other's place, even when it is 0.
  return { ...settings, ...("minNewTokens" in chosen && { minLength: 0 }), ...chosen };
}

/** What `maxLength` leaves. @param {Api.Settings} settings @param {number} length @param {number} context */
function mostNewTokens({ maxLength }, length, context) {
  const most = maxLength ?? context;
  if (most >= context) return null;
  const full = `which leaves no room in a maxLength of ${most}: give maxNewTokens.`;
  need(length < most, `The prompt has ${length} tokens, ${full}`);
  return most - length;
}

/** A float holds 24 bits exactly. @param {number | bigint} seed */
function halvesOf(seed) {
  const whole = typeof seed === "bigint" || Number.isInteger(seed);
  need(whole, `The seed must be a whole number, not ${seed}.`);
  const bits = Number(BigInt.asUintN(48, BigInt(seed)));
  return { seedLow: bits % 2 ** 24, seedHigh: Math.floor(bits / 2 ** 24) };
}

/** @param {any} prompt @returns {number[]} */
function idsOf(prompt, vocabulary = Infinity) {
  const { data = prompt, shape = [] } = prompt ?? {};
  const ids = Array.from(data ?? [], (id) => (typeof id === "bigint" ? Number(id) : id));
  const listed = Array.isArray(data) || ArrayBuffer.isView(data);
  const row = listed && ids.every(Number.isInteger) && (shape.at(-1) ?? ids.length) === ids.length;
  need(row, "The prompt must be a text, or one row of token ids.");
  need(ids.length, "The prompt is empty.");
  const stray = ids.find((id) => id < 0 || id >= vocabulary);
  const count = vocabulary < Infinity ? `: there are ${vocabulary}` : "";
  need(stray === undefined, `There is no token ${stray}${count}.`);
  return ids;
}
