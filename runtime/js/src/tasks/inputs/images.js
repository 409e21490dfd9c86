// A picture through the model.

/** @import { Picture } from "../../../pipeline.js" */
/** @import { GpuTensor } from "../../../wgtorch.js" */
/** @import { Session } from "../session.js" */

import { engineOf } from "../../load.js";
import { Frame } from "./frame.js";
import { loadPicture } from "./image_files.js";

/** @param {Session} session */
export const frameOf = ({ model, task }) =>
  model.backend === "webnn"
    ? /** @type {Frame} */ (/** @type {any} */ (engineOf(model)).frame(task.image))
    : new Frame(engineOf(model).gpu, task.image, model.inputs[0]);

/**
 * The outputs for a picture, and where it lay in the input.
 * @param {Session} session @param {Picture} given @param {readonly GpuTensor[]} [outputs]
 */
export async function read(session, given, outputs) {
  const frame = session.kept(frameOf);
  const seen = await frame.take(await loadPicture(given));
  session.call.onPicture?.(seen);
  return { results: await session.run(frame.inputs, outputs), seen, size: frame.size };
}
