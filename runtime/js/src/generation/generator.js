// Generates tokens and text, as Python's Generator does. generate.d.ts documents the interface.

/** @import * as Api from "../../generate.js" */
/** @import { Input, Model } from "../../wgtorch.js" */
/** @import { Bundle } from "../download.js" */
/** @import * as Format from "../format.js" */
/** @import { Extras } from "../load.js" */
/** @import { Tools } from "./calls.js" */
/** @import { Grammars } from "./constraints.js" */
/** @import { Pictures } from "./pictures.js" */
/** @import { Text } from "./text.js" */
/** @typedef {ReturnType<Pictures["prompt"]>["encoded"]} Encoding */

import { imported, need, needRoom } from "../errors.js";
import { bundleFor, engineOf, loadWith } from "../load.js";
import { parametersOf, schemaWithCalls } from "./calls.js";
import { Decoder, roomFor } from "./decoding.js";
import { Reader, Reply } from "./reply.js";
import { offered, requestOf, Steering } from "./request.js";
import { NO_TOKEN } from "./scheduler.js";
import { needOneOf, needOpening, openingFor } from "./speech.js";
import { librariesFor, loadText } from "./text.js";

/** A prompt's last tokens, which show whether it has opened or closed the reasoning. */
const TAIL = 32;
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
  const seeing = facts.vision && imported(import("./pictures.js"));
  const { model, ...loaded } = await loadWith(bundle, options, {
    ...extras,
    adjust: (engine) => engine.plan.inputs[0].name === "tokens" && room.adjust(engine),
    records: [facts, extras.records],
    code: Promise.all([tokenizer && librariesFor(tokenizer), seeing, extras.code]),
  });
  try {
    const text = tokenizer && (await loadText(tokenizer, loaded.read));
    const [library, { vision }] = [await seeing, facts];
    const pictures = library && vision && new library.Pictures(model.programs.vision, vision);
    options.signal?.throwIfAborted();
    return { ...loaded, model, generator: new Generator(model, facts, text, room, pictures) };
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
  /** @type {Promise<Grammars> | undefined} */
  #grammars;
  #longestPrompt;
  #pictures;

  /**
   * @param {Model} model @param {Format.Generation} facts @param {Text | null} text
   * @param {ReturnType<typeof roomFor>} room @param {Pictures} [pictures]
   */
  constructor(model, facts, text, room, pictures) {
    this.#pictures = pictures;
    this.readsPictures = Boolean(pictures);
    this.#engine = engineOf(pictures ? model.programs.text : model);
    this.#facts = facts;
    this.#text = text;
    this.#decoder = new Decoder(this.#engine, facts, room);
    this.model = model;
    this.context = room.context;
    this.batch = room.batch;
    this.settings = Object.freeze({ ...ONE_BEAM, ...facts.settings });
    this.languages = Object.keys({ ...facts.languages, ...facts.tokenizer?.languages });
    this.endTokens = Object.freeze([...facts.endTokens]);
    this.hasTokenizer = !!text;
    this.hasChatTemplate = !!facts.tokenizer?.chatTemplate;
    const source = model.inputs.find(({ name }) => name === "source");
    /** @type {Api.Generator["encoder"]} */
    this.encoder = source ? (source.dtype.includes("int") ? "ids" : "features") : null;
    this.#longestPrompt = source
      ? (this.#engine.plan.inputs[this.model.inputs.indexOf(source)].maxLength ?? source.length)
      : room.context;
  }

  /** @type {Api.Generator["generate"]} */
  generate(prompt, options = {}) {
    return this.#reply(prompt, options, false);
  }

  /** @type {Api.Generator["complete"]} */
  complete(prompt, options = {}) {
    return this.#reply(prompt, options, true);
  }

  /** @type {Api.Generator["chat"]} */
  chat(messages, { tools, toolChoice, variables, ...options } = {}) {
    const [text, listed] = [this.#needText(), tools ?? variables?.tools ?? null];
    const chat = offered(parametersOf(listed), toolChoice);
    const given = { ...variables, tools: toolChoice === "none" ? null : listed };
    /** @param {Record<string, unknown>} inputs @returns {{ids: number[], encoded?: Encoding}} */
    const written = (inputs) =>
      this.#pictures?.prompt(text, messages, inputs, this.#longestPrompt) ?? {
        ids: text.encodeChat(messages, inputs, this.#longestPrompt),
      };
    const { ids, encoded } = written(given);
    if (!Object.values(this.#facts.extents ?? {}).some(({ snapshots }) => snapshots)) {
      return this.#reply(ids, options, true, { ...chat, encoded });
    }
    // The next turn may rewrite the opening of this reply, and a recurrent state cannot go back.
    const turns = written({ ...given, add_generation_prompt: false }).ids;
    const parting = ids.findIndex((token, at) => token !== turns[at] || at >= ids.length - 2);
    return this.#reply(ids, options, true, { ...chat, encoded, checkpoint: parting });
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

  /**
   * A bad request ends no reply, so every check comes first.
   * @param {Api.Prompt} prompt @param {Api.Options} options @param {boolean} givesText
   * @param {{tools: Tools, required: boolean, checkpoint?: number, encoded?: Encoding}} [chat] @returns {Reply<any>}
   */
  #reply(prompt, options, givesText, chat) {
    const facts = this.#facts;
    const { request, rest } = requestOf(options, facts.vocabulary);
    const { seed, language, sourceLanguage, task, opening, signal, ...changes } = rest;
    const { tokens, source, target } = this.#prepared(prompt, rest);
    const tools = chat?.tools ?? new Map();
    const constrained = Boolean(chat?.required || request.schema) || request.regex !== null;
    if (constrained && tools.size) {
      need(request.regex === null, "Give tools or a regex, not both.");
      request.schema = schemaWithCalls(chat?.required ? null : request.schema, tools);
    }
    // These could ban the only token that the grammar allows.
    const free = constrained && { minNewTokens: 0, minLength: 0, noRepeatNgramSize: 0 };
    const settings = changed({ ...this.settings, temperature: 0, ...free }, changes);
    const stated = settings.maxNewTokens;
    /** @param {number} length Of the prompt. */
    const fit = (length) => {
      needRoom(
        length < this.context,
        `The prompt has ${length} tokens, which leaves no room in a context of ${this.context}. ` +
          "Shorten it, or load the model with a larger context.",
      );
      settings.maxNewTokens = stated ?? mostNewTokens(settings, length, this.context);
    };
    fit(tokens.length);
    const seeding = halvesOf(seed ?? Math.floor(Math.random() * 2 ** 48));
    const usual = (!constrained && facts.tokenizer?.stopStrings) || [];
    const stops = chat?.required ? [] : (request.stops ?? usual);
    const aligns = this.model.outputs.some(({ name }) => name === "alignment");
    need(aligns || !request.onAlignment, "This model aligns nothing.");
    const steering = new Steering(request);
    Object.assign(steering, { forcedFirst: target, checkpoint: chat?.checkpoint });
    need(
      steering.isIdle || "masked" in facts.choice,
      "This bundle is too old for schemas, biases, log-probabilities, and presence or frequency " +
        "penalties: bundle its program again.",
    );

    const text = givesText || constrained || stops.length ? this.#needText() : this.#text;
    let reader = null;
    if (text) {
      const after = chat || source ? [] : tokens.slice(-TAIL);
      // Only a chat has its markers taken out, but for those that would be left out unseen.
      const markers = new Set(chat ? text.addedTokens.keys() : text.specialTokens.values());
      const tail = text.spelled(tokens.slice(-TAIL));
      const format = { tokens: markers, prompt: tail, chat: Boolean(chat), tools, constrained };
      /** An end token, or a timestamp. @param {number} token */
      const isSilent = (token) =>
        facts.endTokens.includes(token) || token > (facts.speech?.noTimestamps ?? token);
      reader = new Reader(text, format, stops, after, isSilent);
      const { schema, regex } = request;
      /** @param {Grammars} grammars */
      const masks = (grammars) => grammars.masks(schema, regex, format, after.length > 0);
      if (constrained) steering.follow(this.#loadGrammars(text).then(masks));
    }
    const outcome = newOutcome(tokens.length);
    const asked = { outcome, prompt: tokens, source, settings, seeding, signal, steering };
    /** @param {number[]} real */
    const begin = (real) => {
      const current = this.batch > 1 || this.outcome === outcome;
      need(current, "This generation was ended by a later use of the model.");
      outcome.promptTokens = real.length;
      if (steering.checkpoint) steering.checkpoint += real.length - tokens.length;
      return this.#decoder.steps({ ...asked, prompt: real });
    };
    const steps = chat?.encoded
      ? awaited(chat.encoded(fit, signal).then(begin))
      : this.#decoder.steps(asked);
    this.outcome = outcome;
    /** @param {number[]} pair @returns {Api.Logprob} */
    const scored = ([token, logprob]) => {
      return { token, text: text?.spelled([token]) ?? null, logprob, top: [] };
    };
    /** @param {number} at */
    const logprob = (at) => {
      const [own, ...top] = steering.scores[at].map(scored);
      return { ...own, top };
    };
    const reading = { reader, givesText, logprob: request.logprobs === null ? null : logprob };
    return new Reply(steps, outcome, reading);
  }

  /**
   * What the decoder reads, the encoder's input, and the token of a language to write in.
   * @param {Api.Prompt} prompt @param {Api.Options} options
   */
  #prepared(prompt, { opening, language, sourceLanguage, task }) {
    const known = this.#facts.tokenizer?.languages ?? {};
    const codes = Object.keys(known);
    needOneOf("sourceLanguage", sourceLanguage, codes);
    if (codes.length) needOneOf("language", language, codes);
    let given = this.#encoded(prompt);
    if (sourceLanguage) {
      const [ids, marks] = [idsOf(given), Object.values(known)];
      const at = marks.includes(ids[0]) ? 0 : ids.length - 1;
      need(marks.includes(ids[at]), "These ids have no source language's token to replace.");
      given = ids.with(at, known[sourceLanguage]);
    }
    const target = codes.length && language ? known[language] : null;
    need(target === null || !opening, "An opening has its own language and task.");
    const first = this.#opening({ opening, language: codes.length ? undefined : language, task });
    const source = this.encoder ? this.#source(given) : null;
    const tokens = source ? first : idsOf(given, this.#facts.vocabulary);
    return { tokens, source, target };
  }

  /** Only a page that uses a grammar downloads any of its code. @param {Text} text */
  #loadGrammars(text) {
    const { vocabulary, endTokens } = this.#facts;
    this.#grammars ??= imported(import("./constraints.js"))
      .then(({ Grammars }) => new Grammars(text, vocabulary, endTokens))
      .catch((error) => {
        this.#grammars = undefined;
        throw error;
      });
    return this.#grammars;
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
    const [port] = this.model.inputs.filter(({ name }) => name === "source");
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

/**
 * The steps of a reply that begins once its pictures are encoded.
 * @param {Promise<AsyncGenerator<number, void>>} coming @returns {any}
 */
function awaited(coming) {
  coming.catch(() => {}); // The loop hears of it.
  const leave = () => void coming.then((steps) => steps.return()).catch(() => {});
  return { next: async () => (await coming).next(), return: leave };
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
