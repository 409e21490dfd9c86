// From a picture to the model's input, on the GPU.

/** @import { Image } from "../format.js" */
/** @typedef {{x: number, y: number, width: number, height: number}} Rectangle */

// Pillow's filters, widened when shrinking, so that the model sees what it was trained on.
const RESIZE = /* wgsl */ `
struct Settings { window: vec4f, mean: vec4f, deviation: vec4f }

override WIDTH: u32;
override HEIGHT: u32;
override CHANNELS: u32;
override CHANNELS_LAST: bool;
override CUBIC: bool;
override INTEGER: bool;

@group(0) @binding(0) var frame: texture_2d<f32>;
@group(0) @binding(1) var<uniform> settings: Settings;
@group(0) @binding(2) var<storage, read_write> tensor: array<u32>;

fn weight(distance: f32) -> f32 {
  let x = abs(distance);
  if (!CUBIC) { return max(1.0 - x, 0.0); }
  if (x < 1.0) { return (1.5 * x - 2.5) * x * x + 1.0; }
  return select(0.0, ((2.5 - 0.5 * x) * x - 4.0) * x + 2.0, x < 2.0);
}

fn resample(centre: vec2f, pitch: vec2f) -> vec3f {
  let extent = vec2f(textureDimensions(frame));
  // The grey that detectors are trained to find around a letterboxed picture.
  if (any(centre < vec2f(0.0)) || any(centre > extent)) { return vec3f(114.0 / 255.0); }
  let spread = max(pitch, vec2f(1.0));
  let reach = spread * select(1.0, 2.0, CUBIC);
  let first = vec2u(max(centre - reach + 0.5, vec2f(0.0)));
  let end = vec2u(min(centre + reach + 0.5, extent));
  var sum = vec4f(0.0);
  for (var y = first.y; y < end.y; y++) {
    let row = weight((f32(y) + 0.5 - centre.y) / spread.y);
    for (var x = first.x; x < end.x; x++) {
      let column = weight((f32(x) + 0.5 - centre.x) / spread.x);
      sum += row * column * vec4f(textureLoad(frame, vec2u(x, y), 0).rgb, 1.0);
    }
  }
  return saturate(sum.rgb / sum.a);
}

@compute @workgroup_size(8, 8)
fn main(@builtin(global_invocation_id) id: vec3u) {
  if (id.x >= WIDTH || id.y >= HEIGHT) { return; }
  let pitch = settings.window.zw / vec2f(f32(WIDTH), f32(HEIGHT));
  var colour = resample(settings.window.xy + (vec2f(id.xy) + 0.5) * pitch, pitch);
  if (CHANNELS == 1u) { colour = vec3f(dot(colour, vec3f(0.299, 0.587, 0.114))); }
  let normalised = (colour - settings.mean.rgb) / settings.deviation.rgb;
  let bits = select(bitcast<vec3u>(normalised), vec3u(round(colour * 255.0)), INTEGER);
  let pixel = id.y * WIDTH + id.x;
  for (var channel = 0u; channel < CHANNELS; channel++) {
    let planar = channel * WIDTH * HEIGHT + pixel;
    tensor[select(planar, pixel * CHANNELS + channel, CHANNELS_LAST)] = bits[channel];
  }
}`;

/** The current picture as a texture, and as the model's input. */
export class Frame {
  /** @type {GPUTexture | undefined} */
  texture;
  /** The part of the picture that the model sees, in pixels. It may overhang. */
  window = { x: 0, y: 0, width: 1, height: 1 };

  /** @param {GPUDevice} device @param {Image} image @param {number} length */
  constructor(device, image, length) {
    const { STORAGE, UNIFORM, COPY_SRC, COPY_DST } = GPUBufferUsage;
    this.device = device;
    this.image = image;
    this.tensor = device.createBuffer({ size: length * 4, usage: STORAGE | COPY_SRC });
    this.settings = device.createBuffer({ size: 48, usage: UNIFORM | COPY_DST });
    const constants = {
      WIDTH: image.width,
      HEIGHT: image.height,
      CHANNELS: image.channels,
      CHANNELS_LAST: Number(image.channelsLast),
      CUBIC: Number(image.cubic),
      INTEGER: Number(image.integer),
    };
    const module = device.createShaderModule({ code: RESIZE });
    this.pipeline = device.createComputePipeline({
      layout: "auto",
      compute: { module, entryPoint: "main", constants },
    });
  }

