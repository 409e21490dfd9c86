// The same functions, with each model in a worker of its own, so that the page never waits for it.
// GPU objects cannot leave the worker. A stream reports a bad request at its first step.

import type { Generator } from "./generate.js";
import type { Answers, Pipeline } from "./pipeline.js";
import type { verify as verifyHere } from "./verify.js";
import type { LoadOptions, Model, Source } from "./wgtorch.js";

export type WorkerOptions = Omit<LoadOptions, "device">;

export type WorkerModel = Omit<Model, "device" | "programs"> & {
  readonly programs: Readonly<Record<string, WorkerModel>>;
};

export type WorkerGenerator = Omit<Generator, "model" | "decode"> & {
  readonly model: WorkerModel;
  decode(ids: number[]): Promise<string>;
};

export function load(source?: Source, options?: WorkerOptions): Promise<WorkerModel>;

export function loadGenerator(source?: Source, options?: WorkerOptions): Promise<WorkerGenerator>;

export function pipeline<Name extends keyof Answers = never>(
  source?: Source,
  options?: WorkerOptions,
): Promise<Pipeline<[Name] extends [never] ? any : Answers[Name]>>;

export function verify(
  model: WorkerModel,
  options?: Parameters<typeof verifyHere>[1],
): ReturnType<typeof verifyHere>;
