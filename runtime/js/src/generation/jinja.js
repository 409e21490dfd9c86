// Hugging Face's Jinja, with Python's way of writing and comparing values. A model was trained on
// what Python wrote: `True`, `None` and `{'a': 1}`, where the library writes `true`, nothing and JSON.

/** @typedef {typeof import("@huggingface/jinja")} Library */
/** One of the interpreter's. @typedef {{type: string, value: any}} Value */

const STATEMENT = /^(If|For|Set|Comment|Macro|Break|Continue|StringLiteral|\w+Statement)$/;
const OF_TEXT = ["string", "trim", "lower", "upper", "title", "capitalize", "replace"];
const SPACE = "[\\p{White_Space}\\x1c-\\x1f]";
const EDGES = new RegExp(`^${SPACE}+|(?<!${SPACE})${SPACE}+$`, "gu");
/** @type {Record<string, string>} */
const ESCAPES = { "\n": "\\n", "\r": "\\r", "\t": "\\t", "\\": "\\\\" };
/** The types that pass a test in Python alone. @type {Record<string, string[]>} */
const ALSO = {
  iterable: ["ObjectValue", "TupleValue", "UndefinedValue"],
  number: ["BooleanValue"],
};

/**
 * @param {Library} library @param {string} source
 * @returns {(variables: Record<string, unknown>) => string}
 */
export function compile(library, source) {
  const { parsed } = new library.Template(source);
  markOutputs(parsed);
  const Interpreter = asPython(library.Interpreter);
  /** The library keeps its own globals to itself. @param {string} name */
  const lent = (name) => {
    const call = new library.Template(`{{ ${name}(*given) | tojson }}`);
    return (/** @type {unknown[]} */ ...given) => JSON.parse(call.render({ given }));
  };
  const globals = {
    ...{ true: true, false: false, none: null, True: true, False: false, None: null },
    range: lent("range"),
    strftime_now: lent("strftime_now"),
    raise_exception: lent("raise_exception"),
  };
  return (variables) => {
    const environment = new library.Environment();
    for (const entry of Object.entries({ ...globals, ...variables })) environment.set(...entry);
    return new Interpreter(environment).run(parsed).value;
  };
}

/** Each `{{ x }}` becomes `{{ x | string }}`. @param {any} block */
function markOutputs(block) {
  for (const nodes of [block.body, block.alternate, block.defaultBlock]) {
    for (const [at, operand] of nodes?.entries() ?? []) {
      const filter = { type: "Identifier", value: "string" };
      if (STATEMENT.test(operand.type)) markOutputs(operand);
      else nodes[at] = { type: "FilterExpression", operand, filter };
    }
  }
}

/** @param {any} Base */
const asPython = (Base) =>
  class extends Base {
    /** @param {unknown} environment */
    constructor(environment) {
      super(environment);
      this.text = (/** @type {string} */ value) => super.evaluate({ type: "StringLiteral", value });
      this.truth = (/** @type {boolean} */ holds) => this.text(holds ? "yes" : "").__bool__();
    }

    /** @param {any} node @param {unknown} scope @returns {any} */
    evaluate(node, scope) {
      if (node?.type === "Evaluated") return node.value;
      if (node?.type === "FilterExpression") return this.#filtered(node, scope);
      if (node?.type === "TestExpression" && node.test.value in ALSO) {
        const value = this.evaluate(node.operand, scope);
        if (ALSO[node.test.value].includes(value.type)) return this.truth(!node.negate);
        return super.evaluate({ ...node, operand: { type: "Evaluated", value } }, scope);
      }
      const operator = node?.type === "BinaryExpression" && node.operator.value;
      if (!["~", "==", "!="].includes(operator)) return super.evaluate(node, scope);
      const [left, right] = [node.left, node.right].map((side) => this.evaluate(side, scope));
      if (operator === "~") return this.text(str(left) + str(right));
      return this.truth(equal(left, right) === (operator === "=="));
    }

    /** @param {any} node @param {unknown} scope */
    #filtered(node, scope) {
      const { callee = node.filter, args } = node.filter;
      let value = this.evaluate(node.operand, scope);
      if (OF_TEXT.includes(callee.value)) value = this.text(str(value));
      if (callee.value === "trim" && !args) return this.text(value.value.replace(EDGES, ""));
      if (callee.value === "join" && Array.isArray(value.value)) {
        const items = value.value.map((/** @type {Value} */ each) => this.text(str(each)));
        value = new value.constructor(items);
      }
      const result = super.evaluate({ ...node, operand: { type: "Evaluated", value } }, scope);
      return callee.value === "tojson" ? this.text(withPythonFloats(result.value)) : result;
    }
  };

/** @param {Value} value @returns {string} */
function str(value) {
  if (value.type === "UndefinedValue") return "";
  return value.type === "StringValue" ? value.value : repr(value);
}

/** @param {Value} given @returns {string} */
function repr({ type, value }) {
  if (type === "StringValue") return quoted(value);
  if (type === "BooleanValue") return value ? "True" : "False";
  if (type === "FloatValue") return float(value);
  if (type === "ArrayValue") return `[${value.map(repr).join(", ")}]`;
  if (type === "TupleValue") return `(${value.map(repr).join(", ")})`;
  if (!(value instanceof Map)) return String(value ?? "None");
  return `{${Array.from(value, ([key, each]) => `${quoted(key)}: ${repr(each)}`).join(", ")}}`;
}

/** @param {string} text */
function quoted(text) {
  const quote = text.includes("'") && !text.includes('"') ? '"' : "'";
  const escaped = text.replace(/(?! )[\p{C}\p{Z}\\]/gu, (character) => {
    const code = (character.codePointAt(0) ?? 0).toString(16);
    const [letter, digits] = code.length > 4 ? ["U", 8] : code.length > 2 ? ["u", 4] : ["x", 2];
    return ESCAPES[character] ?? `\\${letter}${code.padStart(digits, "0")}`;
  });
  return quote + escaped.replaceAll(quote, `\\${quote}`) + quote;
}

/** @param {number} number */
function float(number) {
  if (Number.isInteger(number)) return number.toFixed(1);
  return Math.abs(number) < 1e-4 ? number.toExponential().replace(/-(\d)$/, "-0$1") : `${number}`;
}

/** @param {string} json */
const withPythonFloats = (json) =>
  json.replace(/"(?:\\.|[^"\\])*"|(\d[\d.]*e-\d+|\d+\.\d+(?![\de]))/g, (all, number) =>
    number ? float(Number(number)) : all,
  );

/** @param {Value} a @param {Value} b @returns {boolean} */
function equal(a, b) {
  if ([a, b].every(({ value }) => ["number", "boolean"].includes(typeof value))) {
    return Number(a.value) === Number(b.value);
  }
  if (a.type !== b.type || typeof a.value !== "object")
    return a.type === b.type && a.value === b.value;
  const others = new Map(b.value.entries());
  const same = (/** @type {[unknown, Value]} */ [key, each]) =>
    others.has(key) && equal(each, others.get(key));
  const entries = [...a.value.entries()];
  return entries.length === others.size && entries.every(same);
}
