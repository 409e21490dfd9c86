import type { LoadOptions, Model, Source } from "./wgtorch.js";

/** How tokens are chosen. The names are transformers', in camel case. */
export interface Settings {
  /** With null, until an end token or a full context. */
  maxNewTokens: number | null;
  /** Of the prompt and the reply together. `maxNewTokens` takes its place. */
  maxLength: number | null;
  minNewTokens: number;
  minLength: number;
  /** 0 is greedy. */
  temperature: number;
  topK: number;
  topP: number;
  minP: number;
  repetitionPenalty: number;
  noRepeatNgramSize: number;
  /** With more than 1, the tokens come only once the search has ended. */
  numBeams: number;
  lengthPenalty: number;
  earlyStopping: boolean | "never";
}

/** Settings that are left out are the model's own, except that `temperature` is 0. */
export interface Options extends Partial<Settings> {
  /** A whole number. It gives the tokens that it gives in Python. The default is a random one. */
  seed?: number | bigint;
  /** One of `languages`. Of speech, the default is to detect it. A translator writes in it. */
  language?: string;
  /** Of a text to translate. */
  sourceLanguage?: string;
  /** The answer ends before the first of these. They replace the model's own. */
  stop?: string | readonly string[];
  /** Gives each token's log-probability, with those of so many of the likeliest: up to 20. */
  logprobs?: number | boolean;
  /** For each of Whisper's tokens: its alignment heads' scores over the frames, in the step that chose it. */
  onAlignment?: (scores: Float32Array) => void;
  /** What to add to the logits of some tokens, by id. */
  logitBias?: Record<number, number> | Map<number, number>;
  /** Is taken from the logit of a token that is already in the reply. */
  presencePenalty?: number;
  /** The same, for each time that it is. */
  frequencyPenalty?: number;
  /** A JSON schema for the answer. One that cannot be enforced makes the loop reject. */
  schema?: object;
  /** A regular expression that the whole answer matches. */
  regex?: string;
  /** Whisper's. */
  task?: "transcribe" | "translate";
  /** In place of the ids that a decoder reads first. A null is a language to detect. */
  opening?: readonly (number | null)[];
  /** Makes the loop reject with the signal's reason. */
  signal?: AbortSignal;
}

export interface Message {
  role: string;
  /** A text, or parts: `{type: "text", text}`, and if `readsPictures`, `{type: "image", image}`. */
  content?: unknown;
  [more: string]: unknown;
}

/** A text, token ids, or the features that an encoder takes. Bare features have the example's shape. */
export type Prompt =
  | string
  | ArrayLike<number | bigint>
  | { data: ArrayLike<number | bigint>; shape: readonly number[] };

/** How a generation went, or is going. */
export interface Outcome {
  promptTokens: number;
  /** Those of the prompt's tokens that were still in the cache. */
  reused: number;
  newTokens: number;
  firstTokenSeconds: number;
  seconds: number;
  /** After the first. */
  tokensPerSecond: number;
  /** An end token, `maxNewTokens`, a full context or a stop string. Null until then. */
  stop: "end" | "length" | "context" | "stop" | null;
  /** The one that a model of speech detected. */
  language?: string;
}

export interface ToolCall {
  id: string;
  type: "function";
  function: { name: string; arguments: Record<string, any> };
}

/** Under the model itself, before any setting, bias or schema. */
export interface Logprob {
  token: number;
  text: string | null;
  logprob: number;
  /** The likeliest tokens at its place, best first. */
  top: Logprob[];
}

export type Piece =
  { kind: "text" | "reasoning"; value: string } | { kind: "call"; value: ToolCall };

/** A loop over it streams ids, or the answer. Its properties hold what has arrived so far. */
export interface Reply<T> extends AsyncIterableIterator<T, void> {
  /** The answer, without reasoning, tool calls or a stop string. */
  readonly text: string;
  readonly reasoning: string;
  readonly toolCalls: readonly ToolCall[];
  /** Every id, with those of the reasoning, of a stop string and of the end token. */
  readonly tokens: readonly number[];
  /** One for each of the `tokens`, if the request asked for them. */
  readonly logprobs: readonly Logprob[] | null;
  /** The reply as the next message of its conversation. */
  readonly message: Message;
  readonly outcome: Readonly<Outcome>;
  /** Run it to its end. */
  finish(): Promise<this>;
  /** Stream the reasoning and the calls too. */
  pieces(): AsyncGenerator<Piece, void>;
  /** Leave it where it is, as `break` does. */
  return(): Promise<IteratorResult<T, void>>;
  throw(error: unknown): Promise<IteratorResult<T, void>>;
}

export interface ChatOptions extends Options {
  /** JSON schemas. They and `variables` go to the chat template. */
  tools?: readonly object[];
  /** `"auto"`, `"none"`, `"required"` or a tool's name. A call that it requires fits its schema. */
  toolChoice?: string | object;
  variables?: Record<string, unknown>;
}

export interface GeneratorOptions extends LoadOptions {
  /** Up to the model's own limit. The default is the one that was given at export. */
  context?: number;
  /** How many replies advance together. Any more wait. With 1, starting a reply ends the last. */
  batch?: number;
}

/**
 * A bad request throws at once, and changes nothing.
 * Leaving a loop early leaves the generator usable.
 */
export interface Generator {
  /** The model underneath, for its name, device and precision, and for `verify`. */
  readonly model: Model;
  /** The most tokens that a prompt and what follows it can have. */
  readonly context: number;
  readonly batch: number;
  /** The model's own. `temperature` is the one that its authors suggest. */
  readonly settings: Readonly<Settings>;
  readonly languages: readonly string[];
  readonly endTokens: readonly number[];
  /** Without one, only `generate` works, on ids or features. */
  readonly hasTokenizer: boolean;
  /** Whether `chat` works. */
  readonly hasChatTemplate: boolean;
  /** Whether a message may have pictures: Blobs, images, canvases or bitmaps. */
  readonly readsPictures: boolean;
  /** What the encoder takes, if there is one. */
  readonly encoder: "ids" | "features" | null;
  /** Of the latest generation. */
  readonly outcome: Readonly<Outcome>;

  /** The ids that follow, up to and including an end token. */
  generate(prompt: Prompt, options?: Options): Reply<number>;
  /** The same in pieces of text, none of which ends inside a character. */
  complete(prompt: Prompt, options?: Options): Reply<string>;
  /**
   * The reply to a whole conversation, of which only what is new is read again.
   * A control token in a user's or a tool's message is only text.
   */
  chat(messages: readonly Message[], options?: ChatOptions): Reply<string>;
  /** The ids of a text, with no special tokens added. */
  encode(text: string): number[];
  /** The text of some ids, without special tokens. */
  decode(ids: number[]): string;
  destroy(): void;
}

/** Load the bundle of a program that generates. */
export function loadGenerator(source?: Source, options?: GeneratorOptions): Promise<Generator>;
