// What wgtorch/web/webnn.py writes.

import type { Check } from "../../verify.js";
import type { Plan, Transfer } from "../format.js";

export interface Descriptor {
  dataType: string;
  shape: readonly number[];
}

/**
 * A call of `MLGraphBuilder`. Within `args` and `shape`, `{node}` is an earlier result, `{row}` a
 * size, and `{number}` what JSON cannot spell. `call` indexes `Graph.calls`.
 */
export interface Node {
  op: string;
  args: any[];
  type: string;
  shape: any[];
  call: number | null;
}

/** Arrays by number: their bytes, and the files that fill them. */
export interface Arrays {
  sizes: number[];
  transfers: Transfer[];
}

/** Its input nodes are named `in0` and so on: the model's inputs, and then its state. */
export interface Graph extends Plan {
  nodes: Node[];
  calls: string[];
  results: number[];
  /** A node, if a run can fail. Each of its elements is not zero after that one of the `faults`. */
  flags: number[];
  faults: string[];
  states: { node: number; type: string; shape: number[]; initial: number | null }[];
  arrays: Arrays;
}

export interface Observation {
  value: number;
  node: number;
  call: Check["calls"][number];
  reference: number;
}

export interface Checks {
  shapes: number[][];
  given: number[];
  observations: Observation[];
  unjudged: number;
  references: Arrays;
}
