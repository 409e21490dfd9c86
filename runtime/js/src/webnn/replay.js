// From a list of MLGraphBuilder calls to a graph. No operator is known here.

/** @import { Descriptor, Graph, Node } from "./format.js" */

import { attempt, need, WgtorchError } from "../errors.js";

/** The specification's names for operands that are passed by position, in their order. */
const OPERANDS =
  "condition trueValue falseValue a b input inputs filter indices updates scale zeroPoint".split(
    " ",
  );
/** @type {Record<string, any>} */
export const ARRAYS = {
  float32: Float32Array,
  float16: /** @type {any} */ (globalThis).Float16Array,
  int32: Int32Array,
};

/** @param {Graph} graph @param {Node} node */
const blame = ({ calls }, { call, op }) =>
  `This device's WebNN cannot run ${call === null ? op : calls[call]}`;

/** @param {any} value @returns {number[]} */
const nodesIn = (value) =>
  value && typeof value === "object"
    ? "node" in value
      ? [value.node]
      : Object.values(value).flatMap(nodesIn)
    : [];

/** The nodes that these need, in order. @param {Graph} graph @param {number[]} wanted */
function needed({ nodes }, wanted) {
  const live = new Set(wanted);
  for (const number of live) for (const operand of nodesIn(nodes[number].args)) live.add(operand);
  return [...live].sort((a, b) => a - b);
}

/** Name every call that `opSupportLimits()` rules out. @param {Graph} graph @param {number[]} wanted @param {any} limits */
export function checkLimits(graph, wanted, limits) {
  /** @param {any} limit @param {Node} operand */
  const lacks = (limit, { type, shape: { length } }) => {
    if (limit?.dataTypes && !limit.dataTypes.includes(type)) return `takes no ${type}`;
    return (
      (length < limit?.rankRange?.min || length > limit?.rankRange?.max) &&
      `takes no rank ${length}`
    );
  };
  /** @param {Node} node */
  const reason = (node) => {
    const own = limits[node.op === "scalar" ? "constant" : node.op];
    if (!own) return "is missing";
    const names = OPERANDS.filter((name) => name in own);
    const named = node.args.flatMap((argument, at) =>
      argument.constructor === Object && !("node" in argument)
        ? Object.entries(argument)
        : [[names[at], argument]],
    );
    const operands = named.flatMap(([name, value]) =>
      nodesIn(value).map((number) => lacks(own[name], graph.nodes[number])),
    );
    return [...operands, lacks(own.output ?? own, node)].find(Boolean);
  };
  const problems = needed(graph, wanted).flatMap((number) => {
    const node = graph.nodes[number];
    const found = reason(node);
    return found ? [`${blame(graph, node)}: ${node.op} ${found}.`] : [];
  });
  need(!problems.length, [...new Set(problems)].join("\n"), "unsupported");
}

/**
 * A graph whose outputs, `out0` and so on, are the wanted nodes.
 * @param {any} context @param {Graph} graph @param {number[]} wanted
 * @param {Uint8Array<ArrayBuffer>[]} arrays @param {number[]} sizes
 */
export async function build(context, graph, wanted, arrays, sizes) {
  const builder = new /** @type {any} */ (globalThis).MLGraphBuilder(context);
  /** @type {any[]} */
  const operands = [];
  /** Those that are read. @type {Map<string, Descriptor>} */
  const inputs = new Map();
  /** @param {any} value @returns {any} */
  const real = (value) => {
    if (typeof value !== "object") return value;
    if (Array.isArray(value)) return value.map(real);
    if ("node" in value) return operands[value.node];
    if ("row" in value) return sizes[value.row];
    if ("number" in value) return Number(value.number);
    return Object.fromEntries(Object.entries(value).map(([key, item]) => [key, real(item)]));
  };
  /** @param {Node} node */
  const make = ({ op, args, type, shape }) => {
    const descriptor = { dataType: type, shape: real(shape) };
    if (op === "constant") {
      const bytes = arrays[args[0]];
      const widens = args[1] === "float16" && type === "float32";
      const data = widens ? new Float32Array(new ARRAYS.float16(bytes.buffer)) : bytes;
      return builder.constant(descriptor, data);
    }
    if (op === "scalar")
      return builder.constant(descriptor, (ARRAYS[type] ?? Uint8Array).of(real(args[0])));
    if (op === "input") inputs.set(args[0], descriptor);
    const operand =
      op === "input" ? builder.input(args[0], descriptor) : builder[op](...real(args));
    need(
      `${operand.shape}` === `${descriptor.shape}`,
      `it gives [${operand.shape}], not [${descriptor.shape}]`,
    );
    return operand;
  };
  for (const number of needed(graph, wanted)) {
    const node = graph.nodes[number];
    operands[number] = attempt("unsupported", blame(graph, node), () => make(node));
  }
  // An output must be computed, and be no other output.
  const results = wanted.map((number, at) => {
    const given = ["input", "constant", "scalar"].includes(graph.nodes[number].op);
    return given || wanted.indexOf(number) < at
      ? builder.identity(operands[number])
      : operands[number];
  });
  /** @type {Descriptor[]} */
  const outputs = results.map(({ dataType, shape }) => ({ dataType, shape: [...shape] }));
  const built = await builder.build(named(results)).catch((/** @type {Error} */ error) => {
    throw new WgtorchError(
      "unsupported",
      `This device's WebNN cannot build the graph: ${error.message}`,
    );
  });
  return { built, inputs, outputs };
}

/** @param {unknown[]} outputs */
export const named = (outputs) => Object.fromEntries(outputs.map((each, at) => [`out${at}`, each]));
