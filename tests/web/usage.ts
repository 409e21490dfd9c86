// Type-checked and never run: what users of the declarations can and cannot write.

import { load, loadGenerator, pipeline, requestDevice, verify } from "../../runtime/js/index.js";
import * as inWorker from "../../runtime/js/worker.js";

const device = await requestDevice({ powerPreference: "low-power" });
const model = await load("./", { device, onProgress: ({ loaded, total }) => loaded / total });
const x = new Float32Array(model.inputs[0].length);

const [array] = await model.run([x]);
const [buffer] = await model.run({ x, mask: new BigInt64Array(4) }, { outputs: "gpu" });
const [same] = await model.run([{ buffer, offset: 0 }], { outputs: [buffer] });
const [short] = await model.run([{ data: x, shape: [1, 7] }, array]);
await model.run({ x: { data: { buffer, offset: 0 }, shape: buffer.shape } });
const { firstFailure } = await verify(model);
array[0] satisfies number;
same satisfies GPUBuffer;
short.shape satisfies number[];
model.inputs[0].varying?.[0].max satisfies number | undefined;
firstFailure?.calls[0].module satisfies string | undefined;
model.reset();

const generator = await loadGenerator("./", { device });
const signal = AbortSignal.timeout(1000);
const messages = [{ role: "user", content: "Hello" }];
for await (const text of generator.chat(messages, { signal })) text satisfies string;
for await (const id of generator.generate([1, 5, 9], { maxNewTokens: 20 })) id satisfies number;
generator.complete({ data: x, shape: [80, 3000] }, { language: "en" });
generator.outcome.tokensPerSecond satisfies number;

const classify = await pipeline<"labels">("./", { device });
const [best] = await classify("A gorgeous film.", { top: 1 });
const [[first]] = await classify([new Blob(), document.createElement("canvas")]);
(best.score + first.score) satisfies number;

const clip = await pipeline<"zero_shot">("./");
(await clip(["a cat", "a dog"], { embed: "text" })) satisfies Float32Array[];
const whisper = await pipeline<"transcript">("./", { context: 64, batch: 2 });
(await whisper([new Blob()], { timestamps: "word" }))[0][0].start satisfies number;

const remote = await inWorker.loadGenerator("./", { context: 512, batch: 2 });
remote.encode("Hello") satisfies Promise<number[]>;
remote.model.reset() satisfies Promise<void>;
const listener = await inWorker.pipeline<"transcript">("./", { batch: 2 });
listener.generator?.decode([1]) satisfies Promise<string> | undefined;
await inWorker.verify(listener.model);

// @ts-expect-error: a GPU object cannot leave its worker.
listener.model.device;
// @ts-expect-error: a label has no place.
best.start;
// @ts-expect-error: settings are in camel case.
generator.generate("Hello", { max_new_tokens: 20 });
// @ts-expect-error: inputs come in an array or by name.
await model.run(x);
// @ts-expect-error: data comes with a shape.
await model.run([{ data: x }]);
// @ts-expect-error: there is no such precision.
await load("./", { precision: "int8" });
