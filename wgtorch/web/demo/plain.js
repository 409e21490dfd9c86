// What painter.js draws, for a page with no GPU: the picture, with a mask or a depth map over it.

const BACKDROP = [0.16, 0.12, 0.48];
const STOPS = [
  [0.02, 0.02, 0.1],
  [0.32, 0.07, 0.48],
  [0.72, 0.22, 0.47],
  [0.98, 0.53, 0.36],
  [0.99, 0.98, 0.75],
];

/** @param {number} a @param {number} b @param {number} share */
const mix = (a, b, share) => a + (b - a) * share;

/** @typedef {(value: number, channel: number, photograph: number) => number} Colour From 0 to 1. */

/** @param {boolean} classes Whether there are several, and not just a foreground. @returns {Colour} */
export const maskColour = (classes) => (label, channel, photograph) => {
  if (!label) return BACKDROP[channel];
  return mix(photograph, 0.6 + 0.4 * Math.cos(label * 2.4 + channel * 2.1), classes ? 0.7 : 0);
};

/** @param {Float32Array} depths @returns {Colour} */
export function depthColour(depths) {
  const [least, most] = [Math.min, Math.max].map((pick) => depths.reduce((a, b) => pick(a, b)));
  return (depth, channel) => {
    const along = (4 * (depth - least)) / (most - least || 1);
    const stop = Math.min(Math.floor(along), 3);
    return mix(STOPS[stop][channel], STOPS[stop + 1][channel], along - stop);
  };
}

/**
 * @param {HTMLCanvasElement} canvas @param {ImageBitmap} picture
 * @param {{values: ArrayLike<number>, colour: Colour, strength: number}} [map] A value for each pixel.
 */
export function paintPlainly(canvas, picture, map) {
  const { width, height } = picture;
  const pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  Object.assign(canvas, { width, height });
  pen.drawImage(picture, 0, 0);
  if (!map) return;
  const pixels = pen.getImageData(0, 0, width, height);
  const { data } = pixels;
  for (let at = 0; at < data.length; at++) {
    if (at % 4 === 3) continue;
    const colour = map.colour(map.values[at >> 2], at % 4, data[at] / 255);
    data[at] = mix(data[at], 255 * colour, map.strength);
  }
  pen.putImageData(pixels, 0, 0);
}
