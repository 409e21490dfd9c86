// What the tasks on texts and recordings share: one input becomes a row of a batch.

/** @import { Session } from "./session.js" */

import { holding } from "./inputs/lengths.js";

/**
 * The values begin at `first`. An input called pooling_mask leaves out the first `skipped` of them.
 * A batch that must be larger is filled with copies.
 * @param {Session<{}>} session @param {ArrayLike<number>} values
 * @param {{padding?: number, first?: number, types?: number[], skipped?: number}} [options]
 */
export function runRow(session, values, { padding = 0, first = 0, types = [], skipped = 0 } = {}) {
  const { batch, lengths, roles } = session.task.row;
  const length = holding(lengths, values.length);
  const inputs = roles.map((role, index) => {
    const { dtype, name } = session.model.inputs[index];
    const data = new (dtype.startsWith("float") ? Float32Array : Int32Array)(batch * length);
    const left = name === "pooling_mask" ? skipped : 0;
    if (role === "values") data.fill(padding);
    for (let start = first; start < data.length; start += length) {
      if (role === "mask") data.fill(1, start + left, start + values.length);
      else data.set(role === "values" ? values : types, start);
    }
    return { data, shape: [batch, length] };
  });
  return session.run(inputs);
}
