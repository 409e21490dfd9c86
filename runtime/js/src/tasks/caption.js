// Picture to text, by a vision encoder-decoder: a caption, or the words that a picture shows.

/** @import { Generator } from "../../generate.js" */
/** @import { CallOptions, Picture } from "../../pipeline.js" */
/** @import { Session } from "./session.js" */

import { engineOf } from "../load.js";
import { Frame } from "./inputs/frame.js";
import { loadPicture } from "./inputs/image_files.js";

export const OPTIONS = ["maxNewTokens", "onText"];

/** @param {Session} session */
function frameOf({ model, task }) {
  const [source] = model.inputs.filter(({ name }) => name === "source");
  return new Frame(engineOf(model).gpu, task.image, source);
}

/** @param {Session} session @param {Picture} given @param {CallOptions} options */
export async function run(session, given, { maxNewTokens, signal, onPicture, onText }) {
  const frame = session.kept(frameOf);
  const seen = await frame.take(await loadPicture(given));
  onPicture?.(seen);
  const generator = /** @type {Generator} */ (session.generator);
  const pixels = /** @type {any} */ (frame.inputs[0]);
  let text = "";
  for await (const piece of generator.complete(pixels, { maxNewTokens, signal })) {
    text += piece;
    onText?.(text);
  }
  return text;
}
