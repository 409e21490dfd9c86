// Timed pieces of a transcript, as the files that players read them from.

/** @import * as Api from "../../pipeline.js" */

import { need } from "../errors.js";

/** @param {number} seconds */
export function clock(seconds, point = ".") {
  const thousandths = Math.round(1000 * seconds);
  const whole = Math.floor(thousandths / 1000);
  const parts = [whole / 3600, (whole / 60) % 60, whole % 60].map(Math.floor);
  const fraction = String(thousandths % 1000).padStart(3, "0");
  return parts.map((part) => String(part).padStart(2, "0")).join(":") + point + fraction;
}

/** In both, a blank line would end a cue and an arrow start one. @type {typeof Api.subtitles} */
export const subtitles = (segments, suffix) => {
  need([".srt", ".vtt"].includes(suffix), `Subtitles are ".srt" or ".vtt", not ${suffix}.`);
  const web = suffix === ".vtt";
  const cues = segments.map((each, index) => {
    const line = each.text.trim().replace(/\s+/g, " ");
    const text = web
      ? line.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;")
      : line.replace(/-{2,}>/g, "->");
    const [start, end] = [each.start, each.end].map((time) => clock(time, web ? "." : ","));
    return `${index + 1}\n${start} --> ${end}\n${text}\n\n`;
  });
  return (web ? "WEBVTT\n\n" : "") + cues.join("");
};
