// Does one job of test_shaders.py, read from standard input, on Dawn with shader-f16.

import { createRequire } from "node:module";
import { resolve } from "node:path";
import { json } from "node:stream/consumers";
import { verify } from "../../runtime/js/verify.js";
import { load } from "../../runtime/js/wgtorch.js";
import { compile } from "./tint.js";

const dawn = await import(createRequire(`${resolve(process.argv[2])}/`).resolve("webgpu"));
Object.assign(globalThis, dawn.globals, { gpu: dawn.create([]) });
const adapter = await globalThis.gpu.requestAdapter();
const device = await adapter.requestDevice({ requiredFeatures: ["shader-f16", "subgroups"] });

async function play({ url, inputs }) {
  const model = await load(url, { device, precision: "fp16", software: false });
  const outputs = (await model.run(inputs)).map((output) => Array.from(output));
  return { outputs, features: model.features, report: await verify(model) };
}

const job = await json(process.stdin);
const result = await (job.url ? play(job) : compile(device, job.shaders, { pipelines: true }));
process.stdout.write(JSON.stringify(result), () => process.exit());
