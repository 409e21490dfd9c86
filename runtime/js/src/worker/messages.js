// What passes between a page and its worker. Each call has a channel of its own, which carries its
// callbacks, its abort, its steps if it streams, and its replies.

import { WgtorchError } from "../errors.js";

/** The key of an object that stands for something which `postMessage` cannot copy. */
export const KIND = "wgtorch:kind";

/**
 * A copy of arrays and plain objects, with `change` applied to whatever else they hold.
 * @param {any} value @param {(value: any) => any} change @returns {any}
 */
function mapped(value, change) {
  if (Array.isArray(value)) return value.map((each) => mapped(each, change));
  if (!value || Object.getPrototypeOf(value) !== Object.prototype || KIND in value) {
    return Object(value) === value ? change(value) : value;
  }
  const entries = Object.entries(value).map(([key, each]) => [key, mapped(each, change)]);
  return Object.fromEntries(entries);
}

/** @param {unknown} value @param {(value: any) => any} special Gives a stand-in, or nothing. */
export function pack(value, special = () => undefined) {
  return mapped(value, (each) => {
    if (each instanceof WgtorchError) {
      return { [KIND]: "error", fields: { ...each }, message: each.message };
    }
    if (ArrayBuffer.isView(each) && "shape" in each) {
      return { [KIND]: "tensor", data: each, shape: each.shape };
    }
    return special(each) ?? each;
  });
}

/** @param {unknown} value @param {(standIn: any) => any} [special] */
export function unpack(value, special) {
  return mapped(value, (each) => {
    if (each[KIND] === "error") {
      return Object.assign(new WgtorchError(each.fields.code, each.message), each.fields);
    }
    if (each[KIND] !== "tensor") return each[KIND] ? special?.(each) : each;
    const property = { value: each.shape, writable: true, configurable: true };
    return Object.defineProperty(each.data, "shape", property);
  });
}

/** @param {MessagePort | Worker} port @param {object} message @param {Transferable[]} moved */
export function post(port, message, moved = []) {
  try {
    port.postMessage(message, moved);
  } catch (error) {
    const { message: reason } = /** @type {Error} */ (error);
    throw new WgtorchError("usage", `This cannot pass between a page and its worker: ${reason}`);
  }
}
