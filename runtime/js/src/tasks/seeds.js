// A call's seed, and what `randn` takes for each of its draws.

import { need } from "../errors.js";

export function chosenSeed(seed = Math.floor(Math.random() * 2 ** 53)) {
  const whole = Number.isSafeInteger(seed) && seed >= 0;
  need(whole, `seed must be a whole number from 0 to 2**53 - 1, not ${seed}.`);
  return seed;
}

/** @param {number} seed @param {number} draw */
export const seedOfDraw = (seed, draw) =>
  Int32Array.of(seed % 2 ** 31, Math.floor(seed / 2 ** 31), draw);
