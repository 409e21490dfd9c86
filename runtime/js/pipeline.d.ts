import type { Generator, GeneratorOptions } from "./generate.js";
import type { GpuTensor, Input, Model, Shaped, Source, Task } from "./wgtorch.js";

/** A file, an image, a canvas, a video or one of its frames. */
export type Picture = ImageBitmapSource;

/** A file, decoded sound, or one channel of samples with its rate. */
export type Recording = Blob | AudioBuffer | { samples: Float32Array; rate: number };

/** Two texts for one answer, such as a query and a passage. In a list, `[text, textPair]` is one too. */
export interface Pair {
  text: string;
  textPair: string;
}

/** For a reader. In a list, `[question, context]` is one too. */
export interface Question {
  question: string;
  context: string;
}

export interface Label {
  label: string;
  score: number;
}

/** `text` is the original's `slice(start, end)`. So these count UTF-16 units, unlike Python's. */
export interface Span extends Label {
  text: string;
  start: number;
  end: number;
}

/** Its edges are in pixels of the upright picture. */
export interface Box extends Label {
  left: number;
  top: number;
  right: number;
  bottom: number;
}

/** What is said from `start` to `end`, in seconds. */
export interface Segment {
  start: number;
  end: number;
  text: string;
}

/** What each task gives for one input. */
export interface Answers {
  boxes: Box[];
  caption: string;
  /** `[height, width]` of the picture: 1 in the mask, and 0 elsewhere. */
  click_mask: Shaped<Uint8Array>;
  /** `[height, width]` of the picture, in the model's own units. */
  depth: Shaped<Float32Array>;
  diffusion: ImageData;
  embedding: Float32Array;
  features: Float32Array;
  labels: Label[];
  /** `[height, width]` of the picture: the number of each pixel's class. */
  mask: Shaped<Int32Array>;
  picture: ImageData;
  /** Spans of the context, best first. */
  question: Span[];
  spans: Span[];
  transcript: string;
  voice: { samples: Float32Array; rate: number };
  /** Without `labels`, a picture or a text gives its embedding, a `Float32Array` of length 1. */
  zero_shot: Label[];
}

/** A picture, as the model is about to see it. */
export interface Seen {
  width: number;
  height: number;
  /** The part that the model sees, in pixels. It may overhang. */
  window: { x: number; y: number; width: number; height: number };
  /** For drawing, until the next picture. It is smaller only if the device needs that. */
  texture: GPUTexture;
}

