// Checks each call of a model on this device's WebNN, and then the graph that its runs use.

/** @import { Check, Report } from "../../verify.js" */
/** @import { Built, Engine } from "./engine.js" */
/** @import { Observation } from "./format.js" */

import { need } from "../errors.js";
import { fitShapes } from "../shapes.js";
import { ARRAYS, build, named } from "./replay.js";

/**
 * @param {Engine} engine
 * @param {(actual: any, expected: any, rule: Observation) => Pick<Check, "error" | "tolerance" | "element" | "blank">} compare
 * @param {(progress: {checked: number, total: number}) => void} [onProgress]
 * @returns {Promise<Report>}
 */
export async function verify(engine, compare, onProgress) {
  const { context, graph, wanted } = engine;
  need(!engine.verifying, "The model is already being verified.");
  need(engine.checks, "The bundle has no references: bundle it with --verify.");
  engine.claim();
  engine.verifying = true;
  /** @type {{destroy(): void}[]} */
  const owned = [];
  try {
    const { shapes, given, observations, unjudged, references } = await engine.checks();
    const [expected, weights] = await Promise.all([references, graph.arrays].map(engine.download));
    const { values } = fitShapes(graph, shapes);
    const last = observations.filter(({ node }) => wanted.includes(node));
    /** @type {Check[]} */
    const checks = [];
    /**
     * It has tensors of its own, so the model's state stays as it is.
     * @param {string} kernel @param {Built} made @param {number[]} nodes @param {Observation[]} seen
     */
    const check = async (kernel, { built, inputs, outputs }, nodes, seen) => {
      /** @type {Record<string, any>} */
      const bound = {};
      for (const [name, descriptor] of inputs) {
        bound[name] = await engine.tensor(descriptor);
        owned.push(bound[name]);
        context.writeTensor(bound[name], expected[given[Number(name.slice(2))]]);
      }
      const targets = await Promise.all(outputs.map((each) => engine.tensor(each)));
      owned.push(...targets);
      context.dispatch(built, bound, named(targets));
      for (const observation of seen) {
        const { node, call, value, reference } = observation;
        const target = targets[nodes.indexOf(node)];
        const [actual] = await engine.read([target]);
        const found = compare(
          actual,
          new ARRAYS[target.dataType](expected[reference].buffer),
          observation,
        );
        const place = {
          dispatch: call.index,
          kernel,
          calls: [call],
          value,
          shape: [...target.shape],
        };
        checks.push({ ...place, ...found, ok: found.error <= found.tolerance });
        onProgress?.({ checked: checks.length, total: observations.length + last.length });
      }
    };
    await engine.inTurn(async () => {
      const nodes = [...new Set(observations.map(({ node }) => node))];
      if (!nodes.length) return;
      const opened = await build(context, graph, nodes, weights, values);
      owned.push(opened.built);
      await check("WebNN", opened, nodes, observations);
      // A backend fuses only what nobody reads, so this graph may compute otherwise.
      await check("WebNN's whole graph", await engine.graphFor(values), wanted, last);
    });
    const firstFailure = checks.find(({ ok }) => !ok) ?? null;
    return { ok: !firstFailure && !checks.at(-1)?.blank, checks, firstFailure, unjudged };
  } finally {
    for (const each of owned) each.destroy();
    engine.verifying = false;
  }
}
