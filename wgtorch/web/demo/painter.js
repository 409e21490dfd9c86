// Draws the picture, with a mask or a depth map read straight from the model's output buffer.

/** @import { Port } from "../wgtorch.js" */

const RANGE = /* wgsl */ `
struct Settings { range: vec2f, strength: f32, infinity_bits: u32, size: vec2f }

@group(0) @binding(0) var<storage> values: array<f32>;
@group(0) @binding(1) var<storage, read_write> settings: Settings;

var<workgroup> partial: array<vec2f, 256>;

fn widen(a: vec2f, b: vec2f) -> vec2f { return vec2f(min(a.x, b.x), max(a.y, b.y)); }

@compute @workgroup_size(256)
fn main(@builtin(local_invocation_index) lane: u32) {
  let count = u32(settings.size.x) * u32(settings.size.y);
  var own = vec2f(values[0]);
  for (var i = lane; i < count; i += 256u) { own = widen(own, vec2f(values[i])); }
  partial[lane] = own;
  for (var step = 128u; step > 0u; step /= 2u) {
    workgroupBarrier();
    if (lane < step) { partial[lane] = widen(partial[lane], partial[lane + step]); }
  }
  if (lane == 0u) { settings.range = partial[0]; }
}`;

const PAINT = /* wgsl */ `
struct Settings { range: vec2f, strength: f32, infinity_bits: u32, size: vec2f }

override CHANNELS: i32 = 1;

@group(0) @binding(0) var frame: texture_2d<f32>;
@group(0) @binding(1) var<storage> values: array<f32>;
@group(0) @binding(2) var<storage> settings: Settings;

@vertex
fn corner(@builtin(vertex_index) index: u32) -> @builtin(position) vec4f {
  return vec4f(f32(index & 1u) * 4.0 - 1.0, f32(index >> 1u) * 4.0 - 1.0, 0.0, 1.0);
}

fn texel(channel: i32, at: vec2i) -> f32 {
  let size = vec2i(settings.size);
  let inside = clamp(at, vec2i(0), size - 1);
  return values[(channel * size.y + inside.y) * size.x + inside.x];
}

fn result(channel: i32, pixel: vec2f) -> f32 {
  let place = pixel / vec2f(textureDimensions(frame)) * settings.size - 0.5;
  let at = vec2i(floor(place));
  let part = fract(place);
  let upper = mix(texel(channel, at), texel(channel, at + vec2i(1, 0)), part.x);
  let lower = mix(texel(channel, at + vec2i(0, 1)), texel(channel, at + vec2i(1, 1)), part.x);
  return mix(upper, lower, part.y);
}

fn photograph(pixel: vec2f) -> vec3f { return textureLoad(frame, vec2u(pixel), 0).rgb; }

// NaN and infinity are magenta, so that a broken result never passes for an empty one.
// The bits come from the page, because Metal's compiler may drop a test that it understands.
fn finish(pixel: vec2f, colour: vec3f, value: f32) -> vec4f {
  let magnitude = bitcast<u32>(value) & 0x7fffffffu;
  if (magnitude >= settings.infinity_bits) { return vec4f(1.0, 0.0, 1.0, 1.0); }
  return vec4f(mix(photograph(pixel), colour, settings.strength), 1.0);
}

@fragment
fn plain(@builtin(position) position: vec4f) -> @location(0) vec4f {
  return vec4f(photograph(position.xy), 1.0);
}

@fragment
fn mask(@builtin(position) position: vec4f) -> @location(0) vec4f {
  let pixel = position.xy;
  let backdrop = vec3f(0.16, 0.12, 0.48);
  var best = result(0, pixel);
  if (CHANNELS == 1) {
    let logits = settings.range.x < 0.0 || settings.range.y > 1.0;
    let chance = select(best, 1.0 / (1.0 + exp(-best)), logits);
    return finish(pixel, mix(backdrop, photograph(pixel), smoothstep(0.35, 0.65, chance)), best);
  }
  var winner = 0;
  for (var channel = 1; channel < CHANNELS; channel++) {
    let value = result(channel, pixel);
    if (value > best) { best = value; winner = channel; }
  }
  let hue = 0.6 + 0.4 * cos(f32(winner) * 2.4 + vec3f(0.0, 2.1, 4.2));
  return finish(pixel, select(mix(photograph(pixel), hue, 0.7), backdrop, winner == 0), best);
}

@fragment
fn depth(@builtin(position) position: vec4f) -> @location(0) vec4f {
  let stops = array(
    vec3f(0.02, 0.02, 0.10), vec3f(0.32, 0.07, 0.48), vec3f(0.72, 0.22, 0.47),
    vec3f(0.98, 0.53, 0.36), vec3f(0.99, 0.98, 0.75),
  );
  let value = result(0, position.xy);
  let span = max(settings.range.y - settings.range.x, 1e-30);
  let along = saturate((value - settings.range.x) / span) * 4.0;
  let stop = min(u32(along), 3u);
  return finish(position.xy, mix(stops[stop], stops[stop + 1u], along - f32(stop)), value);
}`;

