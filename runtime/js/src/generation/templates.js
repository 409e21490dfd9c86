// Conversations to text, as wgtorch/tasks/generation/templates.py does it.

/** @import * as Format from "../format.js" */
/** @import { Library } from "./jinja.js" */

import { attempt, need } from "../errors.js";
import { compile } from "./jinja.js";

/** @typedef {Record<string, any>} Inputs */

const REASONING = ["reasoning_content", "thinking", "reasoning"];

/** @param {Format.Tokenizing} facts @returns {Record<string, string>} */
export const templatesOf = ({ chatTemplate, namedTemplates }) => ({
  ...(chatTemplate && { default: chatTemplate }),
  ...namedTemplates,
});

/**
 * What a template sees of a request, as plain data in the form that transformers gives it.
 * @param {unknown} messages @param {Inputs} [variables] @returns {Inputs}
 */
export function templateInputs(messages, variables) {
  need(
    Array.isArray(messages) && messages.length && messages.every((each) => each?.role),
    'messages must be an array such as [{role: "user", content: "Hello"}].',
  );
  const copy = () => JSON.parse(JSON.stringify({ ...variables, messages }));
  const given = attempt("usage", "A chat template takes JSON data", copy);
  const known = { add_generation_prompt: true, tools: null, documents: null, ...given };
  need(
    !known.continue_final_message,
    "continue_final_message is not followed: give the text so far to complete().",
  );
  const tools = known.tools ?? [];
  const schemas = Array.isArray(tools) && tools.every((tool) => tool && typeof tool === "object");
  need(schemas, "tools must be an array of JSON schemas.");
  known.messages = known.messages.map((/** @type {Inputs} */ each, /** @type {number} */ at) => {
    const said = Object.fromEntries(Object.entries(each).filter(([, value]) => value !== null));
    need("content" in said || "tool_calls" in said, `Message ${at} has no content.`);
    // Templates read a model's reasoning under one name or another.
    const name = REASONING.find((name) => name in said);
    return name ? { thinking: said[name], ...said, reasoning_content: said[name] } : said;
  });
  return known;
}

/**
 * What writes a conversation in the model's own format, up to where its reply begins.
 * @param {Format.Tokenizing} facts @param {Library | null} library
 * @returns {(inputs: Inputs) => string}
 */
export function renderer(facts, library) {
  const templates = templatesOf(facts);
  /** @type {Record<string, ReturnType<typeof compile>>} */
  const compiled = {};
  return (inputs) => {
    need(library, "This model has no chat template, so it can only continue a prompt.");
    const usual = inputs.tools && templates.tool_use ? "tool_use" : "default";
    const [name, names] = [inputs.chat_template || usual, Object.keys(templates)];
    need(
      names.includes(name),
      `This model has no chat template named "${name}": ` +
        `set the variable chat_template to one of ${names.join(", ")}.`,
    );
    return attempt("usage", "The model's chat template refuses this", () => {
      compiled[name] ??= compile(library, templates[name]);
      return compiled[name]({ ...facts.specialTokens, ...inputs });
    });
  };
}
