// From a picture to the model's input, on the GPU.

/** @import { Seen } from "../../../pipeline.js" */
/** @import { Port } from "../../../wgtorch.js" */
/** @import { Gpu } from "../../device.js" */
/** @import { Image } from "../../format.js" */

import { place, taps } from "./resampling.js";

/** The grey that detectors are trained to find around a letterboxed picture. */
const BORDER = 114;

// Pillow's two passes, each rounded to 8 bits, so that the model sees what it was trained on.
const RESIZE = /* wgsl */ `
struct Settings { mean: vec3f, border: f32, deviation: vec3f, size: vec2f, taps: array<f32> }

override CHANNELS: u32;
override CHANNELS_LAST: bool;
override INTEGER: bool;

@group(0) @binding(0) var frame: texture_2d<f32>;
@group(0) @binding(1) var<storage> settings: Settings;
@group(0) @binding(2) var<storage, read_write> tensor: array<u32>;

// The first pixel, how many there are, and where their weights start.
fn window(entry: u32) -> vec3u {
  let at = 3u * entry;
  return vec3u(vec3f(settings.taps[at], settings.taps[at + 1u], settings.taps[at + 2u]));
}

fn level(colour: vec3f) -> vec3f { return clamp(floor(colour + 0.5), vec3f(0.0), vec3f(255.0)); }

fn resample(across: vec3u, down: vec3u) -> vec3f {
  if (across.y == 0u || down.y == 0u) { return vec3f(settings.border); }
  var sum = vec3f(0.0);
  for (var y = 0u; y < down.y; y++) {
    var row = vec3f(0.0);
    for (var x = 0u; x < across.y; x++) {
      var colour = textureLoad(frame, vec2u(across.x + x, down.x + y), 0).rgb * 255.0;
      if (CHANNELS == 1u) { colour = level(vec3f(dot(colour, vec3f(0.299, 0.587, 0.114)))); }
      row += settings.taps[across.z + x] * colour;
    }
    sum += settings.taps[down.z + y] * level(row);
  }
  return level(sum);
}

@compute @workgroup_size(8, 8)
fn main(@builtin(global_invocation_id) id: vec3u) {
  let size = vec2u(settings.size);
  if (any(id.xy >= size)) { return; }
  let colour = resample(window(id.x), window(size.x + id.y));
  let normalised = (colour / 255.0 - settings.mean) / settings.deviation;
  let bits = select(bitcast<vec3u>(normalised), vec3u(colour), INTEGER);
  let pixel = id.y * size.x + id.x;
  for (var channel = 0u; channel < CHANNELS; channel++) {
    let planar = channel * size.x * size.y + pixel;
    tensor[select(planar, pixel * CHANNELS + channel, CHANNELS_LAST)] = bits[channel];
  }
}`;

/** The current picture as a texture, and as the model's input. */
export class Frame {
  /** @type {GPUTexture | undefined} */
  #texture;
  /** @type {GPUBuffer | undefined} */
  #settings;
  /** The part of the texture that the model sees, in pixels. It may overhang. */
  #window = { x: 0, y: 0, width: 1, height: 1 };
  /** Of the input. */
  size = { width: 1, height: 1 };

  /** @param {Gpu} gpu @param {Image} image @param {Port} port */
  constructor(gpu, image, port) {
    const { STORAGE, COPY_SRC } = GPUBufferUsage;
    const { device } = gpu;
    this.gpu = gpu;
    this.image = image;
    this.batch = port.shape[0];
    const length = (image.edges && port.maxLength) || port.length;
    this.tensor = gpu.buffer(length * 4, STORAGE | COPY_SRC);
    const constants = {
      CHANNELS: image.channels,
      CHANNELS_LAST: Number(image.channelsLast),
      INTEGER: Number(image.integer),
    };
    const module = device.createShaderModule({ code: RESIZE });
    this.pipeline = device.createComputePipeline({
      layout: "auto",
      compute: { module, entryPoint: "main", constants },
    });
  }

