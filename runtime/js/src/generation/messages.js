// Fits a conversation to a template that knows nothing of content parts, or of tools.

/** @import { Inputs } from "./templates.js" */
/** @typedef {(inputs: Inputs) => string} Render */

import { need } from "../errors.js";

const PROBE = "wgtorch-probe";
const HOW = 'To call one, write <tool_call>{"name": NAME, "arguments": ARGUMENTS}</tool_call>';

/**
 * A message's parts are joined, if the template would fail on them, drop them or print them.
 * @param {Inputs} inputs @param {Render} render
 */
export function withParts(inputs, render) {
  /** @type {Inputs[]} */
  const messages = inputs.messages;
  const listed = messages.filter(({ content }) => Array.isArray(content));
  for (const each of listed) {
    const problem = `Message ${messages.indexOf(each)} has a part that is not {type: "text", text}`;
    for (const part of each.content) {
      need((part?.type ?? "text") === "text", `${problem}: this model reads no ${part?.type}.`);
      need(typeof part?.text === "string", `${problem}.`);
    }
  }
  if (!listed.length) return inputs;
  /** @param {(message: Inputs) => unknown} content */
  const changed = (content) => ({
    ...inputs,
    messages: messages.map((m) => (Array.isArray(m.content) ? { ...m, content: content(m) } : m)),
  });
  const probe = changed(() => [{ type: "text", text: PROBE }]);
  const probed = tried(render, probe) ?? "";
  const printed = probed.includes(`'${PROBE}'`) || probed.includes(`"${PROBE}"`);
  return probed.split(PROBE).length > listed.length && !printed ? inputs : changed(textOf);
}

/** @param {Inputs} inputs @param {Render} render */
export function ignoresTools(inputs, render) {
  if (!inputs.tools?.length) return false;
  const short = { ...inputs, messages: [{ role: "user", content: PROBE }] };
  const [given, bare] = [tried(render, short), tried(render, { ...short, tools: null })];
  // A template may write the time.
  return given !== null && given.length === bare?.length;
}

/** Tools, calls and results are written into the messages, in Hermes' format. @param {Inputs} inputs */
export function withToolsAsText(inputs) {
  /** @type {{role: string, content: string}[]} */
  const messages = [];
  for (const each of inputs.messages) {
    let content = textOf(each);
    for (const call of each.tool_calls ?? []) {
      const { name = null, arguments: given = null } = call.function ?? call;
      content += `<tool_call>${JSON.stringify({ name, arguments: given })}</tool_call>`;
    }
    const [last, result] = [messages.at(-1), `<tool_response>${content}</tool_response>`];
    if (each.role !== "tool") messages.push({ role: each.role, content });
    else if (last?.role === "user") last.content += `\n${result}`;
    else messages.push({ role: "user", content: result });
  }
  const tools = inputs.tools.map((/** @type {Inputs} */ t) => JSON.stringify(t.function ?? t));
  // Not every template allows a system message.
  const offer = ["You can call these tools:", ...tools, HOW].join("\n");
  messages[0].content = `${offer}\n\n${messages[0].content}`;
  return { ...inputs, messages };
}

/** @param {Inputs} message @returns {string} */
function textOf({ content = "" }) {
  if (Array.isArray(content)) return content.map(({ text }) => text).join("");
  return typeof content === "string" ? content : JSON.stringify(content);
}

/** @param {Render} render @param {Inputs} inputs */
function tried(render, inputs) {
  try {
    return render(inputs);
  } catch {
    return null;
  }
}
