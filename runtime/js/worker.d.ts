// The same functions, with each model in a worker of its own, so that the page never waits for it.
// GPU objects cannot leave the worker. A stream reports a bad request at its first step.

import type { Generator, GeneratorOptions } from "./generate.js";
import type { Answers, Pipeline } from "./pipeline.js";
import type { verify as verifyHere } from "./verify.js";
import type { LoadOptions, Model, Source } from "./wgtorch.js";

export type WorkerOptions = Omit<LoadOptions, "device">;

export type WorkerModel = Omit<Model, "device" | "programs" | "reset"> & {
  readonly programs: Readonly<Record<string, WorkerModel>>;
  reset(): Promise<void>;
};

export type WorkerGenerator = Omit<Generator, "model" | "encode" | "decode"> & {
  readonly model: WorkerModel;
  encode(text: string): Promise<number[]>;
  decode(ids: number[]): Promise<string>;
};

export function load(source?: Source, options?: WorkerOptions): Promise<WorkerModel>;

export function loadGenerator(
  source?: Source,
  options?: Omit<GeneratorOptions, "device">,
): Promise<WorkerGenerator>;

export function pipeline<Name extends keyof Answers = never>(
  source?: Source,
  options?: Omit<GeneratorOptions, "device">,
): Promise<Pipeline<[Name] extends [never] ? any : Answers[Name], WorkerModel, WorkerGenerator>>;

export function verify(
  model: WorkerModel,
  options?: Parameters<typeof verifyHere>[1],
): ReturnType<typeof verifyHere>;
