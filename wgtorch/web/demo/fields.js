// A further line of text that a view asks for, above its buttons.

import { byId, element } from "./dom.js";

/** @param {string} view Its card's id. @param {string} id @param {string} name */
export function addField(view, id, name) {
  const field = Object.assign(document.createElement("input"), { id, type: "text", dir: "auto" });
  const row = element("label", { className: "field" }, name, field);
  byId(view).querySelector(".toolbar")?.before(row);
  return field;
}

/** @param {HTMLInputElement} field */
export const labelsIn = ({ value }) =>
  value
    .split(/[,，、،]/)
    .map((label) => label.trim())
    .filter(Boolean);
