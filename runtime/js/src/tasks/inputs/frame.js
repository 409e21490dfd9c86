// From a picture to the model's input, on the GPU.

/** @import { Seen } from "../../../pipeline.js" */
/** @import { Port } from "../../../wgtorch.js" */
/** @import { Gpu } from "../../device.js" */
/** @import { Image } from "../../format.js" */
/** @import { Span } from "./placement.js" */

import { place } from "./placement.js";
import { fixedPoint, taps } from "./resampling.js";

// Two passes in the library's own arithmetic, so that the model sees what it was trained on.
const RESIZE = /* wgsl */ `
struct Settings {
  mean: vec3f, deviation: vec3f, fill: vec3f, size: vec2f, bits: vec2f, taps: array<f32>
}

override CHANNELS: u32;
override CHANNELS_LAST: bool;
override INTEGER: bool;
override BGR: bool;
override WHOLE: bool;

@group(0) @binding(0) var frame: texture_2d<f32>;
@group(0) @binding(1) var<storage> settings: Settings;
@group(0) @binding(2) var<storage, read_write> tensor: array<u32>;
@group(0) @binding(3) var<storage, read_write> mask: array<u32>;

// The first pixel, how many there are, and where their weights start.
fn window(entry: u32) -> vec3u {
  let at = 3u * entry;
  return vec3u(vec3f(settings.taps[at], settings.taps[at + 1u], settings.taps[at + 2u]));
}

fn level(sum: vec3i, bits: f32) -> vec3i {
  return clamp((sum + (1 << u32(bits)) / 2) >> vec3u(u32(bits)), vec3i(0), vec3i(255));
}

fn texel(at: vec2u) -> vec3i {
  let colour = vec3i(round(textureLoad(frame, at, 0).rgb * 255.0));
  if (CHANNELS == 1u) { return level(vec3i(dot(colour, vec3i(19595, 38470, 7471))), 16.0); }
  return select(colour, colour.bgr, BGR);
}

// Of the two sums, WHOLE leaves one unused.
fn resample(across: vec3u, down: vec3u) -> vec3f {
  var sum = vec3f(0.0);
  var whole_sum = vec3i(0);
  for (var y = 0u; y < down.y; y++) {
    var row = vec3f(0.0);
    var whole_row = vec3i(0);
    for (var x = 0u; x < across.y; x++) {
      let colour = texel(vec2u(across.x + x, down.x + y));
      row += settings.taps[across.z + x] * vec3f(colour);
      whole_row += i32(settings.taps[across.z + x]) * colour;
    }
    sum += settings.taps[down.z + y] * row;
    whole_sum += i32(settings.taps[down.z + y]) * level(whole_row, settings.bits.x);
  }
  return select(sum, vec3f(level(whole_sum, settings.bits.y)), WHOLE);
}

@compute @workgroup_size(8, 8)
fn main(@builtin(global_invocation_id) id: vec3u) {
  let size = vec2u(settings.size);
  if (any(id.xy >= size)) { return; }
  let across = window(id.x);
  let down = window(size.x + id.y);
  let shown = across.y > 0u && down.y > 0u;
  let colour = select(settings.fill * 255.0, resample(across, down), shown);
  // Padding with the mean must give exactly 0: layer norms magnify any error in a blank patch.
  let normalised = (select(settings.fill, colour / 255.0, shown) - settings.mean) / settings.deviation;
  let levels = vec3u(clamp(round(colour), vec3f(0.0), vec3f(255.0)));
  let bits = select(bitcast<vec3u>(normalised), levels, INTEGER);
  let pixel = id.y * size.x + id.x;
  if (pixel < arrayLength(&mask)) { mask[pixel] = u32(shown); }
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
  /** The sides of the picture that the settings are for. */
  #fitted = "";
  /** Of the input. */
  size = { width: 1, height: 1 };

  /** @param {Gpu} gpu @param {Image} image @param {Port} port */
  constructor(gpu, image, port) {
    const { STORAGE, COPY_SRC } = GPUBufferUsage;
    const { device } = gpu;
    this.gpu = gpu;
    this.image = image;
    this.batch = port.shape[0];
    const length = (image.follows && port.maxLength) || port.length;
    this.tensor = gpu.buffer(length * 4, STORAGE | COPY_SRC);
    this.mask = gpu.buffer(image.masked ? (length / image.channels) * 4 : 4, STORAGE | COPY_SRC);
    const constants = {
      CHANNELS: image.channels,
      CHANNELS_LAST: Number(image.channelsLast),
      INTEGER: Number(image.integer),
      BGR: Number(image.bgr),
      WHOLE: Number(image.resampler !== "float"),
    };
    const module = device.createShaderModule({ code: RESIZE });
    this.pipeline = device.createComputePipeline({
      layout: "auto",
      compute: { module, entryPoint: "main", constants },
    });
  }

  get inputs() {
    const [{ width, height }, { channels, channelsLast }] = [this.size, this.image];
    const item = channelsLast ? [height, width, channels] : [channels, height, width];
    const mask = { data: this.mask, shape: [this.batch, height, width] };
    return [
      { data: this.tensor, shape: [this.batch, ...item] },
      ...(this.image.masked ? [mask] : []),
    ];
  }

  /** It closes the bitmap. @param {ImageBitmap} given @returns {Promise<Seen>} */
  async take(given) {
    const { width, height } = given;
    /** @type {Span[]} */
    let spans;
    try {
      spans = place(this.image, [width, height]);
    } catch (error) {
      given.close();
      throw error;
    }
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
    const preparing = this.gpu.guard("Preparing the picture", () => {
      if (this.#fitted !== `${width} ${height}`) this.#fit(spans, [bitmap.width, bitmap.height]);
      this.#fitted = `${width} ${height}`;
      return this.#resize(bitmap);
    });
    const texture = await preparing.finally(() => bitmap.close());
    const [[x, wide], [y, tall]] = spans.map(({ length, resized, offset }, axis) =>
      [offset, length].map((pixels) => (pixels * [width, height][axis]) / resized),
    );
    return { width, height, texture, window: { x, y, width: wide, height: tall } };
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
    }
    device.queue.copyExternalImageToTexture({ source: bitmap }, { texture: this.#texture }, size);

    const settings = /** @type {GPUBuffer} */ (this.#settings);
    const encoder = device.createCommandEncoder();
    const pass = encoder.beginComputePass();
    pass.setPipeline(this.pipeline);
    const buffers = [settings, this.tensor, this.mask].map((buffer) => ({ buffer }));
    const resources = [this.#texture.createView(), ...buffers];
    const entries = resources.map((resource, binding) => ({ binding, resource }));
    const layout = this.pipeline.getBindGroupLayout(0);
    pass.setBindGroup(0, device.createBindGroup({ layout, entries }));
    pass.dispatchWorkgroups(Math.ceil(this.size.width / 8), Math.ceil(this.size.height / 8));
    pass.end();
    device.queue.submit([encoder.finish()]);
    return this.#texture;
  }

  /** Work out the filter for textures of one size. @param {Span[]} spans @param {number[]} own */
  #fit(spans, own) {
    const { gpu, image } = this;
    this.size = { width: spans[0].length, height: spans[1].length };
    const passes = spans.map(({ length, resized, offset }, axis) => {
      const exact = taps(own[axis], resized, image);
      const { bits, whole } = fixedPoint(exact, image);
      const used = image.resampler === "float" ? exact : whole;
      // Padding reads no pixels.
      return { bits, shown: Array.from({ length }, (_, at) => used[at + offset] ?? [0, []]) };
    });
    const windows = passes.flatMap(({ shown }) => shown);
    let end = 3 * windows.length;
    const entries = windows.flatMap(([first, { length }]) => {
      end += length;
      return [first, length, end - length];
    });
    const colours = [image.mean, image.std, image.fill].flatMap((colour) => [...colour, 0]);
    const head = [
      ...colours,
      ...spans.map(({ length }) => length),
      ...passes.map(({ bits }) => bits),
    ];
    const numbers = new Float32Array([head, entries, ...windows.map((each) => each[1])].flat());
    const usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_DST;
    gpu.free(this.#settings);
    this.#settings = gpu.buffer(numbers.byteLength, usage);
    gpu.device.queue.writeBuffer(this.#settings, 0, numbers);
  }
}
