// The files of a bundle. They are not a public interface.

import type { Settings } from "../generate.js";
import type * as Api from "../wgtorch.js";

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
  /** 3 with several programs, 2 with `sizing`, state or a tensor past the default limits, or 1. */
  version: number;
  /** The release that wrote it. Older bundles do not say. */
  wgtorch?: string;
  /** The digest of each, by its path. */
  files: Record<string, string>;
  /** For an input, the tensor of an earlier program that fills it. Each is `program.tensor`. */
  connections?: Record<string, string>;
  name: string;
  labels: string[];
  editions: Edition[];
  /** Programs that the task's settings define, for every edition. Only a pipeline loads them. */
  beside?: Edition["programs"];
  /** Older bundles lack it. */
  task?: Task | null;
  demo: unknown;
  generation?: Generation;
}

/** See wgtorch/program/vision.py. */
export interface Vision {
  placeholder: string;
  whole: string;
  token: number;
  count: number;
  tiling: { side: number; longest: number | null; split: boolean; tile: string } | null;
  patching: { side: number; least: number; most: number; window: number } | null;
  bothWays: boolean;
  onWhite: boolean;
  border: number[] | null;
  /** The ids that go around a conversation whose template does not begin it. */
  before: number[];
  after: number[];
  image: Image;
}

/**
 * The plans take tokens, their start, an encoder's source if there is one, and a choice. They give
 * the next token. wgtorch/program/generation.py explains the fields.
 */
export interface Generation {
  vision?: Vision;
  context: number;
  vocabulary: number;
  settings: Settings;
  endTokens: number[];
  opening: (number | null)[];
  languages: Record<string, number>;
  /** Whisper's: see wgtorch/program/speech.py. */
  speech?: {
    noTimestamps: number | null;
    previous: number | null;
    tasks: Record<string, number>;
    language: string | null;
    task: string | null;
    conditioned: boolean;
    smoothing: number;
  } | null;
  forcedFirst: number | null;
  forcedLast: number | null;
  /** The fields of the `settings` input in their order, each with the value at which it does nothing. */
  choice: Record<string, number>;
  /** The `banned` of a choice among the languages. */
  languagesOnly: number;
  tokenizer: Tokenizing | null;
  /** wgtorch/program/generation.py explains it. Older bundles have none. */
  ropeSwitch?: { length: number; rereads: boolean } | null;
  /** The longest context. Older bundles have none of the rest either. */
  limit?: number;
  /** Whether the state can have room for several sequences. */
  packed?: boolean;
  /** The states that are resized at load, by name: see wgtorch/program/capacity.py. */
  extents?: Record<string, { ring: number; snapshots: number }>;
  suppressed?: number[];
  suppressedFirst?: number[];
  renormalises?: boolean;
}

export interface Tokenizing {
  /** A tokenizer.json. */
  definition: File;
  chatTemplate: string | null;
  specialTokens: Record<string, string>;
  /** Older bundles have none of the rest. */
  namedTemplates?: Record<string, string>;
  /** The added tokens that are control tokens without being special. */
  controlTokens?: number[];
  cleanUpSpaces?: boolean;
  /** A second tokenizer.json, which splits a text into pieces to look up in the first. */
  segmenter?: File | null;
  stopStrings?: string[];
  /** Those that a model translates between, each with its token. */
  languages?: Record<string, number>;
}

export interface Edition {
  precision: Api.Precision;
  /** A lone program has these. A model has `programs` in their place, in the order that they run. */
  variants: Variant[];
  programs?: { name: string; variants: Variant[] }[];
  /** An fp16 program may have a second form, which computes in float16 where that is safe. */
  webnn?: WebnnForm & { float16: WebnnForm | null };
}

export interface WebnnForm {
  graph: File;
  checks: File | null;
  weightBytes: number;
  referenceBytes: number;
}

export interface Variant {
  software: boolean;
  features: GPUFeatureName[];
  /** Older bundles have neither. The limits are those needed beyond WebGPU's defaults. */
  cores?: number;
  limits?: Record<string, number>;
  /** Above 0, a form of the program for a device with less room, such as a decoder of tiles. */
  form?: number;
  /** What the matrix units must multiply, in subgroups of at most `lanes`. */
  fragment?: { m: number; n: number; k: number; lanes: number; operand: string };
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
  /** An estimate for each of `dispatches`, in operations. Older bundles have none. */
  work?: number[];
  sizing?: Sizing;
  /** The same dispatches at any size, on few shaders. Its uniforms, too, go in the last buffer. */
  quick?: Tier & { shaders: string[] };
  /** The rows of the table after the measures: a number, or an operation on two earlier rows. */
  rows?: (number | [Operation, number, number])[];
  inputs: Port[];
  outputs: Port[];
  /** `entryBytes` is the stride of the first axis. */
  state?: { name: string; buffer: number; entryBytes: number }[];
  faults: string[];
  /** So many of the first faults are float16 overflows. */
  overflows?: number;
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
  /** The row of each dispatch's work, and the dispatches for which that is for each key. */
  work?: number[];
  perKey?: number[];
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

/** wgtorch/web/task_record.py writes it. Each task's twin declares its own settings. */
export interface Task extends Api.Task {
  tokenizer?: File | null;
  /** For a model of text or audio. */
  row: Row;
  /** For a model of pictures. */
  image: Image;
}

/** Those that an axis can have. */
export type Lengths = Record<"min" | "max" | "step", number>;

/** The inputs of a model of text or audio. */
export interface Row {
  batch: number;
  lengths: Lengths;
  roles: ("values" | "mask" | "types")[];
}

/** An input that takes a picture, with the fields of Python's `ImageSettings`. */
export interface Image {
  /** The example's width and height, and what each can be. */
  frame: number[];
  sides: Lengths[];
  /** Whether sides that vary follow the picture's. */
  follows: boolean;
  channels: number;
  channelsLast: boolean;
  integer: boolean;
  /** Whether a second input tells the picture from its padding. */
  masked: boolean;
  mean: number[];
  std: number[];
  fill: number[];
  crop: number | null;
  interpolation: string;
  edges: number[] | null;
  fit: "stretch" | "cover" | "contain" | "closest" | "own" | null;
  size: number[] | null;
  rounding: "floor" | "even" | "half-up" | "ceil";
  multiple: number;
  longest: number | null;
  pad: number;
  align: "even" | "floor" | "start";
  resampler: "pillow" | "torch" | "float";
  antialias: boolean;
  bgr: boolean;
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