export interface CallOptions {
  /** How many labels. The default is 5, or all that the call gives. */
  top?: number;
  /** For CLIP, SigLIP or an NLI model to choose from. */
  labels?: readonly string[];
  /** The sentence that each of the `labels` is put in, at its `{}`. */
  template?: string;
  /** An NLI model scores each of the `labels` by itself. */
  multiLabel?: boolean;
  /** Makes CLIP's answer an embedding. */
  embed?: "text" | "picture";
  /** For SAM: `[x, y]` of some pixels of what to mask. */
  points?: readonly (readonly number[])[];
  /** For SAM: pixels to leave out of the mask. */
  negativePoints?: readonly (readonly number[])[];
  /** For SAM: `[left, top, right, bottom]` around what to mask. */
  box?: readonly number[];
  /** For a diffusion model: what the picture should not show. */
  negativePrompt?: string;
  /** For a diffusion model. The default is its pipeline's. */
  steps?: number;
  /** How closely a picture follows its prompt. Turbo models need 0. */
  guidance?: number;
  /** Repeats a picture or a voice's sound, here or in Python. The default is a new one for each call. */
  seed?: number;
  /** Which of a voice's speakers. The default is 0. */
  speaker?: number;
  /** How fast a voice speaks. The default is its own, which is usually 1. */
  speed?: number;
  /** A diffusion model's first noise, flat, in place of the seed's. */
  latents?: ArrayLike<number>;
  /** After each step of diffusion: a rough guess at the picture, at the size of its latents. */
  onPreview?: (picture: ImageData) => void;
  /** The safety checker made the picture black. The default is a warning. */
  onWithheld?: (message: string) => void;
  /** The device had no room for the whole picture, so it was decoded in tiles. The default is a warning. */
  onTiled?: (message: string) => void;
  /** Boxes score above this. The default is 0.5. */
  threshold?: number;
  /** The name of one of the embedder's own prompts, such as "query". */
  promptName?: string;
  /** Of a recording. The default is to detect it. */
  language?: string;
  /** Whisper can translate a recording into English. */
  task?: "transcribe" | "translate";
  /**
   * Text that Whisper takes to come before the recording, for its names and its style. An embedder
   * puts it before each text, in place of its default prompt.
   */
  prompt?: string;
  /** Makes Whisper's answer a list of segments, or of words. */
  timestamps?: "segment" | "word";
  /** A full context cut off the text of the window at `start` seconds. The default is a warning. */
  onCut?: (window: { start: number }) => void;
  /** For a mask or a depth map: leave the model's outputs in these buffers, and give no answer. */
  outputs?: readonly GpuTensor[];
  /** Makes the call reject with the signal's reason. */
  signal?: AbortSignal;
  /** The longest caption. The default is the model's own. */
  maxNewTokens?: number;
  /** The transcript or the caption so far. Its end may still change. */
  onText?: (text: string) => void;
  /** Each tile of a picture that is being made, with its place there. */
  onTile?: (tile: { piece: ImageData; x: number; y: number }) => void;
  onProgress?: (progress: { done: number; total: number }) => void;
  onPicture?: (seen: Seen) => void;
  /** Each run of the model, or of one `program` of it, timed without the work around it. */
  onRun?: (run: { inputs: Input[]; milliseconds: number; program?: string }) => void;
}

/** Calls take turns. An array of inputs gives an array of answers. */
export interface Pipeline<Answer = any, ItsModel = Model, ItsGenerator = Generator> {
  (given: Recording, options: CallOptions & { timestamps: "segment" | "word" }): Promise<Segment[]>;
  (
    given: readonly Recording[],
    options: CallOptions & { timestamps: "segment" | "word" },
  ): Promise<Segment[][]>;
  (given: string | Picture, options: CallOptions & { embed: string }): Promise<Float32Array>;
  (
    given: readonly (string | Picture)[],
    options: CallOptions & { embed: string },
  ): Promise<Float32Array[]>;
  (given: string | Pair | Question | Picture | Recording, options?: CallOptions): Promise<Answer>;
  (
    given: readonly (string | Pair | Question | readonly string[] | Picture | Recording)[],
    options?: CallOptions,
  ): Promise<Answer[]>;
  readonly task: Task;
  /** How many texts it has cut so far. Only a model whose own library cuts them does so. */
  readonly truncated: number;
  /** The model underneath, for its name, device and precision, and for `verify`. */
  readonly model: ItsModel;
  /** Present if the task generates, as Whisper's does. */
  readonly generator: ItsGenerator | undefined;
  destroy(): void;
}

/** Load a bundle with its task. Name the task, as in `pipeline<"labels">(url)`, to type its answer. */
export function pipeline<Name extends keyof Answers = never>(
  source?: Source,
  options?: GeneratorOptions,
): Promise<Pipeline<[Name] extends [never] ? any : Answers[Name]>>;

/** One channel at `rate`, as a pipeline hears it. */
export function loadAudio(source: Recording, rate: number): Promise<Float32Array>;

/** The text of a SubRip or WebVTT file. */
export function subtitles(segments: readonly Segment[], suffix: ".srt" | ".vtt"): string;

/** Upright and with its colour profile left aside, as a pipeline sees it. The caller closes it. */
export function loadPicture(source: Picture): Promise<ImageBitmap>;
