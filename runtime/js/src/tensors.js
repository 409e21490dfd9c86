// Checking what a caller gives as a run's inputs, or as the places for its results.

/** @import { GpuTensor, Port } from "../wgtorch.js" */
/** @import { FittedPort } from "./format.js" */
/** @typedef {"cpu" | "gpu" | readonly GpuTensor[]} Outputs */

import { need, WgtorchError } from "./errors.js";

/** @type {Record<string, number[]>} */
const RANGES = { bool: [0, 1], uint8: [0, 255], int8: [-128, 127] };

/** @param {Port} port */
export const arrayOf = (port) => (port.dtype.startsWith("float") ? Float32Array : Int32Array);

/** @param {Port} port */
export const title = ({ name, dtype, shape }) => `"${name}" (${dtype} [${shape.join(", ")}])`;

/** @param {any} value @returns {value is GpuTensor} */
export const isOnGpu = (value) =>
  "GPUBuffer" in globalThis && (value instanceof GPUBuffer || value?.buffer instanceof GPUBuffer);

/** The inputs in the model's order. @param {any} inputs @param {Port[]} ports */
export function arrange(inputs, ports) {
  const expected = `The model takes [${ports.map(title).join(", ")}]`;
  if (Array.isArray(inputs)) {
    need(inputs.length === ports.length, `${expected}, but got ${inputs.length} inputs.`);
    return Array.from(inputs);
  }
  const named = inputs && typeof inputs === "object" && !ArrayBuffer.isView(inputs);
  need(named && !isOnGpu(inputs), `${expected}, in an array or by name: run([x]).`);
  const names = Object.keys(inputs);
  const same = names.length === ports.length && ports.every(({ name }) => names.includes(name));
  need(same, `${expected}, but got the names ${JSON.stringify(names)}.`);
  return ports.map(({ name }) => inputs[name]);
}

/**
 * An earlier result brings its own shape. A fixed input takes any that has as many elements.
 * @param {any} input @param {Port} port
 */
export function unpack(input, port) {
  if (input?.data && !isOnGpu(input)) return { data: input.data, shape: input.shape ?? null };
  return { data: input, shape: port.varying && input?.shape };
}

/** An input as its buffer holds it. @param {any} input @param {FittedPort} port */
export function convert(input, port) {
  const Wanted = arrayOf(port);
  const kind = input?.constructor?.name ?? String(input);
  const problem = `Input ${title(port)} needs`;
  const listed = Array.isArray(input) || ArrayBuffer.isView(input);
  need(listed, `${problem} a typed array or a GPUBuffer, but got ${kind}.`);
  const values = /** @type {ArrayLike<unknown>} */ (input);
  const { length } = values;
  const hint = port.varying && !port.stated ? ": pass {data, shape} for another size" : "";
  const count = `${problem} ${port.length} elements, but got ${length}${hint}.`;
  need(length === port.length, count);
  const float = Wanted === Float32Array;
  if (float && input instanceof Float32Array) return input;
  // Raw pixels would run, and give nonsense.
  const integers = ArrayBuffer.isView(input) && !kind.startsWith("Float");
  need(!(float && integers), `${problem} floats, but got ${kind}.`);
  const [low, high] = RANGES[port.dtype] ?? [-(2 ** 31), 2 ** 31 - 1];
  const result = new Wanted(length);
  for (let index = 0; index < length; index++) {
    const item = values[index];
    const number = Number(item);
    const numeric = ["number", "bigint", "boolean"].includes(typeof item);
    if (!numeric || !(float || (Number.isInteger(number) && low <= number && number <= high))) {
      const wanted = float ? "numbers" : `integers from ${low} to ${high}`;
      throw new WgtorchError("usage", `${problem} ${wanted}, but element ${index} is ${item}.`);
    }
    result[index] = number;
    if (Number.isFinite(number) && !Number.isFinite(result[index])) {
      throw new WgtorchError(
        "usage",
        `${problem} float32's range, but element ${index} is ${item}.`,
      );
    }
  }
  return result;
}

/**
 * @param {GpuTensor} tensor @param {FittedPort} port
 * @param {"COPY_SRC" | "COPY_DST"} usage
 */
export function locate(tensor, port, usage) {
  const problem = `The buffer for ${title(port)}`;
  need(isOnGpu(tensor), `${problem} is not a GPUBuffer.`);
  const whole = tensor instanceof GPUBuffer;
  const { buffer, offset = 0 } = whole ? { buffer: tensor } : tensor;
  need(buffer.usage & GPUBufferUsage[usage], `${problem} needs ${usage} usage.`);
  const size = port.length * 4;
  const room = buffer.size - offset;
  need(room >= size, `${problem} needs ${size} bytes, but has ${room}.`);
  // More than padding to spare usually means a tensor of another shape. Where sizes vary, any may.
  const snug = room <= size + (port.varying ? 0 : 255);
  const hint = `pass ${port.varying ? "{data, shape}" : `{buffer, offset} to use ${size} of them`}`;
  need(!whole || port.stated || snug, `${problem} has ${room} bytes: ${hint}.`);
  return { buffer, offset };
}

/**
 * Not enumerable, so that a result is still just its elements.
 * @template {object} T @param {T} result @param {Port} port
 */
export function shaped(result, { shape }) {
  const property = { value: [...shape], writable: true, configurable: true };
  return /** @type {T & {shape: number[]}} */ (Object.defineProperty(result, "shape", property));
}

/** @param {Outputs} outputs @param {FittedPort[]} ports */
export function checkOutputs(outputs, ports) {
  if (outputs === "cpu" || outputs === "gpu") return;
  const choices = `"cpu", "gpu" or an array of ${ports.length} GPU buffers`;
  const listed = Array.isArray(outputs) && outputs.length === ports.length;
  need(listed, `options.outputs must be ${choices}.`);
  for (const [index, port] of ports.entries()) locate(outputs[index], port, "COPY_DST");
}
