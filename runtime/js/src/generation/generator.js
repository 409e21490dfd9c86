// Generates tokens and text, as Python's Generator does. generate.d.ts documents the interface.

/** @import * as Api from "../../generate.js" */
/** @import { Input, LoadOptions, Model } from "../../wgtorch.js" */
/** @import { Bundle } from "../download.js" */
/** @import { Engine } from "../engine.js" */
/** @import * as Format from "../format.js" */
/** @import { Extras } from "../load.js" */
/** @import { Text } from "./text.js" */

import { need, needRoom } from "../errors.js";
import { bundleFor, engineOf, loadWith } from "../load.js";
import { Cached } from "./cache.js";
import { needOpening, openingFor, withoutTimestamps } from "./speech.js";
import { librariesFor, loadText } from "./text.js";

/**
 * One generation. `check` throws unless it may go on, and is due after every wait.
 * @typedef {object} Turn
 * @property {Api.Outcome} outcome
 * @property {() => void} check
 * @property {ReturnType<Engine["accept"]> | null} source
 */

/** Each step feeds the next on the GPU, which so stays busy while the page reads the oldest. */
const IN_FLIGHT = 3;
/** A choice gives this if no token has a finite score. */
const NO_TOKEN = -1;
const FRACTIONAL = ["temperature", "topP", "minP", "repetitionPenalty"];

/** @type {typeof Api.loadGenerator} */
export const loadGenerator = async (source, options = {}) =>
  (await loadGeneratorWith(await bundleFor(source, options), options)).generator;

