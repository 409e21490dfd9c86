// Continuous batching: which tokens of which sequences each step reads, with several in flight.
// It is the twin of wgtorch/tasks/generation/scheduler.py.

/** @import { Engine } from "../engine.js" */
/** @import * as Format from "../format.js" */
/** @import { Row } from "./cache.js" */
/** @typedef {ReturnType<Engine["accept"]>} Source An encoder's input, checked. */
/** @typedef {Record<string, Float32Array | Int32Array>} Arrays */
/** @typedef {{rows: [Job, Row][], names: string[], results: Promise<ArrayBuffer[]>}} Step */

import { WgtorchError } from "../errors.js";
import { memoryOf, Slot } from "./cache.js";
import { pictured, readable, shiftsOf } from "./features.js";

/** Each step feeds the next on the GPU, which so stays busy while the page reads the oldest. */
const IN_FLIGHT = 3;
/** A choice gives this if no token has a finite score. */
export const NO_TOKEN = -1;
export const NO_CHOICE =
  "No token can follow: the logits are NaN or infinite, or every token is banned. " +
  "If this is an fp16 program, `wgtorch verify` finds the overflow.";

/** Up to `count` tokens to choose after a prompt. They are added to `tokens`. */
export class Job {
  /** @type {readonly number[]} */
  ends = [];
  /** @type {Source | null} */
  source = null;
  /** The outputs of which `results` has this sequence's row, for each token. @type {string[]} */
  reads = [];
  /** @type {Arrays[]} */
  results = [];
  /** Its row of other inputs, for the next choice. Only the sampler waits for them. @type {((job: Job) => Arrays) | null} */
  inputs = null;
  reused = 0;
  /** @type {unknown} */
  error = null;
  closed = false;
  /** It shared a step that failed, and now has its own, to find whose fault that was. */
  alone = false;
  /** @type {number[][] | undefined} */
  #shifts;

  /**
   * @param {number[]} tokens @param {number} count @param {Record<string, unknown>} choice
   * @param {Partial<Pick<Job, "ends" | "source" | "reads" | "inputs" | "checkpoint">>} [options]
   */
  constructor(tokens, count, choice, options) {
    this.tokens = tokens;
    this.length = tokens.length;
    this.count = count;
    this.choice = choice;
    /** A recurrent model keeps its state at so many tokens, for a later prompt to start from. */
    this.checkpoint = tokens.length - 2;
    Object.assign(this, options);
  }

  /** What M-RoPE adds to a position. @param {number} position */
  shiftsAt(position) {
    this.#shifts ??= shiftsOf(this.tokens.slice(0, this.length));
    return this.#shifts[Math.min(position, this.length)];
  }

  get made() {
    return this.tokens.length - this.length;
  }

  get isDone() {
    const ended = this.made > 0 && this.ends.includes(this.tokens[this.tokens.length - 1]);
    return ended || this.made >= this.count || this.closed || this.error !== null;
  }
}

export class Scheduler {
  #engine;
  #facts;
  #context;
  #memory;
  #slots;
  #mostRows;
  /** The one that has been idle longest comes first. */
  #free;
  /** @type {Job[]} */
  #waiting = [];
  /** @type {Map<Job, Slot>} */
  #running = new Map();
  /** @type {Step[]} */
  #pending = [];
  /** Ends a step that has begun, whose sampler waits for inputs that follow from a token. @type {(() => void) | null} */
  #paused = null;
  /** @type {Source | null} */
  #source = null;
  /** @type {Promise<void> | null} */
  #advancing = null;
  /** What the inputs and the sizes hold. From one token to the next, most stay the same. @type {Map<string, unknown>} */
  #written = new Map();
  /** @type {Format.Fit | undefined} */
  #fit;

  /** @param {Engine} engine @param {Format.Generation} facts @param {number} context @param {number} slots */
  constructor(engine, facts, context, slots) {
    const { inputs, outputs } = engine.plan;
    this.#engine = engine;
    this.#facts = facts;
    this.#context = context;
    this.#memory = memoryOf(facts, inputs[0].maxLength ?? 1);
    this.#slots = slots;
    this.#mostRows = outputs[0].maxLength ?? 1;
    this.#free = Array.from({ length: slots }, (_, number) => new Slot(number, this.#memory));
    // A software adapter gains nothing by running ahead, and would finish what is abandoned.
    this.inFlight = engine.variant.software ? 1 : IN_FLIGHT;
  }

