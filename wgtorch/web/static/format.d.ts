// The files of a bundle, and the player's insides. Neither is a public interface.

import type { Settings } from "./generate.js";
import type * as Api from "./wgtorch.js";

export type Triple = [number, number, number];

export interface File {
  path: string;
  size: number;
  sha256: string;
}

/** A file, and where its parts go: [start in the file, destination, offset there, size]. */
export interface Transfer {
  file: File;
  copies: [number, number, number, number][];
}

/** bundle.json */
export interface Manifest {
  format: "wgtorch-bundle";
  /** 2 if the plans have `sizing`, state or a tensor past the default limits, and otherwise 1. */
  version: number;
  name: string;
  labels: string[];
  editions: Edition[];
  demo: Demo | null;
  generation?: Generation;
}

/**
 * The plans take tokens, their start, an encoder's source if there is one, and a choice. They give
 * the next token. wgtorch/program/generation.py explains the fields.
 */
export interface Generation {
  context: number;
  vocabulary: number;
  settings: Settings;
  endTokens: number[];
  opening: (number | null)[];
  languages: Record<string, number>;
  forcedFirst: number | null;
  forcedLast: number | null;
  /** The fields of the last input in their order, each with the value at which it does nothing. */
  choice: Record<string, number>;
  /** The `banned` of a choice among the languages. */
  languagesOnly: number;
  /** `definition` is a tokenizer.json. */
  tokenizer: {
    definition: File;
    chatTemplate: string | null;
    specialTokens: Record<string, string>;
  } | null;
}

/** What generate.js uses of the packages in a bundle's `vendor` folder. */
export interface Tokenizer {
  encode(text: string, options: { add_special_tokens: boolean }): { ids: number[] };
  decode(ids: number[], options: { skip_special_tokens: boolean }): string;
  id_to_token(id: number): string | undefined;
}

export interface Template {
  render(variables: object): string;
}

export interface Edition {
  precision: Api.Precision;
  variants: Variant[];
}

export interface Variant {
  software: boolean;
  features: GPUFeatureName[];
  /** Older bundles have neither. The limits are those needed beyond WebGPU's defaults. */
  cores?: number;
  limits?: Record<string, number>;
  /** Of the plan and its weights. */
  bytes: number;
  plan: File;
  checks: File | null;
  /** What verification downloads. */
  referenceBytes: number;
}

export interface Port extends Api.Port {
  buffer: number;
}

export interface Dispatch {
  shader: number;
  /** Each is [buffer, offset, size]. */
  bindings: Triple[];
  /** In a tier, the first is a row of the table. */
  groups: Triple;
}

export interface Plan {
  shaders: string[];
  buffers: {
    role: "input" | "output" | "weights" | "scratch" | "state" | "status" | "sizes";
    size: number;
  }[];
  /** Destinations are buffers. */
  weights: Transfer[];
  /** A plan has these, or else `sizing`. */
  dispatches?: Dispatch[];
  sizing?: Sizing;
  /** The same dispatches at any size, on few shaders. Its uniforms, too, go in the last buffer. */
  quick?: Tier & { shaders: string[] };
  /** The rows of the table after the measures: a number, or an operation on two earlier rows. */
  rows?: (number | [Operation, number, number])[];
  inputs: Port[];
  outputs: Port[];
  faults: string[];
  /** How many dispatches, at the start of each tier, depend on an encoder's input alone. */
  held?: number;
}

export type Operation = "+" | "*" | "//" | "min" | "max";

/** A table of integers, worked out for each run, and where they go. */
export interface Sizing {
  /** The first rows, one for each named size. The input's axis is `scale * size + offset` long. */
  measures: Record<"input" | "axis" | "scale" | "offset" | "min" | "max", number>[];
  /** The row of each axis of each port. */
  inputs: number[][];
  outputs: number[][];
  /** What each axis of each input must be, in words. Empty for one that is fixed. */
  rules: string[][];
  /** A run takes the first tier whose limit is at least this row. */
  work: number;
  tiers: Tier[];
}

export interface Tier {
  limit: number;
  dispatches: Dispatch[];
  /** Of its uniforms. */
  bytes: number;
  /** Each is a position among those i32s, and the rows that go there and after. */
  uniforms: [number, number[]][];
}

export interface Checks {
  /** Of the reference inputs. Older bundles, whose shapes are all fixed, have none. */
  shapes?: number[][];
  /** The buffers that the first reference tensors go in. In older bundles, the inputs'. */
  given?: number[];
  /** Bytes in each reference tensor. */
  sizes: number[];
  /** Destinations are reference tensors. */
  references: Transfer[];
  unjudged: number;
  dispatches: {
    kernel: string;
    calls: { index: number; op: string; module: string }[];
    observations: Observation[];
  }[];
}

