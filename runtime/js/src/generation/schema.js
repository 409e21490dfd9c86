// A JSON schema as a grammar, every text of which fits it. An object has its properties in the
// schema's order and no others, and a pattern matches a whole string.

/** @import { Grammar, Range, Rule } from "./grammar.js" */
/** @typedef {Record<string, any>} Schema */

import { need } from "../errors.js";
import { KEYWORDS, meant, TYPES, UNSUPPORTED } from "./keywords.js";
import { fromRegex } from "./regex.js";

const LEAP_YEAR = String.raw`\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00`;
const DAY = String.raw`(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31`;
const DATE = String.raw`([1-9]\d{3}-(${DAY})|(${LEAP_YEAR})-02-29)`;
const CLOCK = String.raw`([01]\d|2[0-3]):[0-5]\d`;
const TIME = String.raw`${CLOCK}:[0-5]\d(\.\d{1,9})?(Z|[+-]${CLOCK})`;
const HOST = String.raw`([a-z\d](-?[a-z\d]){0,30}\.){1,3}[a-z]{2,12}`;
const OCTET = String.raw`(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)`;
/** @type {Record<string, string>} */
const FORMATS = {
  date: DATE,
  time: TIME,
  "date-time": `${DATE}T${TIME}`,
  hostname: HOST,
  email: String.raw`[\w+-]+(\.[\w+-]+)*@${HOST}`,
  uri: String.raw`[a-z][a-z\d+.-]*:[\w.~:/?@!$&'()*+,;=-]+`,
  uuid: String.raw`[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}`,
  ipv4: String.raw`${OCTET}(\.${OCTET}){3}`,
};
/** The decimals that a number with a bound may have. */
const MOST_DECIMALS = 9;