export class Painter {
  /**
   * @param {GPUDevice} device
   * @param {HTMLCanvasElement} canvas
   * @param {string} view
   * @param {Port} output
   */
  constructor(device, canvas, view, { shape, length, maxLength = length }) {
    const { STORAGE, COPY_DST } = GPUBufferUsage;
    const format = navigator.gpu.getPreferredCanvasFormat();
    this.device = device;
    this.canvas = canvas;
    this.context = /** @type {GPUCanvasContext} */ (canvas.getContext("webgpu"));
    this.context.configure({ device, format });
    const module = device.createShaderModule({ code: PAINT });
    /** @type {GPUFragmentState} */
    const fragment = { module, entryPoint: "plain", targets: [{ format }] };
    if (view === "mask" || view === "depth") {
      const CHANNELS = shape.length === 4 ? shape[1] : 1;
      const compute = {
        module: device.createShaderModule({ code: RANGE }),
        entryPoint: "main",
      };
      // Safari refuses a constant that the entry point does not use.
      const constants = view === "mask" ? { CHANNELS } : {};
      Object.assign(fragment, { entryPoint: view, constants });
      /** Present for the views that the GPU draws. Each run fills `values`, and sets its shape. */
      this.map = {
        values: Object.assign(
          device.createBuffer({ size: 4 * maxLength, usage: STORAGE | COPY_DST }),
          { shape },
        ),
        settings: device.createBuffer({ size: 24, usage: STORAGE | COPY_DST }),
        range: device.createComputePipeline({ layout: "auto", compute }),
      };
    }
    const vertex = { module, entryPoint: "corner" };
    this.pipeline = device.createRenderPipeline({ layout: "auto", vertex, fragment });
  }

  /** @param {GPUTexture} texture @param {number} strength How much of the result shows, 0 to 1. */
  paint(texture, strength) {
    const { device, canvas, map, pipeline } = this;
    if (canvas.width !== texture.width) canvas.width = texture.width;
    if (canvas.height !== texture.height) canvas.height = texture.height;
    const encoder = device.createCommandEncoder();
    const buffers = map ? [map.values, map.settings] : [];
    if (map) {
      const [height, width] = map.values.shape.slice(-2);
      device.queue.writeBuffer(
        map.settings,
        8,
        new Float32Array([strength, Infinity, width, height]),
      );
      const pass = encoder.beginComputePass();
      pass.setPipeline(map.range);
      pass.setBindGroup(0, bind(device, map.range, buffers));
      pass.dispatchWorkgroups(1);
      pass.end();
    }
    const view = this.context.getCurrentTexture().createView();
    const pass = encoder.beginRenderPass({
      colorAttachments: [{ view, loadOp: "clear", storeOp: "store" }],
    });
    pass.setPipeline(pipeline);
    pass.setBindGroup(0, bind(device, pipeline, [texture.createView(), ...buffers]));
    pass.draw(3);
    pass.end();
    device.queue.submit([encoder.finish()]);
  }
}

/**
 * @param {GPUDevice} device
 * @param {GPUPipelineBase} pipeline
 * @param {(GPUBuffer | GPUTextureView)[]} resources
 */
function bind(device, pipeline, resources) {
  const entries = resources.map((resource, binding) => ({
    binding,
    resource: resource instanceof GPUBuffer ? { buffer: resource } : resource,
  }));
  return device.createBindGroup({ layout: pipeline.getBindGroupLayout(0), entries });
}
