// A model on a device, and the tokens of each reply. It is the twin of decoding.py.

/** @import * as Api from "../../generate.js" */
/** @import { Engine } from "../engine.js" */
/** @import * as Format from "../format.js" */
/** @import { Steering } from "./request.js" */
/** @import { Source } from "./scheduler.js" */

/**
 * @typedef {object} Request
 * @property {Api.Outcome} outcome It has its `stop` by the time that the last token is yielded.
 * @property {number[]} prompt
 * @property {Source | null} source
 * @property {Api.Settings} settings
 * @property {Record<string, number>} seeding
 * @property {AbortSignal} [signal]
 * @property {Steering} steering
 */

/** `check` throws unless it may go on. @typedef {{start: (job: Job) => Job, check: () => void}} Turn */

import { need } from "../errors.js";
import { longEnough, search } from "./beams.js";
import { resize } from "./cache.js";
import { Job, NO_TOKEN, Scheduler } from "./scheduler.js";

/** The context and the batch, checked, and what gives a plan room for them. @param {Format.Generation} facts @param {Api.GeneratorOptions} options */
export function roomFor(facts, { context = facts.context, batch = 1 }) {
  for (const [name, number, least] of /** @type {const} */ ([
    ["context", context, 2],
    ["batch", batch, 1],
  ])) {
    const sound = Number.isInteger(number) && number >= least;
    need(sound, `options.${name} must be a whole number from ${least} up, not ${number}.`);
  }
  const limit = facts.limit ?? facts.context;
  need(context <= limit, `The model has positions for a context of ${limit}, not ${context}.`);
  const slots = facts.packed ? Math.max(batch, facts.settings.numBeams) : 1;
  /** @param {Engine} engine */
  const adjust = ({ plan, variant, gpu }) => {
    // References hold the state as it was bundled.
    const bytes = resize(plan, facts, { context, slots, shrinks: !variant.checks });
    const { maxStorageBufferBindingSize, maxBufferSize } = gpu.device.limits;
    const most = Math.min(maxStorageBufferBindingSize, maxBufferSize, 2 ** 31 - 16);
    const problem = `One layer's state takes ${bytes} bytes, and this device binds at most ${most}`;
    need(bytes <= most, `${problem}: choose a smaller context or batch.`, "unsupported");
  };
  return { context, batch, slots, adjust };
}

/** With a batch of 1 a new reply ends the last, and otherwise it waits for a slot. */
export class Decoder {
  #engine;
  #facts;
  #room;
  /** @type {Scheduler | undefined} */
  #scheduler;
  /** @type {Request | undefined} */
  #latest;

  /** @param {Engine} engine @param {Format.Generation} facts @param {ReturnType<typeof roomFor>} room */
  constructor(engine, facts, room) {
    this.#engine = engine;
    this.#facts = facts;
    this.#room = room;
  }

