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
  /** One of `languages`. The default is to detect it. */
  language?: string;
  /** Whisper's. */
  task?: "transcribe" | "translate";
  /** In place of the ids that a decoder reads first. A null is a language to detect. */
  opening?: readonly (number | null)[];
  /** Makes the loop reject with the signal's reason. */
  signal?: AbortSignal;
}

export interface Message {
  role: string;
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
  /** An end token, `maxNewTokens`, or a full context. Null until then, and if it was left early. */
  stop: "end" | "length" | "context" | null;
  /** The one that a model of speech detected. */
  language?: string;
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
  /** What the encoder takes, if there is one. */
  readonly encoder: "ids" | "features" | null;
  /** Of the latest generation. */
  readonly outcome: Readonly<Outcome>;

  /** The ids that follow, up to and including an end token. */
  generate(prompt: Prompt, options?: Options): AsyncGenerator<number, void>;
  /** The same in pieces of text, none of which ends inside a character. */
  complete(prompt: Prompt, options?: Options): AsyncGenerator<string, void>;
  /**
   * The reply to a whole conversation, of which only what is new is read again.
   * `tools` are JSON schemas. They and `variables` go to the chat template. A control token in a
   * user's or a tool's message is only text.
   */
  chat(
    messages: readonly Message[],
    options?: Options & { tools?: readonly object[]; variables?: Record<string, unknown> },
  ): AsyncGenerator<string, void>;
  /** The ids of a text, with no special tokens added. */
  encode(text: string): number[];
  /** The text of some ids, without special tokens. */
  decode(ids: number[]): string;
  destroy(): void;
}

/** Load the bundle of a program that generates. */
export function loadGenerator(source?: Source, options?: GeneratorOptions): Promise<Generator>;
