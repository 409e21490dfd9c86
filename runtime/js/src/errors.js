/** @import { ErrorCode } from "../wgtorch.js" */

export class WgtorchError extends Error {
  name = "WgtorchError";
  tooLong = false;

  /** @param {ErrorCode} code @param {string} message */
  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

/** @type {(condition: unknown, message: string, code?: ErrorCode) => asserts condition} */
export const need = (condition, message, code = "usage") => {
  if (!condition) throw new WgtorchError(code, message);
};

/** Refuse a prompt that does not fit. @param {boolean} fits @param {string} message */
export function needRoom(fits, message) {
  if (!fits) throw Object.assign(new WgtorchError("usage", message), { tooLong: true });
}

/**
 * Do work that another library may refuse.
 * @template T @param {ErrorCode} code @param {string} problem @param {() => T} work
 */
export function attempt(code, problem, work) {
  try {
    return work();
  } catch (error) {
    throw new WgtorchError(code, `${problem}: ${/** @type {Error} */ (error).message}`);
  }
}

/** @template T @param {Promise<T>} importing The result of an `import()`. */
export function imported(importing) {
  return importing.catch((error) => {
    throw new WgtorchError("download", `Could not download wgtorch's code: ${error.message}`);
  });
}
