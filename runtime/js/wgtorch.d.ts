// The WebGPU types come with TypeScript 6 and newer, and from @webgpu/types before that.

/** A tensor input or output, dense and row-major. */
export interface Port {
  readonly name: string;
  /** Where it varies, the shape that it had in the example that the model was exported with. */
  readonly shape: readonly number[];
  /** What the program declares. Every float travels as an f32, and every other dtype as an i32. */
  readonly dtype: string;
  /** The number of elements in `shape`. */
  readonly length: number;
  /** The axes whose length may differ from run to run. Absent if there are none. */
  readonly varying?: readonly VaryingAxis[];
  /** With `varying`: a number of elements that is enough at any size. */
  readonly maxLength?: number;
}

export interface VaryingAxis {
  readonly axis: number;
  /** A size's name, such as `"length"`, or an expression of names, such as `"2*height"`. */
  readonly size: string;
  readonly min: number;
  readonly max: number;
}

/** A result, with the shape that it had in its run. A copy, as by `postMessage`, has none. */
export type Shaped<T> = T & { shape: number[] };

/** A buffer that holds just one tensor, or the place in a larger buffer where one starts. */
export type GpuTensor = GPUBuffer | { buffer: GPUBuffer; offset: number };

/** A typed array, a flat array, or a buffer with `COPY_SRC` usage. */
export type Data = ArrayLike<number | bigint | boolean> | GpuTensor | MLTensor;

/** Bare data has the port's `shape`, except that an earlier result keeps its own. */
export type Input = Data | { data: Data; shape: readonly number[] };

/** In the order of `Model.inputs`, or by name. */
export type Inputs = readonly Input[] | Readonly<Record<string, Input>>;

export type Precision = "fp32" | "fp16";

export interface Progress {
  /** Bytes of plans, weights and tokenizers, whether they come from the network or the store. */
  loaded: number;
  total: number;
  /** Shaders, which compile while the weights download. */
  compiled: number;
  shaders: number;
}

/** What a bundle's model is for. Its settings follow, as Python has them but in camel case. */
export interface Task {
  readonly answer: string;
  readonly reads: "text" | "audio" | "image";
  readonly [setting: string]: any;
}

/** What is known of a bundle before its model is loaded. */
export interface Bundle {
  readonly url: string;
  readonly name: string;
  /** With one, `pipeline` works. */
  readonly task: Task | null;
  /** Whether `loadGenerator` works. */
  readonly generates: boolean;
  /** Whether the host could not be reached, so that this is the stored copy. */
  readonly offline: boolean;
  /** The demo page's own record. */
  readonly demo: unknown;
  /** A file that the bundle lists, checked against its size and digest. */
  download(file: { path: string; size: number; sha256: string }): Promise<Uint8Array<ArrayBuffer>>;
}

/** A bundle, or its folder. In a bundle's own modules, the default is that bundle. */
export type Source = string | URL | Bundle;

export type Backend = "webgpu" | "webnn";

/** WebNN's `MLTensor`, which TypeScript's own libraries lack. */
export interface MLTensor {
  readonly dataType: string;
  readonly shape: readonly number[];
  destroy(): void;
}

export interface LoadOptions {
  /** The default is WebGPU. Of a list, the first that supports the model here is taken. */
  backend?: Backend | readonly Backend[];
  /** For WebNN's context. */
  powerPreference?: "default" | "high-performance" | "low-power";
  /** For WebNN's context: false asks for the CPU. */
  accelerated?: boolean;
  /** For WebNN's context, in browsers that follow an earlier draft of the specification. */
  deviceType?: "cpu" | "gpu" | "npu";
  /**
   * Whether WebNN computes an fp16 program's short products in float16, as an NPU needs. The default
   * is to do so for "low-power" or "npu". `features` then has "float16".
   */
  float16?: boolean;
  /** Run on this device, with whatever features it has. The model never destroys it. */
  device?: GPUDevice;
  /** The default is the first that was bundled. */
  precision?: Precision;
  /** Use the kernels made for CPU adapters. The default is to do so on a fallback adapter. */
  software?: boolean;
  /** Use the kernels made for a GPU of about this many cores. The default is to time the device. */
  cores?: number;
  /** With false, `load` waits for the fastest kernels, and no run uses others. See `optimised`. */
  quickStart?: boolean;
  /** Makes every request for the bundle's files, for instance with credentials. */
  fetch?: (url: string, init: RequestInit) => Promise<Response>;
  /** With false, nothing is kept for the next visit, and nothing that was kept is used. */
  store?: boolean;
  onProgress?: (progress: Progress) => void;
  signal?: AbortSignal;
}

