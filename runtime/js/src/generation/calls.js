// The text of a tool call as a name and its arguments, as wgtorch/tasks/generation/calls.py reads it.

/** @import { ToolCall } from "../../generate.js" */
/** @typedef {Map<string, any>} Tools The schema of each one's arguments, by its name. */

import { need } from "../errors.js";
import { meant } from "./keywords.js";

/** Where other APIs, such as MCP, or a bare schema have a tool's arguments. */
const NOT_PARAMETERS = ["input_schema", "inputSchema", "schema", "arguments", "properties"];
const STRING = String.raw`"(?:[^"\\]|\\.)*"`;
const BETWEEN_VALUES = new RegExp(String.raw`(${STRING})|(?<=[}\]])\s*;?\s*(?=[{[])`, "gs");
const NAMED = /^([\w.-]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*(\{.*)$/s;
const FUNCTION = /<function=([^>\n]+)>(.*?)<\/function>/gs;
const PARAMETER = /<parameter=([^>\n]+)>\n?(.*?)\n?<\/parameter>/gs;
const GEMMA = /^call:([\w.-]+)(\{.*)$/s;
const GEMMA_PART = new RegExp(
  String.raw`(<\|"\|>|<escape>)(.*?)\1|${STRING}|(?<=[{,])\s*([^\s"<:,{}[\]]+)(?=\s*:)`,
  "gs",
);
const PYTHON_PART =
  /("""|'''|"|')((?:\\.|[^\\])*?)\1|([\p{L}_][\p{L}\d_.-]*)\s*([(=])?|[-+]?\.?\d[\d.]*(?:e[-+]?\d+)?|,(?=\s*[)\]}])|[()]/gisu;
const ESCAPE = /\\(?:(x[\da-fA-F]{2}|u[\da-fA-F]{4}|U[\da-fA-F]{8})|(.))/gs;
/** @type {Record<string, string>} */
const ESCAPED = { n: "\n", t: "\t", r: "\r", "\n": "", "\\": "\\", '"': '"', "'": "'" };

/** @param {unknown} tools @returns {Tools} */
export function parametersOf(tools) {
  const functions = (Array.isArray(tools) ? tools : []).map((tool) => tool?.function ?? tool);
  const named = functions.filter((each) => each?.name);
  for (const each of named) {
    const key = NOT_PARAMETERS.find((other) => other in each);
    const problem = `The tool ${each.name} has ${key}, which is not read: rename it to parameters.`;
    need(!key || "parameters" in each, problem);
  }
  const nothing = { type: "object", properties: {} };
  const given = (/** @type {any} */ each) => Object.keys(each ?? {}).length && each;
  return new Map(named.map(({ name, parameters }) => [name, given(parameters) || nothing]));
}

/** For a call of any of the tools, or else for the answer, if that has a schema. @param {unknown} schema @param {Tools} tools */
export function schemaWithCalls(schema, tools) {
  /** @type {Record<string, unknown>} */
  const $defs = schema ? { answer: moved(meant(schema, "The schema"), "#/$defs/answer") } : {};
  const calls = [...tools].map(([name, parameters], number) => {
    const [$ref, closed] = [`#/$defs/tool${number}`, { additionalProperties: false }];
    meant(parameters, `The schema of ${name}`);
    const whole = { type: "object", ...(parameters.properties && closed), ...parameters };
    $defs[`tool${number}`] = moved(whole, $ref);
    const properties = { name: { const: name }, arguments: { $ref } };
    return { type: "object", properties, required: Object.keys(properties), ...closed };
  });
  return { anyOf: [...(schema ? [{ $ref: "#/$defs/answer" }] : []), ...calls], $defs };
}

/** Its references to its own parts still hold. @param {any} schema @param {string} place @returns {any} */
function moved(schema, place) {
  if (Array.isArray(schema)) return schema.map((each) => moved(each, place));
  if (!schema || typeof schema !== "object") return schema;
  const entries = Object.entries(schema).flatMap(([key, each]) => {
    if (typeof each !== "string") return [[key, moved(each, place)]];
    if (key === "$id" || key === "$schema") return [];
    return [[key, key === "$ref" && each.startsWith("#") ? place + each.slice(1) : each]];
  });
  return Object.fromEntries(entries);
}

/**
 * None of them, unless the whole text is calls. One that is not `marked` may be an answer, so it
 * must name a tool and have arguments.
 * @param {string} text @param {Tools} tools @param {boolean} marked
 */
export function callsIn(text, tools, marked) {
  try {
    const calls = parsed(text.trim(), tools).map((each) => callOf(each, marked));
    return marked || calls.every((each) => tools.has(each.function.name)) ? calls : [];
  } catch {
    return [];
  }
}

/** Of JSON so far. A closing marker there is part of an argument. @param {string} text */
export const isInsideAString = (text) =>
  /^\s*[{[]/.test(text) && text.replace(new RegExp(STRING, "gs"), "").includes('"');

/** @param {any} written @param {boolean} marked @returns {ToolCall} */
function callOf(written, marked) {
  const call = written.function ?? written;
  // Any other key may hold the arguments, which must not be taken for none.
  const plain = marked && Object.keys(call).every((key) => ["name", "id", "type"].includes(key));
  const { name, parameters = plain ? {} : null, arguments: given = parameters } = call;
  const found = typeof given === "string" ? JSON.parse(given) : given;
  if (typeof name !== "string" || Object.getPrototypeOf(found) !== Object.prototype) {
    throw new SyntaxError(name);
  }
  // Mistral's templates insist on nine letters or digits.
  const id = crypto.randomUUID().replaceAll("-", "").slice(-9);
  return { id, type: "function", function: { name, arguments: found } };
}

/** @param {string} text @param {Tools} tools @returns {unknown[]} */
function parsed(text, tools) {
  if (text.startsWith("<function=")) {
    return only(FUNCTION, text).map(([name, body]) => fromXml(name, body, tools));
  }
  const [gemma, named] = [GEMMA.exec(text), NAMED.exec(text)];
  if (gemma) {
    const json = gemma[2].replace(GEMMA_PART, (all, quote, string, key) =>
      quote || key ? JSON.stringify(quote ? string : key) : all,
    );
    return [{ name: gemma[1], arguments: json }];
  }
  if (named) return [{ name: named[1], arguments: named[2] }];
  const isJson = /^\[?\s*\{/.test(text);
  const listed = (isJson ? text : fromPython(text)).replace(BETWEEN_VALUES, (_, string) =>
    // Models write line breaks in strings as they are.
    string ? string.replace(/[\n\r\t]/g, (/** @type {string} */ c) => quoted(c)) : ",",
  );
  return JSON.parse(`[${listed}]`).flat();
}

/** @param {string} text */
const quoted = (text) => JSON.stringify(text).slice(1, -1);

/** The groups of each match, in a text that has nothing else. @param {RegExp} pattern @param {string} text */
function only(pattern, text) {
  if (text.replace(pattern, "").trim()) throw new SyntaxError(text);
  return Array.from(text.matchAll(pattern), (found) => found.slice(1));
}

/** @param {string} name @param {string} body @param {Tools} tools */
function fromXml(name, body, tools) {
  if (body.trimStart().startsWith("{")) return { name, arguments: body }; // Llama 3.1's form.
  const whole = tools.get(name);
  const pairs = only(PARAMETER, body).map(([key, text]) => [
    key,
    typed(text, optionsOf(whole?.properties?.[key], whole)),
  ]);
  return { name, arguments: Object.fromEntries(pairs) };
}

/** A schema, and those that it is made of or refers to. @param {any} schema @param {any} whole */
function optionsOf(schema, whole) {
  const found = new Set([schema]);
  for (const each of found) {
    for (const part of ["anyOf", "oneOf", "allOf"].flatMap((key) => each?.[key] ?? [])) {
      found.add(part);
    }
    /** @type {string[] | undefined} */
    const path = each?.$ref?.split("/").slice(1);
    if (path) found.add(path.reduce((part, key) => part?.[key], whole));
  }
  return [...found];
}

/** XML has no quotes, so only the schema tells the text 12 from the number. @param {string} text @param {any[]} options */
function typed(text, options) {
  const listed = options.flatMap((each) => [each?.const, ...(each?.enum ?? [])]);
  const allows = (/** @type {string} */ type) => options.some((each) => each?.type?.includes(type));
  const nullable = allows("null") || options.some((each) => each?.nullable);
  const isNull = nullable && ["null", "None"].includes(text);
  if (listed.includes(text) || (!isNull && allows("string"))) return text;
  for (const json of [text, fromPython(text)]) {
    try {
      return JSON.parse(json);
    } catch {
      // It may be Python, or else it is a text.
    }
  }
  return text;
}

/** Python's literals, and calls with named arguments, as JSON. @param {string} text */
function fromPython(text) {
  /** @type {string[]} */
  const closers = [];
  return text.replace(PYTHON_PART, (all, quote, string, name, next) => {
    if (quote) return JSON.stringify(unescaped(string));
    if (next === "=") return `"${name}":`;
    if (next && closers.includes("}}")) return all; // An argument is a literal, and never a call.
    if (next || all === "(") {
      // Gemma 3 prints its calls.
      const call = name === "print" ? ["", ""] : [`{"name":"${name}","arguments":{`, "}}"];
      const [opener, closer] = next ? call : "[]";
      closers.push(closer);
      return opener;
    }
    if (name) return name === "None" ? "null" : name.replace(/^True$|^False$/, lowered);
    if (all === ")") return closers.pop() ?? all;
    return all === "," ? "" : String(Number(all));
  });
}

/** @param {string} text */
const lowered = (text) => text.toLowerCase();

/** @param {string} text */
const unescaped = (text) =>
  text.replace(ESCAPE, (all, code, letter) =>
    code ? String.fromCodePoint(Number.parseInt(code.slice(1), 16)) : (ESCAPED[letter] ?? all),
  );
