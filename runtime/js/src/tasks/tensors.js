// The outputs for a picture as they are, for a model that was bundled with a sample and no task.

/** @import { CallOptions } from "../../pipeline.js" */
/** @import { Session } from "./session.js" */

import { read } from "./inputs/images.js";

export const OPTIONS = ["outputs"];

/** @param {Session} session @param {any} given @param {CallOptions} options */
export const run = async (session, given, { outputs }) =>
  (await read(session, given, outputs)).results;
