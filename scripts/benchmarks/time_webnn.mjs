// The page's side of webnn.py. Times are in milliseconds, from an array to an array.

const [WARM_UP_TURNS, TURNS] = [3, 25];

/** Each loads a model, and gives the function that runs it. */
const SIDES = {
  async ours(folder, { type, x }) {
    const input = (type === "int64" ? Int32Array : Float32Array).from(x);
    const began = performance.now();
    const { load } = await import(`${folder}site/wgtorch.js`);
    const model = await load(`${folder}site/`, { backend: "webnn" });
    return { began, run: async () => (await model.run([input]))[0] };
  },

  async peer(folder, { type, shape, x }) {
    const Floats = type === "float16" ? Float16Array : Float32Array;
    const input = type === "int64" ? BigInt64Array.from(x, BigInt) : Floats.from(x);
    const began = performance.now();
    const { InferenceSession, Tensor } = await import("/ort.all.min.mjs");
    const session = await InferenceSession.create(`${folder}model.onnx`, {
      executionProviders: ["webnn"],
      externalData: [{ path: "model.onnx.data", data: `${folder}model.onnx.data` }],
    });
    const feeds = { [session.inputNames[0]]: new Tensor(type, input, shape) };
    return { began, run: async () => (await session.run(feeds))[session.outputNames[0]].data };
  },
};

const caseIn = async (folder) => (await fetch(`${folder}case.json`)).json();

/** From the import, with the relative error against eager torch in float32. */
export async function firstResult(folder, side) {
  const { expected, ...given } = await caseIn(folder);
  const { began, run } = await SIDES[side](folder, given);
  const actual = await run();
  const time = performance.now() - began;
  const difference = expected.reduce((sum, y, at) => sum + (y - actual[at]) ** 2, 0);
  return { time, error: Math.sqrt(difference / expected.reduce((sum, y) => sum + y ** 2, 0)) };
}

export async function latencies(folder) {
  const given = await caseIn(folder);
  const sides = { ours: await SIDES.ours(folder, given), peer: await SIDES.peer(folder, given) };
  const times = { ours: [], peer: [] };
  for (let turn = -WARM_UP_TURNS; turn < TURNS; turn++) {
    for (const [side, { run }] of Object.entries(sides)) {
      const start = performance.now();
      await run();
      if (turn >= 0) times[side].push(performance.now() - start);
    }
  }
  return times;
}