  get input() {
    const [{ width, height }, { channels, channelsLast }] = [this.size, this.image];
    const item = channelsLast ? [height, width, channels] : [channels, height, width];
    return { data: this.tensor, shape: [this.batch, ...item] };
  }

  /** It closes the bitmap. @param {ImageBitmap} given @returns {Promise<Seen>} */
  async take(given) {
    const { width, height } = given;
    let bitmap = given;
    const excess = Math.max(width, height) / this.gpu.device.limits.maxTextureDimension2D;
    if (excess > 1) {
      bitmap = await createImageBitmap(given, {
        resizeWidth: Math.max(1, Math.floor(width / excess)),
        resizeHeight: Math.max(1, Math.floor(height / excess)),
        resizeQuality: "high",
      });
      given.close();
    }
    const preparing = this.gpu.guard("Preparing the picture", () => this.#resize(bitmap));
    const texture = await preparing.finally(() => bitmap.close());
    const [across, down] = [width / texture.width, height / texture.height];
    const own = this.#window;
    const sides = { width: own.width * across, height: own.height * down };
    return { width, height, texture, window: { x: own.x * across, y: own.y * down, ...sides } };
  }

  /** @param {ImageBitmap} bitmap */
  #resize(bitmap) {
    const { device } = this.gpu;
    const size = [bitmap.width, bitmap.height];
    if (this.#texture?.width !== bitmap.width || this.#texture.height !== bitmap.height) {
      const { TEXTURE_BINDING, COPY_DST, RENDER_ATTACHMENT } = GPUTextureUsage;
      const usage = TEXTURE_BINDING | COPY_DST | RENDER_ATTACHMENT;
      this.gpu.free(this.#texture);
      this.#texture = this.gpu.own(device.createTexture({ size, format: "rgba8unorm", usage }));
      this.#fit(size);
    }
    device.queue.copyExternalImageToTexture({ source: bitmap }, { texture: this.#texture }, size);

    const settings = /** @type {GPUBuffer} */ (this.#settings);
    const encoder = device.createCommandEncoder();
    const pass = encoder.beginComputePass();
    pass.setPipeline(this.pipeline);
    const resources = [this.#texture.createView(), { buffer: settings }, { buffer: this.tensor }];
    const entries = resources.map((resource, binding) => ({ binding, resource }));
    const layout = this.pipeline.getBindGroupLayout(0);
    pass.setBindGroup(0, device.createBindGroup({ layout, entries }));
    pass.dispatchWorkgroups(Math.ceil(this.size.width / 8), Math.ceil(this.size.height / 8));
    pass.end();
    device.queue.submit([encoder.finish()]);
    return this.#texture;
  }

  /** Work out the filter for pictures of one size. @param {number[]} own */
  #fit(own) {
    const { gpu, image } = this;
    const axes = place(image, own);
    const [[x, width], [y, height]] = axes.map(({ length, resized, offset }, axis) =>
      [offset, length].map((pixels) => (pixels * own[axis]) / resized),
    );
    this.#window = { x, y, width, height };
    this.size = { width: axes[0].length, height: axes[1].length };

    const windows = axes.flatMap((axis, index) => taps(axis, own[index], image.interpolation));
    let end = 3 * windows.length;
    const entries = windows.flatMap(([first, { length }]) => {
      end += length;
      return [first, length, end - length];
    });
    const border = image.fit === "letterbox" ? BORDER : 0;
    const head = [...image.mean, border, ...image.std, 0, axes[0].length, axes[1].length];
    const numbers = new Float32Array([head, entries, ...windows.map((each) => each[1])].flat());
    const usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_DST;
    gpu.free(this.#settings);
    this.#settings = gpu.buffer(numbers.byteLength, usage);
    gpu.device.queue.writeBuffer(this.#settings, 0, numbers);
  }
}
