// What the tasks on texts and recordings share: one input becomes a row of a batch.

/** @import { Session } from "./session.js" */

import { holding } from "./inputs/lengths.js";

/**
 * A batch that must be larger is filled with copies.
 * @param {Session<{}>} session @param {ArrayLike<number>} values
 */
export function runRow(session, values, padding = 0) {
  const { batch, lengths, roles } = session.task.row;
  const length = holding(lengths, values.length);
  const inputs = roles.map((role, index) => {
    const float = session.model.inputs[index].dtype.startsWith("float");
    const data = new (float ? Float32Array : Int32Array)(batch * length);
    if (role === "values") data.fill(padding);
    for (let start = 0; start < data.length; start += length) {
      if (role === "values") data.set(values, start);
      if (role === "mask") data.fill(1, start, start + values.length);
    }
    return { data, shape: [batch, length] };
  });
  return session.run(inputs);
}