/** @param {Bundle} bundle @param {LoadOptions} options @param {Extras} [extras] */
export async function loadGeneratorWith(bundle, options, extras = {}) {
  const facts = bundle.manifest.generation;
  need(facts, "This bundle does not generate: export the model with --generate.");
  const { tokenizer } = facts;
  const { model, read } = await loadWith(bundle, options, {
    records: [facts, extras.records],
    code: Promise.all([tokenizer && librariesFor(tokenizer), extras.code]),
  });
  try {
    const text = tokenizer && (await loadText(tokenizer, read(tokenizer.definition)));
    options.signal?.throwIfAborted();
    return { model, read, generator: new Generator(model, facts, text) };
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
  #cached;
  #longestPrompt;

  /** @param {Model} model @param {Format.Generation} facts @param {Text | null} text */
  constructor(model, facts, text) {
    this.#engine = engineOf(model);
    this.#facts = facts;
    this.#text = text;
    this.#cached = new Cached(facts.ropeSwitch);
    this.model = model;
    this.context = facts.context;
    this.settings = Object.freeze(facts.settings);
    this.languages = Object.keys(facts.languages);
    this.endTokens = Object.freeze([...facts.endTokens]);
    this.hasTokenizer = !!text;
    this.hasChatTemplate = !!facts.tokenizer?.chatTemplate;
    const source = model.inputs.find(({ name }) => name === "source");
    /** @type {Api.Generator["encoder"]} */
    this.encoder = source ? (source.dtype.includes("int") ? "ids" : "features") : null;
    this.#longestPrompt = source
      ? (this.#engine.plan.inputs[2].maxLength ?? source.length)
      : facts.context;
  }

  /** @type {Api.Generator["generate"]} */
  generate(prompt, { seed, language, task, opening, signal, ...changes } = {}) {
    const { context, vocabulary } = this.#facts;
    const settings = changed({ ...this.settings, temperature: 0 }, changes);
    const seeding = halvesOf(seed ?? Math.floor(Math.random() * 2 ** 48));
    const first = this.#opening({ opening, language, task });
    const given = this.#encoded(prompt);
    const source = this.encoder ? this.#source(given) : null;
    const tokens = source ? first : idsOf(given, vocabulary);
    needRoom(
      tokens.length < context,
      `The prompt has ${tokens.length} tokens, which leaves no room in a context of ${context}. ` +
        "Shorten it, or export the model with a larger context.",
    );
    settings.maxNewTokens ??= mostNewTokens(settings, tokens.length, context);
    if (this.#engine.user !== this.outcome || source) this.#cached.tokens = [];
    const outcome = newOutcome(tokens.length);
    this.#engine.claim(outcome);
    this.outcome = outcome;
    const check = () => {
      signal?.throwIfAborted();
      need(this.#engine.user === outcome, "This generation was ended by a later use of the model.");
    };
    return this.#steps({ outcome, check, source }, tokens, settings, seeding);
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
    const [, start, port, choice] = this.model.inputs;
    const ids = this.encoder === "ids" && idsOf(prompt);
    const [count, most] = [ids ? ids.length : 0, this.#longestPrompt];
    const takes = `this model's encoder takes ${most}: shorten or split it.`;
    needRoom(count <= most, `The prompt has ${count} tokens, and ${takes}`);
    /** @type {Input} */
    let source = ids ? { data: ids, shape: [1, ids.length] } : prompt;
    if (!ids && prompt?.shape?.length === port.shape.length - 1) {
      source = { data: prompt.data ?? prompt, shape: [1, ...prompt.shape] };
    }
    const first = { data: [0], shape: [1, 1] };
    const place = { data: [], shape: [1, start.shape[1]] };
    return this.#engine.accept([first, place, source, new Float32Array(choice.length)]);
  }

  /**
   * The outcome has its `stop` by the time that the last token is yielded.
   * @param {Turn} turn @param {number[]} prompt @param {Api.Settings} settings
   * @param {Record<string, number>} seeding
   */
  async *#steps(turn, prompt, settings, seeding) {
    const { outcome, source } = turn;
    const { context, endTokens, forcedFirst, forcedLast, languagesOnly } = this.#facts;
    const [began, engine, { length }] = [performance.now(), this.#engine, prompt];
    const wanted = settings.maxNewTokens ?? context;
    turn.check();
    if (wanted === 0) {
      outcome.stop = "length";
      return;
    }
    if (source) {
      await engine.submit((encoder) => {
        source.upload(encoder);
        engine.dispatch(encoder, source.fit, 0, engine.plan.held);
      }, []);
    }
    const open = prompt.indexOf(NO_TOKEN);
    if (open >= 0) {
      const detected = this.#chosen(turn, [prompt[open - 1]], { banned: languagesOnly }, 1);
      for await (const language of detected) prompt[open] = language;
      outcome.language = this.languages.find(
        (code) => this.#facts.languages[code] === prompt[open],
      );
    }

    const forced = length === 1 && forcedFirst !== null ? [forcedFirst] : [];
    const longEnough = settings.minNewTokens ? length + settings.minNewTokens : settings.minLength;
    const choice = { ...settings, ...seeding, longEnough, first: length + forced.length };
    const count = Math.min(wanted, context - length);
    outcome.reused = this.#cached.reusable(prompt);
    const chosen = this.#chosen(turn, [...prompt, ...forced], choice, count - forced.length);
    while (!outcome.stop) {
      let token = forced.pop() ?? /** @type {number} */ ((await chosen.next()).value);
      const made = ++outcome.newTokens;
      if (made === wanted && forcedLast !== null) [token, outcome.stop] = [forcedLast, "length"];
      else if (endTokens.includes(token)) outcome.stop = "end";
      else if (made === count) outcome.stop = made === wanted ? "length" : "context";
      outcome.seconds = (performance.now() - began) / 1000;
      if (made === 1) outcome.firstTokenSeconds = outcome.seconds;
      const taken = outcome.seconds - outcome.firstTokenSeconds;
      outcome.tokensPerSecond = taken && (made - 1) / taken;
      yield token;
    }
  }

  /**
   * The `count` tokens that follow a prompt.
   * @param {Turn} turn @param {number[]} prompt @param {Record<string, unknown>} choice
   * @param {number} count
   */
  async *#chosen(turn, prompt, choice, count) {
    const known = [...prompt];
    for (const stretch of this.#cached.stretches(prompt.length, count)) {
      for await (const token of this.#stretch(turn, [...known], choice, stretch)) {
        known.push(token);
        yield token;
      }
    }
  }

  /**
   * @param {Turn} turn @param {number[]} prompt @param {Record<string, unknown>} choice
   * @param {number} count
   */
  async *#stretch(turn, prompt, choice, count) {
    const { plan, variant } = this.#engine;
    const chunk = plan.inputs[0].maxLength ?? 1;
    // A software adapter gains nothing by running ahead, and would finish what is abandoned.
    const room = variant.software ? 1 : IN_FLIGHT;
    turn.check();
    let past = this.#cached.begin(prompt);
    // A token counts as cached only once its step is known to have ended well.
    const cached = this.#cached.tokens;
    if (this.#facts.ropeSwitch) this.#write(2, Int32Array.of(prompt.length));
    const fields = Object.entries(this.#facts.choice).map(([name, idle]) => choice[name] ?? idle);
    this.#write(plan.inputs.length - 1, Float32Array.from(fields));
    const [known, end] = [[...prompt], prompt.length + count - 1];
    /** @type {{result: Promise<ArrayBuffer[]>, past: number}[]} */
    const pending = [];
    for (;;) {
      turn.check();
      // Running ahead waits for the first token, which it would delay.
      const ahead = past < prompt.length || known.length > prompt.length;
      if (pending.length < room && past < end && ahead) {
        const piece = prompt.slice(past, past + chunk);
        const result = this.#start(turn, past, piece);
        // Steps that are abandoned may fail unheard.
        result.catch(() => {});
        past += piece.length || 1;
        pending.push({ result, past });
        continue;
      }
      const oldest = pending.shift();
      if (!oldest) return;
      const [token] = new Int32Array((await oldest.result)[0]);
      turn.check();
      while (cached.length < oldest.past) cached.push(known[cached.length]);
      if (cached.length < prompt.length) continue;
      need(
        token !== NO_TOKEN,
        "No token can follow: the logits are NaN or infinite, or every token is banned. " +
          "If this is an fp16 program, `wgtorch verify` finds the overflow.",
      );
      known.push(token);
      yield token;
    }
  }

  /**
   * Start a step on a piece of the prompt, or else on the token that the last step chose.
   * @param {Turn} turn @param {number} past @param {number[]} piece
   */
  #start({ source }, past, piece) {
    const engine = this.#engine;
    const { inputs, outputs, held } = engine.plan;
    const [result, fed] = [outputs, inputs].map(([{ buffer }]) => engine.buffers[buffer]);
    const fit = engine.fit([[1, piece.length || 1], [past + 1, 0], source?.fit.inputs[2].shape]);
    /** @param {GPUCommandEncoder} encoder */
    const record = (encoder) => {
      if (piece.length) this.#write(0, Int32Array.from(piece));
      engine.dispatch(encoder, fit, held);
      encoder.copyBufferToBuffer(result, 0, fed, 0, 4);
    };
    return engine.submit(record, [[outputs[0].buffer, 0, 4]]);
  }

  /** @param {number} input @param {AllowSharedBufferSource} data */
  #write(input, data) {
    const { plan, buffers } = this.#engine;
    this.model.device.queue.writeBuffer(buffers[plan.inputs[input].buffer], 0, data);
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
    const [share, whole] = [name.endsWith("P"), !FRACTIONAL.includes(name)];
    const kind = whole ? Number.isInteger(value) : Number.isFinite(value);
    const span = `a ${whole ? "whole " : ""}number${share ? " from 0 to 1" : ", 0 or more"}`;
    const got = typeof value === "string" ? `"${value}"` : value;
    need(kind && value >= 0 && (value <= 1 || !share), `${name} must be ${span}, not ${got}.`);
    need(value || name !== "repetitionPenalty", `${name} must be above 0: 1 is none.`);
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
