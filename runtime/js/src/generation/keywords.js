// The keywords of JSON Schema that constrain a value.

import { need } from "../errors.js";

export const UNSUPPORTED =
  `not if oneOf contains uniqueItems multipleOf patternProperties propertyNames
  minProperties maxProperties dependencies dependentRequired dependentSchemas unevaluatedItems
  unevaluatedProperties $dynamicRef $recursiveRef`.split(/\s+/);
/** The keywords of each type. */
export const TYPES = {
  object: ["properties", "required", "additionalProperties"],
  array: ["items", "prefixItems", "additionalItems", "minItems", "maxItems"],
  string: ["minLength", "maxLength", "pattern", "format"],
  number: ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"],
  boolean: [],
  null: [],
};
const OF_TYPES = Object.values(TYPES).flat();
export const KEYWORDS = [
  ...UNSUPPORTED,
  ...OF_TYPES,
  "type",
  "enum",
  "const",
  "$ref",
  "anyOf",
  "allOf",
];
const REMARK = /^(\$|x-|(title|description|default|examples|definitions)$)/;

/**
 * The standard ignores unknown keys, so a wrapped schema or a sample reply would allow all.
 * @template {{}} T @param {T} schema @param {string} name
 */
export function meant(schema, name) {
  const keys = Object.keys(schema);
  const unknown = keys.filter((key) => !REMARK.test(key));
  need(
    !unknown.length || keys.some((key) => KEYWORDS.includes(key)),
    `${name} has the keys ${unknown.slice(0, 8).join(", ")}, and no keyword such as type or ` +
      "properties. Give the JSON schema itself, not a wrapper or an example",
  );
  return schema;
}
