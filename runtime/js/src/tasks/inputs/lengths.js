// The lengths that an axis can have.

/** @import { Lengths } from "../../format.js" */

/** The shortest with room for `count`, or the longest. @param {Lengths} _ @param {number} count */
export const holding = ({ min, max, step }, count) =>
  Math.min(min + step * Math.max(Math.ceil((count - min) / step), 0), max);

/** Python's `round`, whose ties go to the even number. @param {number} value */
export const rounded = (value) =>
  Math.abs(value % 1) === 0.5 ? 2 * Math.round(value / 2) : Math.round(value);
