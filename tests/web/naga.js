// Translates WGSL shaders, read from standard input, as wgpu and Firefox do on macOS and Windows.

import { json } from "node:stream/consumers";
import { NagaError, parseWgsl, validate, writeHlsl, writeMsl } from "naga-wasm";

function translate(source) {
  let module, info;
  try {
    module = parseWgsl(source);
    info = validate(module);
    // wgpu offers these features only with DXC. All other shaders must also suit FXC.
    const shaderModel = /enable f16|subgroup_size/.test(source) ? "6_2" : "5_1";
    const hlsl = writeHlsl(module, info, { shaderModel });
    return { msl: writeMsl(module, info, { langVersion: [2, 3] }), hlsl, error: "" };
  } catch (error) {
    if (!(error instanceof NagaError)) throw error;
    return { msl: "", hlsl: "", error: error.formatted };
  } finally {
    info?.free();
    module?.free();
  }
}

process.stdout.write(JSON.stringify((await json(process.stdin)).map(translate)));
