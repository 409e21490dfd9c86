// What a request may ask for besides the model's own settings: checked, and then as the sampler's
// inputs. Its twins are request.py, and `Steering` in wgtorch/tasks/generation/.

/** @import * as Api from "../../generate.js" */
/** @import { Tools } from "./calls.js" */
/** @import { Masks } from "./constraints.js" */
/** @import { Arrays, Job } from "./scheduler.js" */

import { attempt, need } from "../errors.js";

const [MOST_STOPS, LONGEST_STOP, MOST_LOGPROBS, MOST_BIASES] = [256, 1024, 20, 1024];
/** In place of an infinite bias, with which a shader may compute anything. */
const HUGE = 1e30;

/** The request, and the options that are left. @param {Api.Options} options @param {number} vocabulary */
export function requestOf(options, vocabulary) {
  const { onAlignment, ...others } = options;
  const { stop, logprobs, logitBias, presencePenalty, frequencyPenalty, schema, regex, ...rest } =
    others;
  const stops = typeof stop === "string" ? [stop] : (stop ?? null);
  /** @param {unknown} each */
  const isStop = (each) => typeof each === "string" && each && each.length <= LONGEST_STOP;
  need(
    stops === null || (Array.isArray(stops) && stops.length <= MOST_STOPS && stops.every(isStop)),
    `stop must be up to ${MOST_STOPS} texts, each of 1 to ${LONGEST_STOP} characters.`,
  );
  const count = typeof logprobs === "boolean" ? (logprobs ? 0 : null) : (logprobs ?? null);
  const counted = count === null || (Number.isInteger(count) && count >= 0);
  need(counted && Number(count) <= MOST_LOGPROBS, `logprobs must be from 0 to ${MOST_LOGPROBS}.`);
  const penalties = {
    presencePenalty: presencePenalty ?? 0,
    frequencyPenalty: frequencyPenalty ?? 0,
  };
  for (const [name, value] of Object.entries(penalties)) {
    need(typeof value === "number" && Math.abs(value) <= HUGE, `${name} must be a number.`);
  }
  need(typeof (logitBias ?? {}) === "object", "logitBias must map token ids to numbers.");
  const pairs = logitBias instanceof Map ? [...logitBias] : Object.entries(logitBias ?? {});
  const biases = new Map(pairs.map(([token, bias]) => [Number(token), bias]));
  need(biases.size <= MOST_BIASES, `logitBias may have up to ${MOST_BIASES} tokens.`);
  for (const [token, bias] of biases) {
    const known = Number.isInteger(token) && token >= 0 && token < vocabulary;
    need(known, `logitBias has ${token}, which is no token.`);
    need(typeof bias === "number" && bias < Infinity, `logitBias has ${bias} for token ${token}.`);
  }
  const given = { schema: schema ?? null, regex: regex ?? null };
  const plain = given.schema === null || Object.getPrototypeOf(schema) === Object.prototype;
  need(plain, "schema must be a JSON schema, as a plain object.");
  need(given.regex === null || typeof regex === "string", "regex must be a string.");
  need(given.schema === null || given.regex === null, "Give a schema or a regex, not both.");
  /** Its compiler is downloaded first, and the caller may change the object meanwhile. @type {object | null} */
  const copy = attempt("usage", "The schema is not JSON", () =>
    JSON.parse(JSON.stringify(given.schema)),
  );
  const request = { stops, logprobs: count, biases, penalties, schema: copy, regex: given.regex };
  return { request: { ...request, onAlignment }, rest };
}

/**
 * The tools that `toolChoice` lets the model call, and whether it must call one.
 * @param {Tools} tools @param {any} choice @returns {{tools: Tools, required: boolean}}
 */
export function offered(tools, choice) {
  if ((choice ?? "auto") === "auto") return { tools, required: false };
  if (choice === "none") return { tools: new Map(), required: false };
  need(tools.size, "toolChoice asks for a call, and there are no tools.");
  if (choice === "required") return { tools, required: true };
  const [name, names] = [(choice.function ?? choice).name ?? choice, [...tools.keys()].join(", ")];
  need(tools.has(name), `toolChoice must be auto, none, required or one of ${names}.`);
  return { tools: new Map([[name, tools.get(name)]]), required: true };
}

/** What a request adds to its settings. */
export class Steering {
  /** @type {number | null} */
  forcedFirst = null;
  /** @type {number | undefined} */
  checkpoint;
  /** Settles once the masks can be made, if there are any. @type {Promise<void> | undefined} */
  ready;
  /** For each token, pairs of an id and its log-probability: its own, then the likeliest. @type {number[][][]} */
  scores = [];
  #logprobs;
  #onAlignment;
  /** @type {Arrays} */
  #inputs = {};
  /** @type {Masks | undefined} */
  #masks;
  #masked = 0;

  /** @param {ReturnType<typeof requestOf>["request"]} request */
  constructor({ biases, logprobs, penalties, schema, regex, onAlignment }) {
    this.#onAlignment = onAlignment;
    this.#logprobs = logprobs;
    /** The fields of the sampler's settings. */
    this.choice = {
      ...penalties,
      biases: biases.size,
      masked: Number(schema !== null || regex !== null),
      logprobs: (logprobs ?? -1) + 1,
    };
    if (!biases.size) return;
    this.#inputs.biases = new Float32Array(2 * MOST_BIASES);
    this.#inputs.biases.set([...biases].flat().map((n) => Math.max(-HUGE, Math.min(n, HUGE))));
  }

  get isIdle() {
    return !Object.values(this.choice).some(Boolean);
  }

  /** A job's. */
  get options() {
    const { choice, checkpoint } = this;
    const inputs = (/** @type {Job} */ job) => this.#inputsOf(job);
    return {
      ...(checkpoint !== undefined && { checkpoint }),
      reads: [
        ...(choice.logprobs ? ["logprobs"] : []),
        ...(this.#onAlignment ? ["alignment"] : []),
      ],
      inputs: choice.biases || choice.masked ? inputs : null,
    };
  }

  /** @param {Promise<Masks>} masks */
  follow(masks) {
    this.ready = masks.then((made) => {
      this.#masks = made;
    });
    this.ready.catch(() => {}); // It is heard at the first step.
  }

  /** With no result, the token was forced, and so certain. @param {number} token @param {Arrays | false} [result] */
  score(token, result) {
    if (result) this.#onAlignment?.(/** @type {Float32Array} */ (result.alignment));
    if (this.#logprobs === null) return;
    const flat = result ? result.logprobs : [token, 0, token, 0];
    const count = Math.min(this.#logprobs + 1, flat.length / 2);
    this.scores.push(Array.from({ length: count }, (_, at) => [flat[2 * at], flat[2 * at + 1]]));
  }

  /** @param {Job} job */
  #inputsOf(job) {
    try {
      for (; this.#masks && this.#masked <= job.made && !job.isDone; this.#masked++) {
        const { value } = this.#masks.next(job.tokens[job.length + this.#masked - 1]);
        this.#inputs.mask = new Int32Array(value.buffer);
      }
    } catch (error) {
      job.error = error; // It is no fault of the other jobs in the step.
    }
    return this.#inputs;
  }
}