  /** @param {Job} job */
  submit(job) {
    this.#waiting.push(job);
    return job;
  }

  endAll() {
    for (const job of [...this.#waiting, ...this.#running.keys()]) job.closed = true;
  }

  /** Start what steps there is room for, and finish the oldest. Other jobs share them. @param {Job} wanted */
  advance(wanted) {
    this.#advancing ??= this.#advance(wanted).finally(() => {
      this.#advancing = null;
    });
    return this.#advancing;
  }

  /** @param {Job} wanted */
  async #advance(wanted) {
    try {
      if (!this.#pending.length && this.#engine.user === this) this.#paused?.();
      if (!this.#pending.length) await this.#admit();
      while (!this.#paused && this.#pending.length < this.inFlight && this.#engine.user === this) {
        const counts = this.#nextStep(wanted);
        if (!counts.length) break;
        this.#start(counts);
      }
      if (this.#pending.length && !(await this.#finish())) this.#recover();
    } catch (error) {
      this.#recover();
      throw error;
    }
  }

  /** Go back to what is known to have ended well. */
  #recover() {
    [this.#pending, this.#paused] = [[], null];
    this.#written.clear();
    for (const [job, slot] of this.#running) slot.begin(job.tokens);
  }

  async #admit() {
    for (const [job, slot] of this.#running) {
      if (job.isDone && this.#running.delete(job)) this.#free.push(slot);
    }
    this.#waiting = this.#waiting.filter((job) => !job.isDone);
    for (;;) {
      const jobs = this.#admissible().slice(0, this.#free.length);
      if (!jobs.length) return;
      const { job, slot } = jobs
        .flatMap((job) => this.#free.map((slot) => ({ job, slot, worth: worth(job, slot) })))
        .reduce((best, each) => (each.worth > best.worth ? each : best));
      this.#waiting = this.#waiting.filter((other) => other !== job);
      this.#free = this.#free.filter((other) => other !== slot);
      this.#running.set(job, slot);
      if (job.source && job.source !== this.#source) await this.#encode(job, job.source);
      job.reused = slot.begin(job.tokens);
    }
  }

  /** Jobs that run together have one source, as the beams of a search do. */
  #admissible() {
    const source = this.#running.size ? this.#source : this.#waiting[0]?.source;
    return this.#waiting.filter((job) => job.source === source);
  }

  /**
   * No other job is running, and what the slots hold followed from the last source.
   * @param {Job} job @param {Source} source
   */
  async #encode(job, source) {
    const engine = this.#engine;
    this.#source = null;
    for (const slot of [...this.#free, ...this.#running.values()]) slot.tokens = [];
    this.#written.clear();
    try {
      await engine.submit((encoder) => {
        source.upload(encoder);
        return engine.paced(encoder, source.fit, { end: engine.plan.held });
      }, []);
      this.#source = source;
    } catch (error) {
      job.error = error;
    }
  }

  /**
   * How many tokens of each job it reads. None, if it must wait for the steps in flight.
   * @param {Job} wanted @returns {[Job, Slot, number][]}
   */
  #nextStep(wanted) {
    const last = this.#pending.at(-1);
    const going = [...this.#running].filter(([job]) => !job.isDone);
    if (last && going.length < this.#slots && this.#admissible().length) return [];
    let ready = going.filter(([job, slot]) => slot.past < job.length + job.count - 1);
    for (const [job, slot] of ready.filter(([, slot]) => slot.mustReread)) {
      if (last) return [];
      slot.begin(job.tokens);
    }
    if (!ready.length) return [];
    const lead = ready.find(([job]) => job === wanted) ?? ready[0];
    /** @param {[Job, Slot]} other */
    const shares = ([job, slot]) =>
      !job.alone && !lead[0].alone && this.#isLong(slot) === this.#isLong(lead[1]);
    const chosen = [lead, ...ready.filter((other) => other !== lead && shares(other))];
    ready = ready.filter((each) => chosen.slice(0, this.#mostRows).includes(each));
    const unread = ready.map(([job, slot]) => job.tokens.length - slot.past);
    if (Math.min(...unread) <= 0) {
      // The next token is still on the GPU, where the last step left one for each of its rows.
      // Running ahead waits for a first token, which it would delay.
      const fed = ready.every(([job], at) => job === last?.rows[at]?.[0] && unread[at] <= 0);
      const free = ready.every(([job]) => job.made);
      const same = fed && free && ready.length === last?.rows.length;
      return same ? ready.map(([job, slot]) => [job, slot, 1]) : [];
    }
    let room = this.#memory.chunk - ready.length;
    return ready.flatMap(([job, slot], at) => {
      const before = this.#memory.snapshots ? job.checkpoint - slot.past : 0;
      const most = Math.min(unread[at], before > 0 ? before : Infinity, room + 1);
      const count = readable(job.tokens, slot.past, most);
      if (!count) return [];
      room -= count - 1;
      return [/** @type {[Job, Slot, number]} */ ([job, slot, count])];
    });
  }

  /** @param {Slot} slot */
  #isLong(slot) {
    return slot.long || slot.past >= this.#memory.ropeSwitch.length;
  }

  /** @param {[Job, Slot, number][]} counts */
  #start(counts) {
    const engine = this.#engine;
    const { plan, buffers } = engine;
    const total = this.#isLong(counts[0][1]) ? this.#memory.ropeSwitch.length + 1 : 1;
    /** @type {[Job, Row][]} */
    const rows = counts.map(([job, slot, count]) => [job, slot.take(count, job.checkpoint)]);
    const arrays = { ...this.#inputs(rows), total: Int32Array.of(total) };
    const length = counts.reduce((sum, [, , count]) => sum + count, 0);
    const { fit, fresh } = this.#fitFor(length, rows.length, rows[0][1].past);
    const ports = fit.outputs.filter(
      ({ name }, at) => !at || rows.some(([job]) => job.reads.includes(name)),
    );
    const keys = Math.max(...rows.map(([, { past, count }]) => past + count));
    const waits = rows.some(([job, { past }]) => job.inputs && past >= job.tokens.length);
    const split = waits ? engine.firstReader(fit, ["biases", "mask"]) : plan.held;
    /** @param {Promise<unknown>} [begun] */
    const end = (begun) => {
      this.#paused = null;
      /** @param {GPUCommandEncoder} first */
      const record = (first) => {
        this.#write({ ...(!waits && arrays), ...ownInputs(rows) });
        const encoder = engine.paced(first, fit, { start: split, fresh: fresh && !waits, keys });
        const [result, fed] = [ports[0], plan.inputs[0]].map(({ buffer }) => buffers[buffer]);
        encoder.copyBufferToBuffer(result, 0, fed, 0, 4 * rows.length);
        return encoder;
      };
      const ended = engine.submit(
        record,
        ports.map(({ buffer, length }) => [buffer, 0, 4 * length]),
        { repeats: !fresh },
      );
      const results = begun ? Promise.all([ended, begun]).then(([outputs]) => outputs) : ended;
      // Steps that are abandoned may fail unheard.
      results.catch(() => {});
      this.#pending.push({ rows, names: ports.map(({ name }) => name), results });
    };
    if (!waits) return end();
    const begun = engine.submit((encoder) => {
      this.#write(arrays);
      return engine.paced(encoder, fit, { start: plan.held, end: split, fresh, keys });
    }, []);
    begun.catch(() => {});
    this.#paused = () => end(begun);
  }

  /** wgtorch/program/steps.py describes them. @param {[Job, Row][]} rows @returns {Arrays} */
  #inputs(rows) {
    /** @type {number[][]} */
    const [places, table, tokens, settings, shifts] = [[], [], [], [], []];
    for (const [job, { slot, past, count, source, target }] of rows) {
      table.push(source, target, count, places.length / 4, places.length / 4 + count - 1);
      for (let position = past; position < past + count; position++) {
        places.push(slot, position, position + 1, this.#context);
        if (position < job.tokens.length) tokens.push(job.tokens[position]);
        if (this.#facts.vision?.patching) shifts.push(...job.shiftsAt(position));
      }
      for (const [name, idle] of Object.entries(this.#facts.choice)) {
        settings.push(Number(job.choice[name] ?? idle));
      }
    }
    const seen = this.#facts.vision && {
      pictured: this.#fillFeatures(tokens, places),
      shifts: Int32Array.from(shifts),
    };
    const [ids, ...tables] = [tokens, places, table].map((each) => Int32Array.from(each));
    const known = { places: tables[0], rows: tables[1], settings: Float32Array.from(settings) };
    return { ...known, ...seen, ...(ids.length && { tokens: ids }) };
  }

  /** It returns which tokens have them. @param {number[]} tokens @param {number[]} places */
  #fillFeatures(tokens, places) {
    const [{ flags, runs }, { plan, buffers, gpu }] = [pictured(tokens, places), this.#engine];
    const port = plan.inputs.find(({ name }) => name === "features");
    if (!port || !runs.length) return flags;
    const [encoder, size] = [gpu.device.createCommandEncoder(), 4 * port.shape[1]];
    for (const { tile, row, at, count } of runs) {
      const target = buffers[port.buffer];
      encoder.copyBufferToBuffer(tile.features, size * row, target, size * at, size * count);
    }
    gpu.device.queue.submit([encoder.finish()]);
    return flags;
  }

  /** Those that the plan takes. @param {Arrays} arrays */
  #write(arrays) {
    const { plan, buffers, gpu } = this.#engine;
    for (const { name, buffer } of plan.inputs) {
      const data = arrays[name];
      const before = /** @type {Arrays[string] | undefined} */ (this.#written.get(name));
      if (!data || (before?.length === data.length && data.every((n, at) => n === before[at]))) {
        continue;
      }
      gpu.device.queue.writeBuffer(buffers[buffer], 0, data);
      if (name !== "tokens") this.#written.set(name, data);
    }
  }

  /** @param {number} length @param {number} rows @param {number} past */
  #fitFor(length, rows, past) {
    const { inputs } = this.#engine.plan;
    const key = [length, rows, inputs[1].name === "start" && past].join();
    if (this.#fit && this.#written.get("sizes") === key) return { fit: this.#fit, fresh: false };
    /** @type {Record<string, number>} */
    const sizes = { length, rows, start: past + 1 };
    this.#fit = this.#engine.fit(
      inputs.map(({ name, shape, varying = [] }, index) => {
        if (name === "source") return this.#source?.fit.inputs[index].shape;
        /** @param {number} axis */
        const sizeOf = (axis) => varying.find((each) => each.axis === axis)?.size ?? "";
        return shape.map((fixed, axis) => sizes[sizeOf(axis)] ?? fixed);
      }),
    );
    this.#written.set("sizes", key);
    return { fit: this.#fit, fresh: true };
  }

  /** Whether the oldest step ended well. */
  async #finish() {
    const [{ rows, names, results }] = this.#pending;
    const outputs = await results.catch((error) => {
      for (const [job] of rows) {
        job.alone = true;
        if (rows.length === 1 && !job.isDone) job.error = error;
      }
    });
    if (!outputs) return false;
    this.#pending.shift();
    const chosen = new Int32Array(outputs[0]);
    for (const [at, [job, row]] of rows.entries()) {
      this.#running.get(job)?.confirm(row, job.tokens);
      if (job.isDone || row.past + row.count < job.tokens.length) continue;
      if (chosen[at] === NO_TOKEN) {
        job.error = new WgtorchError("usage", NO_CHOICE);
        continue;
      }
      /** @param {string} name */
      const own = (name) => {
        const bytes = outputs[names.indexOf(name)];
        const size = bytes.byteLength / rows.length;
        const port = this.#engine.plan.outputs.find((each) => each.name === name);
        const Kind = port?.dtype.includes("float") ? Float32Array : Int32Array;
        return [name, new Kind(bytes, at * size, size / 4)];
      };
      if (job.reads.length) job.results.push(Object.fromEntries(job.reads.map(own)));
      job.tokens.push(chosen[at]);
    }
    return true;
  }
}

/** What the jobs give for their next choice. @param {[Job, Row][]} rows */
function ownInputs(rows) {
  /** @type {Arrays} */
  const arrays = {};
  for (const [at, [job, { past, count }]] of rows.entries()) {
    const own = past + count === job.tokens.length ? job.inputs?.(job) : null;
    for (const [name, row] of Object.entries(own ?? {})) {
      const Kind = row instanceof Int32Array ? Int32Array : Float32Array;
      arrays[name] ??= new Kind(rows.length * row.length);
      arrays[name].set(row, at * row.length);
    }
  }
  return arrays;
}

/**
 * A short prefix, such as a system message, is no reason to evict another conversation.
 * @param {Job} job @param {Slot} slot
 */
function worth(job, slot) {
  const count = slot.reusable(job.tokens);
  return 2 * count >= slot.tokens.length ? count : 0;
}
