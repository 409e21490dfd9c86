// A model of several programs, which run in turn and pass tensors on the GPU.

/** @import { Inputs } from "../wgtorch.js" */
/** @import { Engine } from "./engine.js" */
/** @import { Port } from "./format.js" */
/** @import { Outputs } from "./tensors.js" */

import { WgtorchError } from "./errors.js";
import { arrange, checkOutputs, unpack } from "./tensors.js";

export class Networks {
  #programs;
  #connections;
  /** The tensors that a connection reads. */
  #passedOn;

  /** @param {Map<string, Engine>} programs @param {Record<string, string>} connections */
  constructor(programs, connections = {}) {
    this.#programs = programs;
    this.#connections = connections;
    this.#passedOn = new Set(Object.values(connections));
    /** @param {"inputs" | "outputs"} side @returns {Port[]} */
    const ports = (side) =>
      [...programs].flatMap(([program, { plan }]) =>
        plan[side].map((port) => ({ ...port, name: `${program}.${port.name}` })),
      );
    this.inputs = ports("inputs").filter(({ name }) => !(name in connections));
    this.outputs = ports("outputs").filter(({ name }) => !this.#passedOn.has(name));
  }

  /**
   * Every program's inputs are checked before any runs, and all are submitted before any is awaited.
   * @param {Inputs} inputs @param {{outputs?: Outputs}} [options]
   */
  async run(inputs, { outputs = "cpu" } = {}) {
    const given = arrange(inputs, this.inputs);
    const tensors = new Map(this.inputs.map(({ name }, index) => [name, given[index]]));
    const steps = [...this.#programs].map(([program, engine]) => {
      try {
        return this.#accept(program, engine, tensors);
      } catch (error) {
        throw inProgram(program, error);
      }
    });
    checkOutputs(
      outputs,
      steps.flatMap(({ ports }) => ports),
    );
    const targets = typeof outputs === "string" ? null : [...outputs];
    /** @type {Promise<any[]>[]} */
    const runs = steps.map(({ engine, accepted, ports }) =>
      engine.launch(accepted, ports, targets?.splice(0, ports.length) ?? outputs),
    );
    const outcomes = await Promise.allSettled(runs);
    /** @type {any[]} */
    const results = outcomes.flatMap((each) => (each.status === "fulfilled" ? each.value : []));
    for (const [index, outcome] of outcomes.entries()) {
      if (outcome.status === "fulfilled") continue;
      if (outputs === "gpu") for (const buffer of results) buffer.destroy();
      throw inProgram(steps[index].program, outcome.reason);
    }
    return results;
  }

  /**
   * It adds the program's own tensors to those that later ones can read.
   * @param {string} program @param {Engine} engine @param {Map<string, any>} tensors
   */
  #accept(program, engine, tensors) {
    engine.claim();
    /** @param {Port} port */
    const nameOf = (port) => `${program}.${port.name}`;
    const names = engine.plan.inputs.map(nameOf);
    const given = names.map((name) => tensors.get(this.#connections[name] ?? name));
    const accepted = engine.accept(given);
    for (const [index, port] of accepted.fit.inputs.entries()) {
      tensors.set(nameOf(port), { data: unpack(given[index], port).data, shape: port.shape });
    }
    for (const port of accepted.fit.outputs) {
      tensors.set(nameOf(port), { data: engine.buffers[port.buffer], shape: port.shape });
    }
    const ports = accepted.fit.outputs.filter((port) => !this.#passedOn.has(nameOf(port)));
    return { program, engine, accepted, ports };
  }
}

/** @param {string} program @param {unknown} error */
const inProgram = (program, error) =>
  error instanceof WgtorchError
    ? new WgtorchError(error.code, `${error.message} (In program "${program}".)`)
    : error;
