// The sizes of one run, worked out from its inputs' shapes by the plan's table.

/** @import { Fit, Operation, Plan, Port } from "./format.js" */

import { WgtorchError } from "./errors.js";
import { title } from "./tensors.js";

/** @type {Record<Operation, (a: number, b: number) => number>} */
const OPERATIONS = {
  "+": (a, b) => a + b,
  "*": (a, b) => a * b,
  "//": (a, b) => Math.floor(a / b),
  min: Math.min,
  max: Math.max,
};

/** @param {Plan} plan */
export const tiersOf = ({ sizing, dispatches = [] }) => sizing?.tiers ?? [{ dispatches }];

/**
 * Throws if the plan does not take inputs of these shapes. `undefined` is the example's.
 * @param {Plan} plan @param {readonly (readonly number[] | undefined)[]} given
 * @returns {Omit<Fit, "quick">}
 */
export function fitShapes({ inputs, outputs, sizing, rows = [] }, given) {
  const shapes = inputs.map((port, index) => {
    const shape = given[index];
    if (shape === undefined) return port.shape;
    const [rank, listed] = [port.shape.length, Array.isArray(shape)];
    if (listed && shape.length === rank && shape.every(Number.isInteger)) return shape;
    const got = listed ? `[${shape.join(", ")}]` : shape;
    const problem = `needs an array of ${rank} integers as its shape, but got ${got}`;
    throw new WgtorchError("usage", `Input ${title(port)} ${problem}.`);
  });
  /** @param {number} input @param {number} axis */
  const refusal = (input, axis, length = "") => {
    const whose = given[input] ? "shape" : "no shape, and so the example's";
    const got = `Input "${inputs[input].name}" has ${whose} [${shapes[input].join(", ")}]`;
    const wanted = [length, sizing?.rules[input][axis]].filter(Boolean).join(": ");
    return new WgtorchError("usage", `${got}, but axis ${axis} must be ${wanted}.`);
  };

  const values = (sizing?.measures ?? []).map(({ input, axis, scale, offset, min, max }) => {
    const value = (shapes[input][axis] - offset) / scale;
    if (value % 1 || value < min || value > max) throw refusal(input, axis);
    return value;
  });
  for (const row of rows) {
    values.push(Array.isArray(row) ? OPERATIONS[row[0]](values[row[1]], values[row[2]]) : row);
  }
  /** @param {Port} port @param {number[] | undefined} rows @param {unknown} stated */
  const fitted = (port, rows, stated) => {
    const shape = rows?.map((row) => values[row]) ?? port.shape;
    return { ...port, shape, length: shape.reduce((a, b) => a * b, 1), stated: !!stated };
  };
  const fit = {
    values,
    tier: sizing?.tiers.findIndex(({ limit }) => values[sizing.work] <= limit) ?? 0,
    inputs: inputs.map((port, i) => fitted(port, sizing?.inputs[i], given[i])),
    outputs: outputs.map((port, i) => fitted(port, sizing?.outputs[i], port.varying)),
  };
  for (const [input, { shape }] of fit.inputs.entries()) {
    const axis = shape.findIndex((length, axis) => length !== shapes[input][axis]);
    if (axis >= 0) throw refusal(input, axis, `${shape[axis]}`);
  }
  return fit;
}
