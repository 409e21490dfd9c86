// The card that lists an answer's scores.

import { byId, element, say } from "./dom.js";

/** @typedef {{label: string, score: number, colour?: string}} Row */

/** @param {string} title */
export function openResults(title) {
  byId("result").hidden = false;
  say("result-title", title);
}

/** Scores are shown as percentages unless they are `plain` numbers. @param {Row[]} rows */
export function listResults(rows, note = "", plain = false) {
  const items = rows.map(({ label, score, colour = "" }) => {
    const share = `${(Math.min(Math.max(score, 0), 1) * 100).toFixed(1)}%`;
    const cells = [label, plain ? score.toFixed(3) : share].map((text) =>
      element("span", {}, text),
    );
    cells[0].dir = "auto";
    return element("li", { style: { "--share": share, "--colour": colour } }, ...cells);
  });
  byId("scores").replaceChildren(...items);
  say("result-note", note);
}

/** The golden angle keeps neighbouring classes apart. @param {number} label */
export const colourOf = (label) => `oklch(0.8 0.16 ${(label * 137.5 + 160) % 360})`;