/** @param {Grammar} g @param {Schema} root */
export function fromSchema(g, root) {
  meant(root, "it");
  const [comma, quote] = [g.text(", "), g.text('"')];
  const anyCharacter = inString([[0, 0x10ffff]]);

  /** @param {Schema | boolean} schema @returns {Rule} */
  function value(schema) {
    if (schema === false) return g.none;
    need(schema === true || (schema && typeof schema === "object"), `${schema} is not a schema`);
    const own = constraintsOf(schema);
    const refused = UNSUPPORTED.filter((key) => key in own);
    need(!refused.length, `${refused.join(" and ")} cannot be followed`);
    const { $ref, anyOf, allOf, ...rest } = own;
    if (!Object.keys(own).length) return g.named("any", () => typed({}));
    if ($ref) {
      const others = constraintsOf({ anyOf, allOf, ...rest });
      return g.named(JSON.stringify(own), () => value(merged(others, resolved($ref))));
    }
    if (allOf) return value(allOf.reduce(merged, constraintsOf({ anyOf, ...rest })));
    if (anyOf) return g.choice(...anyOf.map((/** @type {Schema} */ s) => value(merged(rest, s))));
    return "const" in own || "enum" in own ? listed(own) : typed(own);
  }

  /** @param {string} ref */
  function resolved(ref) {
    const keys = decodeURIComponent(ref).split("/");
    const plain = keys.slice(1).map((key) => key.replaceAll("~1", "/").replaceAll("~0", "~"));
    const found = plain.reduce((inner, key) => inner?.[key], root);
    need(keys[0] === "#" && found !== undefined, `$ref ${ref} is no part of this schema`);
    return found;
  }

  /** @param {Schema} schema */
  function listed({ const: only, enum: values = [only], type, ...rest }) {
    need(!Object.keys(rest).length, `${Object.keys(rest)} cannot be followed beside enum or const`);
    /** @param {unknown} each */
    const fits = (each) => {
      const kind = each === null ? "null" : Array.isArray(each) ? "array" : typeof each;
      const kinds = [type ?? kind].flat();
      const typed = kinds.includes(kind) || (kinds.includes("integer") && Number.isInteger(each));
      return typed && (only === undefined || JSON.stringify(only) === JSON.stringify(each));
    };
    const texts = values.filter(fits).map((/** @type {unknown} */ each) => JSON.stringify(each));
    return g.choice(...texts.map((/** @type {string} */ text) => g.text(text)));
  }

  /** With no type, it takes those of which it speaks. @param {Schema} schema */
  function typed(schema) {
    /** @type {Record<string, (schema: Schema) => Rule>} */
    const makers = {
      object,
      array,
      string,
      number: () => number(schema, MOST_DECIMALS),
      integer: () => number(schema, 0),
      boolean: () => g.choice(g.text("true"), g.text("false")),
      null: () => g.text("null"),
    };
    const spoken = Object.entries(TYPES).filter(([, keys]) => keys.some((key) => key in schema));
    const usual = (spoken.length ? spoken : Object.entries(TYPES)).map(([name]) => name);
    const rules = [schema.type ?? usual].flat().map((type) => {
      need(Object.hasOwn(makers, type), `there is no type ${type}`);
      return makers[type](schema);
    });
    return g.choice(...rules);
  }

  /** @param {Schema} schema */
  function object({ properties, required = [], additionalProperties = true }) {
    need(Array.isArray(required), "required must be a list");
    const names = [...new Set([...Object.keys(properties ?? {}), ...required])];
    let [opening, following] = [g.empty, g.empty];
    if (!names.length && !properties) {
      const member = g.sequence(string({}), g.text(": "), value(additionalProperties));
      opening = g.choice(g.empty, g.sequence(member, g.repeat(g.sequence(comma, member))));
    }
    for (const name of names.reverse()) {
      const own = Object.hasOwn(properties ?? {}, name) ? properties[name] : additionalProperties;
      const rest = g.sequence(g.text(`${JSON.stringify(name)}: `), value(own), following);
      const optional = !required.includes(name);
      opening = g.choice(rest, optional ? opening : g.none);
      following = g.choice(g.sequence(comma, rest), optional ? following : g.none);
    }
    return g.sequence(g.text("{"), opening, g.text("}"));
  }

  /** @param {Schema} schema */
  function array({ prefixItems, items, additionalItems, minItems = 0, maxItems = Infinity }) {
    const [fixed, other] = Array.isArray(items) ? [items, additionalItems] : [prefixItems, items];
    const [usual, leading] = [value(other ?? true), fixed?.length ? fixed : [other ?? true]];
    const count = leading.length;
    const more = g.repeat(
      g.sequence(comma, usual),
      Math.max(minItems - count, 0),
      maxItems - count,
    );
    let rest = more;
    for (let at = count - 1; at >= 0; at--) {
      const item = g.sequence(at ? comma : g.empty, value(leading[at]), rest);
      rest = g.choice(item, at >= minItems && at <= maxItems ? g.empty : g.none);
    }
    return g.sequence(g.text("["), rest, g.text("]"));
  }

  /** @param {Schema} schema */
  function string({ pattern, format, minLength, maxLength }) {
    const given = [pattern, format, minLength ?? maxLength].filter((each) => each !== undefined);
    need(given.length < 2, "a string may have a pattern, a format or lengths, but not two of them");
    need(!format || Object.hasOwn(FORMATS, format), `the format ${format} cannot be followed`);
    const source = pattern || FORMATS[format];
    const text = source
      ? fromRegex(g, source, inString)
      : g.repeat(anyCharacter, minLength, maxLength);
    return g.sequence(quote, text, quote);
  }

  /** One of these characters, as JSON writes it. @param {Range[]} ranges */
  function inString(ranges) {
    const escaped = [...Array(32).keys(), 0x22, 0x5c].filter((code) =>
      ranges.some(([low, high]) => low <= code && code <= high),
    );
    const plain = [
      [0x20, 0x21],
      [0x23, 0x5b],
      [0x5d, 0x10ffff],
    ].flatMap(([from, to]) =>
      ranges.map(([low, high]) => /** @type {Range} */ ([Math.max(low, from), Math.min(high, to)])),
    );
    const texts = escaped.map((code) => JSON.stringify(String.fromCharCode(code)).slice(1, -1));
    return g.choice(g.characters(plain), ...texts.map((text) => g.text(text)));
  }

  /** @param {Schema} schema @param {number} decimals */
  function number(schema, decimals) {
    const bounds = TYPES.number.filter((key) => key in schema);
    for (const key of bounds) need(typeof schema[key] === "number", `${key} must be a number`);
    if (!bounds.length) {
      const fraction = decimals ? String.raw`(\.\d{1,20})?([eE][+-]?\d\d?)?` : "";
      return fromRegex(g, String.raw`-?(0|[1-9]\d{0,19})${fraction}`);
    }
    const { minimum = -Infinity, exclusiveMinimum: above = -Infinity } = schema;
    const { maximum = Infinity, exclusiveMaximum: below = Infinity } = schema;
    const options = Array.from({ length: decimals + 1 }, (_, places) => {
      // The bounds in units of the last place. Scaling rounds, so its neighbours are tried.
      /** @param {number} bound @param {number} inwards */
      const scaled = (bound, inwards) => {
        const near = Math.max(-1e15, Math.min(Math.round(bound * 10 ** places), 1e15));
        return [near - inwards, near, near + inwards].find((units) => {
          const x = Number(`${units}e-${places}`);
          return x >= minimum && x > above && x <= maximum && x < below;
        });
      };
      const low = scaled(Math.max(minimum, above), 1);
      const high = scaled(Math.min(maximum, below), -1);
      if (low === undefined || high === undefined) return g.none;
      const negative = g.sequence(g.text("-"), unsigned(Math.max(-high, 1), -low, places));
      return g.choice(negative, unsigned(Math.max(low, 0), high, places));
    });
    return g.choice(...options);
  }

  /** @param {number} low @param {number} high @param {number} places @returns {Rule} */
  function unsigned(low, high, places) {
    if (low > high) return g.none;
    const [from, to] = [low, high].map((units) => String(units).padStart(places + 1, "0"));
    if (from.length === to.length) return digits(from, to, places);
    const longer = 10 ** from.length;
    return g.choice(unsigned(low, longer - 1, places), unsigned(longer, high, places));
  }

  /** @param {string} from @param {string} to As long. @param {number} places @returns {Rule} */
  function digits(from, to, places) {
    if (!from) return g.empty;
    const [a, b] = [from.charCodeAt(0), to.charCodeAt(0)];
    const [low, high] = [from.slice(1), to.slice(1)];
    const [zeros, nines] = ["0", "9"].map((digit) => digit.repeat(low.length));
    /** @param {Range} first @param {string} least @param {string} most */
    const then = (first, least, most) =>
      g.sequence(g.characters([first]), digits(least, most, places));
    const point = from.length === places ? g.text(".") : g.empty;
    if (a === b || (low === zeros && high === nines))
      return g.sequence(point, then([a, b], low, high));
    const options = [then([a, a], low, nines), then([a + 1, b - 1], zeros, nines)];
    return g.sequence(point, g.choice(...options, then([b, b], zeros, high)));
  }

  return value(root);
}

/** Without what only describes it. @param {Schema | true} schema @returns {Schema} */
function constraintsOf(schema) {
  const entries = Object.entries(schema).filter(([key, given]) => {
    return KEYWORDS.includes(key) && given !== undefined && (key !== "uniqueItems" || given);
  });
  return Object.fromEntries(entries);
}

/** Both at once, where neither changes what the other says. @param {Schema | false} first @param {Schema | boolean} second */
function merged(first, second) {
  if (first === false || second === false) return false;
  const [a, b] = [first, constraintsOf(second)];
  const differ = Object.keys(b).filter(
    (k) => k in a && JSON.stringify(a[k]) !== JSON.stringify(b[k]),
  );
  const open = [
    [a, b],
    [b, a],
  ].flatMap(([x, y]) => [
    ...("additionalProperties" in x && y.properties && !x.properties ? ["properties"] : []),
    ...("items" in x && y.prefixItems && !x.prefixItems ? ["prefixItems"] : []),
  ]);
  need(
    !differ.length && !open.length,
    `two schemas for one value both set ${[...differ, ...open]}`,
  );
  return { ...a, ...b };
}
