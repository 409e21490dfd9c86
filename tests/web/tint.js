/** The compiler's errors and warnings for each shader. A pipeline also meets the device's limits. */
export async function compile(device, shaders, { pipelines = false } = {}) {
  const results = shaders.map(async (code) => {
    device.pushErrorScope("validation");
    const module = device.createShaderModule({ code });
    if (pipelines) device.createComputePipeline({ layout: "auto", compute: { module } });
    const [error, info] = await Promise.all([device.popErrorScope(), module.getCompilationInfo()]);
    return error?.message ?? info.messages.map(({ message }) => message).join("\n");
  });
  return Promise.all(results);
}
