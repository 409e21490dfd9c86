// Times a bundle's generate.js on Dawn, the WebGPU of Chromium, and prints JSON.
//
// Usage: node scripts/benchmarks/time_generation.mjs NODE_MODULES BUNDLE [--prompts 128,1024]
//        [--tokens 128] [--repeats 5]
//
// For each prompt length it gives the median of the repeats, after one that is not counted. No
// prompt starts as the last did, so nothing comes from the cache. Token n of the last prompt is
// 3 + n % 200, and `ids` are the greedy tokens after it, to hold against another runtime's.

import { parseArgs } from "node:util";
import { finish, folderUrl, installDawn, median } from "./dawn.mjs";

const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: {
    prompts: { type: "string", default: "128,1024" },
    tokens: { type: "string", default: "128" },
    repeats: { type: "string", default: "5" },
  },
});
installDawn(positionals[0]);
const bundle = folderUrl(positionals[1]);
const { loadGenerator } = await import(new URL("generate.js", bundle));

const began = performance.now();
const generator = await loadGenerator(bundle);
const loadMs = performance.now() - began;

const count = Number(values.tokens);
const settings = { minNewTokens: count, maxNewTokens: count };
const prompts = [];
for (const length of values.prompts.split(",").map(Number)) {
  const outcomes = [];
  let ids;
  for (let left = Number(values.repeats); left >= 0; left--) {
    const prompt = Array.from({ length }, (_, n) => 3 + ((n + left) % 200));
    ids = [];
    for await (const id of generator.generate(prompt, settings)) ids.push(id);
    outcomes.push(generator.outcome);
  }
  outcomes.shift();
  prompts.push({
    prompt_tokens: length,
    new_tokens: ids.length,
    first_token_ms: median(outcomes.map((each) => each.firstTokenSeconds * 1000)),
    tokens_per_second: median(outcomes.map((each) => each.tokensPerSecond)),
    ids: ids.slice(0, 16),
  });
}
const { device, precision, features } = generator.model;
finish({ device: device.adapterInfo.device, precision, features, load_ms: loadMs, prompts });