  /** @param {ImageBitmapSource} source */
  async take(source) {
    const { device } = this;
    let bitmap = await createImageBitmap(source, { premultiplyAlpha: "none" });
    const excess = Math.max(bitmap.width, bitmap.height) / device.limits.maxTextureDimension2D;
    if (excess > 1) {
      const large = bitmap;
      bitmap = await createImageBitmap(large, {
        resizeWidth: Math.max(1, Math.floor(large.width / excess)),
        resizeHeight: Math.max(1, Math.floor(large.height / excess)),
        resizeQuality: "high",
      });
      large.close();
    }
    const size = [bitmap.width, bitmap.height];
    if (this.texture?.width !== bitmap.width || this.texture.height !== bitmap.height) {
      const { TEXTURE_BINDING, COPY_DST, RENDER_ATTACHMENT } = GPUTextureUsage;
      const usage = TEXTURE_BINDING | COPY_DST | RENDER_ATTACHMENT;
      this.texture?.destroy();
      this.texture = device.createTexture({ size, format: "rgba8unorm", usage });
    }
    device.queue.copyExternalImageToTexture({ source: bitmap }, { texture: this.texture }, size);
    bitmap.close();
    this.#resize(this.texture);
  }

  /** @param {GPUTexture} texture */
  #resize(texture) {
    const { device, image, pipeline } = this;
    this.window = windowOf(image, texture.width, texture.height);
    const { x, y, width, height } = this.window;
    const settings = new Float32Array([x, y, width, height, ...image.mean, 0, ...image.std, 1]);
    device.queue.writeBuffer(this.settings, 0, settings);
    const encoder = device.createCommandEncoder();
    const pass = encoder.beginComputePass();
    pass.setPipeline(pipeline);
    pass.setBindGroup(
      0,
      bind(device, pipeline, [texture.createView(), this.settings, this.tensor]),
    );
    pass.dispatchWorkgroups(Math.ceil(image.width / 8), Math.ceil(image.height / 8));
    pass.end();
    device.queue.submit([encoder.finish()]);
  }
}

/** @param {Image} image @param {number} width @param {number} height @returns {Rectangle} */
function windowOf(image, width, height) {
  if (image.fit === "stretch") return { x: 0, y: 0, width, height };
  if (image.fit === "crop") return cropOf(image, width, height);
  const scale = Math.max(width / image.width, height / image.height);
  const seen = { width: image.width * scale, height: image.height * scale };
  return { x: (width - seen.width) / 2, y: (height - seen.height) / 2, ...seen };
}

/**
 * The same whole-pixel steps as `load_image`: a shift of half a pixel visibly moves the scores.
 * @param {Image} image @param {number} width @param {number} height @returns {Rectangle}
 */
function cropOf(image, width, height) {
  let [across, down] = [image.width, image.height].map((side) => Math.floor(side / image.crop));
  if (width * down <= height * across) down = Math.floor((across * height) / width);
  else across = Math.floor((down * width) / height);
  /** Half, with ties to even. @param {number} spare */
  const margin = (spare) => (spare % 2 ? 2 * Math.round(spare / 4) : spare / 2);
  const [pitchX, pitchY] = [width / across, height / down];
  return {
    x: margin(across - image.width) * pitchX,
    y: margin(down - image.height) * pitchY,
    width: image.width * pitchX,
    height: image.height * pitchY,
  };
}

/**
 * @param {GPUDevice} device
 * @param {GPUPipelineBase} pipeline
 * @param {(GPUBuffer | GPUTextureView)[]} resources
 */
export function bind(device, pipeline, resources) {
  const entries = resources.map((resource, binding) => ({
    binding,
    resource: resource instanceof GPUBuffer ? { buffer: resource } : resource,
  }));
  return device.createBindGroup({ layout: pipeline.getBindGroupLayout(0), entries });
}