export interface Observation {
  value: number;
  /** [buffer, offset, size] */
  read: Triple;
  storage: "float32" | "float16" | "int32";
  /** Outermost first. Each level gives a row-major position in the next; the last, an address. */
  layout: { shape: number[]; strides: number[]; offset: number }[];
  reference: number;
  tolerance: number;
  /** Elements from this magnitude up are masks, and have a norm of their own. */
  maskFloor?: number;
  /** An element may be off by `elementTolerance * (|itself| + typical)`. */
  elementTolerance?: number;
  typical?: number;
}

export interface Demo {
  /** The task's answer, or "chat". */
  view: string | null;
  /** The file in demo/ that shows it. */
  module: string | null;
  task: Task;
  image?: Image;
  row?: Row;
  sample: File | null;
  /** The first elements of each input, for the benchmark. */
  madeUp: File[];
}

/** The program's own record, in wgtorch/program/task.py. */
export interface Task {
  answer: string;
  scores: "softmax" | "sigmoid" | "none" | null;
  tokenizer: File | null;
  max_tokens: number | null;
  pad_token: number;
  pooling: "mean" | "first" | "last" | "max" | "none";
  rate: number;
  standardise: boolean;
  hop: number;
  blank: number;
  separator: string;
  mel: Mel | null;
  margin: number;
  layout: "rows" | "queries";
}

export interface Mel {
  window: number;
  /** Each is its first bin and its weights. */
  filters: [number, number[]][];
}

/** Those that an axis can have. */
export type Lengths = Record<"min" | "max" | "step", number>;

/** The inputs of a model of text or audio. */
export interface Row {
  batch: number;
  lengths: Lengths;
  roles: ("values" | "mask" | "zeros")[];
}

export interface Image {
  /** The example's width and height, and what each can be. */
  size: number[];
  sides: Lengths[];
  channels: number;
  channelsLast: boolean;
  integer: boolean;
  mean: number[];
  std: number[];
  fit: "crop" | "stretch" | "letterbox";
  crop: number;
  interpolation: string;
  /** What the shorter side becomes, and the most for the longer. */
  edges: number[] | null;
}

export type Write = [GPUBuffer, number, Uint8Array<ArrayBuffer>];

export interface Step {
  pipeline: GPUComputePipeline;
  group: GPUBindGroup;
  groups: Triple;
}

/** A port with the shape and length that it has in one run. */
export interface FittedPort extends Port {
  /** Whether the shape comes from the caller, so that a buffer's size need not vouch for it. */
  stated: boolean;
}

/** The numbers of one run. */
export interface Fit {
  /** Of the table's rows. */
  values: number[];
  /** Whether to use the plan's `quick` dispatches in place of the tier's. */
  quick: boolean;
  tier: number;
  inputs: FittedPort[];
  outputs: FittedPort[];
}

/** `then` puts finished commands after those recorded so far, and gives the encoder for the rest. */
export type Recorder = (
  encoder: GPUCommandEncoder,
  then: (commands: GPUCommandBuffer) => GPUCommandEncoder,
) => void;

export interface Engine {
  manifest: Manifest;
  variant: Variant;
  plan: Plan;
  buffers: GPUBuffer[];
  verifying: boolean;
  /** Present if the model started on them. */
  quickSteps: Step[] | undefined;
  /** Who last claimed the buffers, and so may count on what they hold. */
  user: unknown;
  /** Call this before changing the buffers. Throws if the model is destroyed or being verified. */
  claim(user?: unknown): void;
  /** Check a run's inputs, and change nothing until `upload` is called. */
  accept(inputs: Api.Inputs): { fit: Fit; upload(encoder: GPUCommandEncoder): void };
  /** A file of the bundle, checked against its size and digest. */
  download(file: File, onBytes?: (count: number) => void): Promise<Uint8Array<ArrayBuffer>>;
  /** Throws if the plan does not take inputs of these shapes. `undefined` is the example's. */
  fit(shapes: readonly (readonly number[] | undefined)[]): Fit;
  /**
   * Record a run's dispatches, or those from `start` up to `end`. The sizes go straight to the
   * queue, so one submission can have only one fit.
   */
  dispatch(encoder: GPUCommandEncoder, fit: Fit, start?: number, end?: number): void;
  /** Submit what `record` records, call `meanwhile`, and read back each [buffer, offset, size]. */
  submit(record: Recorder, reads: Triple[], meanwhile?: () => void): Promise<ArrayBuffer[]>;
}