export interface Model {
  readonly name: string;
  readonly backend: Backend;
  /** Why each backend that was listed before it was not taken. */
  readonly refusals: Readonly<Partial<Record<Backend, string>>>;
  /** Absent on WebNN. */
  readonly device: GPUDevice;
  /** On WebNN, its `MLContext`. */
  readonly context?: any;
  readonly inputs: readonly Port[];
  readonly outputs: readonly Port[];
  readonly precision: Precision;
  /** Every precision in the bundle. */
  readonly precisions: readonly Precision[];
  /** The optional WebGPU features that the chosen kernels use. */
  readonly features: readonly string[];
  /** Why the device's matrix units go unused although the bundle has kernels for them, or null. */
  readonly fallback: string | null;
  /** The number of cores that they were made for. */
  readonly cores: number;
  /** Whether they were made for a CPU adapter. */
  readonly software: boolean;
  /**
   * Settles once runs use the fastest kernels. Until then they use a few that layers share, which
   * compile sooner and may round differently.
   */
  readonly optimised: Promise<void>;
  readonly dispatchCount: number;
  readonly shaderCount: number;
  /** `references` is what `verify` downloads, or null if the bundle has none. */
  readonly bytes: { weights: number; gpu: number; references: number | null };
  /**
   * Of a model of several networks, each by itself. The model's own ports are named
   * `program.tensor`. Destroying one destroys all.
   */
  readonly programs: Readonly<Record<string, Model>>;
  /** Class names, if the bundle has them. */
  readonly labels: readonly string[];

  /**
   * The work is on the device's queue when this returns, so inputs can be reused at once and
   * runs may overlap. The promise settles when the GPU has finished.
   */
  run(inputs: Inputs, options?: { outputs?: "cpu" }): Promise<Shaped<Float32Array | Int32Array>[]>;
  /** Leave the results on the GPU, in new buffers that the caller destroys. */
  run(inputs: Inputs, options: { outputs: "gpu" }): Promise<Shaped<GPUBuffer>[]>;
  /** On WebNN, leave the results on the device, in new tensors that the caller destroys. */
  run(inputs: Inputs, options: { outputs: "tensor" }): Promise<MLTensor[]>;
  /** Leave the results in the caller's buffers, which need `COPY_DST` usage and gain a `shape`. */
  run<T extends GpuTensor>(
    inputs: Inputs,
    options: { outputs: readonly T[] },
  ): Promise<Shaped<T>[]>;

  /** Go back to the initial state, after the runs already started. Harmless if there is none. */
  reset(): void;

  /** Free every buffer, and the device if `load` made it. Runs in flight reject. */
  destroy(): void;
}

export type ErrorCode = "unsupported" | "download" | "format" | "usage" | "gpu" | "lost";

export class WgtorchError extends Error {
  constructor(code: ErrorCode, message: string);
  readonly code: ErrorCode;
  /** Whether a generator refused a prompt for its length, as when a conversation fills the context. */
  readonly tooLong: boolean;
}

/** A device with those of the adapter's features and limits that models can use. */
export function requestDevice(options?: GPURequestAdapterOptions): Promise<GPUDevice>;

/** Read a bundle's manifest, and nothing more. It needs no GPU. */
export function openBundle(source?: Source, options?: LoadOptions): Promise<Bundle>;

export function load(source?: Source, options?: LoadOptions): Promise<Model>;

/** A bundle that this browser keeps for later visits, in whole or in part. */
export interface StoredModel {
  url: string;
  /** Null until it has loaded once. */
  name: string | null;
  bytes: number;
}

export function listStored(): Promise<StoredModel[]>;

/** Resolves to whether anything was stored of the bundle in this folder. */
export function deleteStored(folder: string | URL): Promise<boolean>;
