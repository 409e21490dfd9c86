// One row of tokens or samples through the model, as in wgtorch/tasks/pipeline.py.

/** @import { Row } from "../format.js" */

import { holding } from "./lengths.js";
import { run, session } from "./page.js";

export const rowOf = () => /** @type {Row} */ (session.demo.row);

/** A batch that must be larger is filled with copies. @param {ArrayLike<number>} values */
export async function runRow(values, padding = 0) {
  const { batch, lengths, roles } = rowOf();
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
  return (await run(inputs))[0];
}
