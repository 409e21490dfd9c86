// The files of a version 1 bundle, and the player's insides. Neither is a public interface.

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
  version: number;
  name: string;
  labels: string[];
  editions: Edition[];
  demo: Demo | null;
}

export interface Edition {
  precision: Api.Precision;
  variants: Variant[];
}

export interface Variant {
  software: boolean;
  features: GPUFeatureName[];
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

export interface Plan {
  shaders: string[];
  buffers: { role: "input" | "output" | "weights" | "scratch" | "status"; size: number }[];
  /** Destinations are buffers. */
  weights: Transfer[];
  /** A binding is [buffer, offset, size]. */
  dispatches: { shader: number; bindings: Triple[]; groups: Triple }[];
  inputs: Port[];
  outputs: Port[];
  faults: string[];
}

export interface Checks {
  /** Bytes in each reference tensor. The first ones are the model's inputs. */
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
  view: "labels" | "mask" | "depth" | "boxes";
  image: Image;
  sample: File | null;
}

export interface Image {
  width: number;
  height: number;
  channels: number;
  channelsLast: boolean;
  integer: boolean;
  mean: number[];
  std: number[];
  fit: "crop" | "stretch" | "letterbox";
  crop: number;
  cubic: boolean;
}

export interface Engine {
  manifest: Manifest;
  variant: Variant;
  plan: Plan;
  buffers: GPUBuffer[];
  verifying: boolean;
  /** A file of the bundle, checked against its size and digest. */
  download(file: File, onBytes?: (count: number) => void): Promise<Uint8Array<ArrayBuffer>>;
  /** Record the plan's dispatches from `start` up to `end`. */
  dispatch(encoder: GPUCommandEncoder, start: number, end: number): void;
  /** Submit what `record` records, then read back each [buffer, offset, size]. */
  submit(record: (encoder: GPUCommandEncoder) => void, reads: Triple[]): Promise<ArrayBuffer[]>;
}
