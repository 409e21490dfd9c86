import type { Model } from "./wgtorch.js";

/** One tensor that a dispatch computed, against PyTorch's. */
export interface Check {
  /** In a model of several networks, the one that this is in. */
  program?: string;
  dispatch: number;
  kernel: string;
  /** The calls of the program whose work the dispatch does. */
  calls: { index: number; op: string; module: string }[];
  /** The tensor's index in the program's values. */
  value: number;
  shape: number[];
  /**
   * Relative L2, accumulated from the inputs, or else the relative error of `element`.
   * Infinite if a NaN or infinity is out of place.
   */
  error: number;
  tolerance: number;
  /** The row-major position of an element that fails although the tensor as a whole passes. */
  element: number | null;
  /** Whether neither side has a finite element, so that nothing was compared. */
  blank: boolean;
  ok: boolean;
}

export interface Report {
  /** False too if nothing could be compared in a program's last result: see `blank`. */
  ok: boolean;
  checks: Check[];
  firstFailure: Check | null;
  /** Results left out: they follow a near tie, as in an argmax, that may rightly go either way. */
  unjudged: number;
}

/**
 * Run the bundle's reference inputs one dispatch at a time on the model's device, and compare
 * every result with the bundled references. `model.run` rejects until this has settled.
 * A model's state is afterwards as it was. Each of several programs is checked on the inputs that
 * PyTorch gave it, and has its own progress.
 */
export function verify(
  model: Model,
  options?: { onProgress?: (progress: { checked: number; total: number }) => void },
): Promise<Report>;