  /** A reply's tokens. It advances with the others from now on. @param {Request} request */
  steps(request) {
    const [engine, { context, batch, slots }] = [this.#engine, this.#room];
    if (request.settings.numBeams > 1) this.#needBeams(request);
    // Any other use of the model leaves nothing that can be trusted.
    const kept = engine.user === this.#scheduler ? this.#scheduler : undefined;
    const scheduler = kept ?? new Scheduler(engine, this.#facts, context, slots);
    engine.claim(scheduler);
    [this.#scheduler, this.#latest] = [scheduler, request];
    if (batch === 1) scheduler.endAll();
    /** @type {Job[]} */
    let jobs = [];
    const close = () => {
      request.signal?.removeEventListener("abort", close);
      for (const job of jobs) job.closed = true;
    };
    request.signal?.addEventListener("abort", close);
    /** @type {Turn} */
    const turn = {
      start(job) {
        turn.check();
        jobs = [...jobs.filter((other) => !other.isDone), job];
        return scheduler.submit(job);
      },
      check: () => {
        request.signal?.throwIfAborted();
        engine.gpu.closed.signal.throwIfAborted();
        const current = engine.user === scheduler && (batch > 1 || this.#latest === request);
        need(current, "This generation was ended by a later use of the model.");
      },
    };
    const { prompt, settings, steering } = request;
    const waits = prompt.includes(NO_TOKEN) || settings.numBeams > 1 || steering.ready;
    const early = waits || request.signal?.aborted ? undefined : turn.start(this.#job(request));
    const tokens = this.#tokens(turn, request, early, close);
    // A generator that has not begun would skip its `finally`.
    const leave = tokens.return.bind(tokens);
    tokens.return = (value) => {
      close();
      return leave(value);
    };
    return tokens;
  }

  /** @param {Request} request */
  #needBeams({ settings, prompt, steering }) {
    const timed = (this.#facts.speech?.noTimestamps ?? prompt.at(-1)) !== prompt.at(-1);
    const readable = this.#engine.plan.outputs.some(({ name }) => name === "logits");
    need(readable, "This bundle is too old for beam search: bundle its program again.");
    need(!settings.temperature, "Beam search does not sample: give numBeams: 1.");
    need(!timed, "Beam search does not follow timestamps' rules: give numBeams: 1.");
    const steered = "schema, regex, logitBias, logprobs, or presence or frequency penalty";
    need(steering.isIdle, `Beam search takes no ${steered}: give numBeams: 1.`);
  }

  /** @param {Request} request */
  #factsFor({ steering }) {
    return { ...this.#facts, forcedFirst: steering.forcedFirst ?? this.#facts.forcedFirst };
  }

  /** @param {Request} request */
  #count({ settings, prompt }) {
    const { context } = this.#room;
    const wanted = settings.maxNewTokens ?? context;
    return { wanted, count: Math.min(wanted, context - prompt.length) };
  }

  /** @param {Request} request */
  #job(request) {
    const { prompt, settings, seeding, source, steering } = request;
    const { forcedFirst, endTokens: ends } = this.#factsFor(request);
    const forced = prompt.length === 1 && forcedFirst !== null ? [forcedFirst] : [];
    const tokens = [...prompt, ...forced];
    const lengths = { longEnough: longEnough(settings, prompt.length), first: tokens.length };
    const count = this.#count(request).count - forced.length;
    return new Job(
      tokens,
      count,
      { ...settings, ...seeding, ...lengths, ...steering.choice },
      { ends, source, ...steering.options },
    );
  }

  /** @param {Turn} turn @param {Request} request @param {Job | undefined} job @param {() => void} close */
  async *#tokens(turn, request, job, close) {
    const { outcome, prompt, settings, steering } = request;
    const { wanted, count } = this.#count(request);
    const [began, facts] = [performance.now(), this.#factsFor(request)];
    const fills = settings.maxNewTokens === null && settings.maxLength === this.#room.context;
    const last = count === wanted || fills ? facts.forcedLast : null;
    try {
      if (steering.ready) await steering.ready;
      turn.check();
      if (!wanted) outcome.stop = "length";
      else if (prompt.includes(NO_TOKEN)) await this.#detect(turn, request);
      if (wanted && settings.numBeams > 1) {
        /** @param {number[][]} texts */
        const logits = (texts) => this.#logits(turn, request, began, texts);
        const found = await search(logits, prompt, count, settings, facts, last);
        job = new Job([...prompt, ...found], 0, {});
      }
      job ??= turn.start(this.#job(request));
      while (!outcome.stop) {
        let token = await this.#token(turn, job, prompt.length + outcome.newTokens);
        const made = ++outcome.newTokens;
        if (made === count && last !== null) [token, outcome.stop] = [last, "length"];
        else if (facts.endTokens.includes(token)) outcome.stop = "end";
        else if (made === count) outcome.stop = made === wanted ? "length" : "context";
        if (settings.numBeams <= 1) outcome.reused = Math.min(job.reused, prompt.length - 1);
        outcome.seconds = (performance.now() - began) / 1000;
        if (made === 1) outcome.firstTokenSeconds ||= outcome.seconds;
        const taken = outcome.seconds - outcome.firstTokenSeconds;
        outcome.tokensPerSecond = taken && (made - 1) / taken;
        const at = prompt.length + made - 1 - job.length;
        steering.score(token, token === job.tokens[job.length + at] && job.results[at]);
        yield token;
      }
    } finally {
      close();
    }
  }

  /** Fill in the language of an opening. @param {Turn} turn @param {Request} request */
  async #detect(turn, { prompt, source, outcome }) {
    const { languages, languagesOnly: banned } = this.#facts;
    const at = prompt.indexOf(NO_TOKEN);
    const job = turn.start(new Job([prompt[at - 1]], 1, { banned }, { source }));
    prompt[at] = await this.#token(turn, job, 1);
    outcome.language = Object.keys(languages).find((code) => languages[code] === prompt[at]);
  }

  /** @param {Turn} turn @param {Request} request @param {number} began @param {number[][]} texts */
  async #logits(turn, { prompt, source, outcome }, began, texts) {
    // Beams part anywhere after the prompt.
    const options = { source, reads: ["logits"], checkpoint: prompt.length - 1 };
    const jobs = texts.map((text) => turn.start(new Job([...text], 1, {}, options)));
    for (const job of jobs) await this.#token(turn, job, job.length);
    if (!outcome.firstTokenSeconds) {
      outcome.seconds = outcome.firstTokenSeconds = (performance.now() - began) / 1000;
      outcome.reused = Math.min(jobs[0].reused, prompt.length - 1);
    }
    return jobs.map(({ results }) => results[0].logits);
  }

  /** Wait for a job to have one there. @param {Turn} turn @param {Job} job @param {number} position */
  async #token(turn, job, position) {
    for (turn.check(); position >= job.tokens.length; turn.check()) {
      if (job.error) throw job.error;
      need(!job.closed, "This generation was closed.");
      await this.#scheduler?.advance(job);
    }
    return job.tokens[position];
  }
}
