// From a picture to the model's input with no GPU, in the arithmetic of tasks/inputs/frame.js.

/** @import { Port } from "../../wgtorch.js" */
/** @import { Image } from "../format.js" */

import { need } from "../errors.js";
import { place } from "../tasks/inputs/placement.js";
import { fixedPoint, taps } from "../tasks/inputs/resampling.js";
import { arrayOf } from "../tensors.js";

/** @param {number} sum @param {number} bits */
const level = (sum, bits) => Math.min(255, Math.max(0, Math.floor(sum / 2 ** bits + 0.5)));

/** RGBA. It closes the bitmap. @param {ImageBitmap} bitmap */
function bytesOf(bitmap) {
  const { width, height } = bitmap;
  const canvas = new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true });
  canvas?.drawImage(bitmap, 0, 0);
  bitmap.close();
  const bytes = canvas?.getImageData(0, 0, width, height).data;
  // A canvas loses the colours under transparent pixels, which the model's library would see.
  let opaque = true;
  for (let at = 3; bytes && at < bytes.length; at += 4) opaque &&= bytes[at] === 255;
  need(bytes && opaque, "On WebNN a picture must be opaque, and small enough for a canvas.");
  return bytes;
}

export class Frame {
  /** Of the input. */
  size = { width: 1, height: 1 };
  /** @type {{data: Float32Array | Int32Array, shape: number[]}[]} */
  inputs = [];

  /** @param {Image} image @param {Port} port */
  constructor(image, port) {
    this.image = image;
    this.port = port;
  }

  /** It closes the bitmap. @param {ImageBitmap} bitmap */
  async take(bitmap) {
    const { image, port } = this;
    const own = [bitmap.width, bitmap.height];
    const bytes = bytesOf(bitmap);
    const spans = place(image, [own[0], own[1]]);
    const { channels, channelsLast } = image;
    const whole = image.resampler !== "float";
    const [across, down] = spans.map(({ length, resized, offset }, axis) => {
      const exact = taps(own[axis], resized, image);
      const fixed = fixedPoint(exact, image);
      const used = whole ? fixed.whole : exact;
      /** Padding gives nothing. @param {number} at @param {(from: number) => number} read */
      const sample = (at, read) => {
        if (!used[at + offset]) return Number.NaN;
        const [first, weights] = used[at + offset];
        let sum = 0;
        for (let tap = 0; tap < weights.length; tap++) sum += weights[tap] * read(first + tap);
        return whole ? level(sum, fixed.bits) : sum;
      };
      return { length, sample };
    });
    const [width, height] = [across.length, down.length];
    const data = new (arrayOf(port))(port.shape[0] * channels * width * height);
    const mask = new Int32Array(port.shape[0] * width * height);
    const rows = new Float32Array(own[1] * width);
    for (let channel = 0; channel < channels; channel++) {
      /** @param {number} at */
      const texel = (at) =>
        channels === 1
          ? level(19595 * bytes[at] + 38470 * bytes[at + 1] + 7471 * bytes[at + 2], 16)
          : bytes[at + (image.bgr ? 2 - channel : channel)];
      for (let at = 0; at < rows.length; at++) {
        const start = Math.floor(at / width) * own[0];
        rows[at] = across.sample(at % width, (x) => texel(4 * (start + x)));
      }
      for (let at = 0; at < width * height; at++) {
        const found = down.sample(Math.floor(at / width), (y) => rows[y * width + (at % width)]);
        mask[at] = Number(!Number.isNaN(found));
        const colour = mask[at] ? found : image.fill[channel] * 255;
        data[channelsLast ? at * channels + channel : channel * width * height + at] = image.integer
          ? level(colour, 0)
          : (colour / 255 - image.mean[channel]) / image.std[channel];
      }
    }
    this.size = { width, height };
    const item = channelsLast ? [height, width, channels] : [channels, height, width];
    this.inputs = [{ data, shape: [port.shape[0], ...item] }];
    if (image.masked) this.inputs.push({ data: mask, shape: [port.shape[0], height, width] });
    const [[x, wide], [y, tall]] = spans.map(({ length, resized, offset }, axis) =>
      [offset, length].map((pixels) => (pixels * own[axis]) / resized),
    );
    return { width: own[0], height: own[1], window: { x, y, width: wide, height: tall } };
  }
}
