// Decoding a picture as the command line does: upright, and with its colour profile left aside.

/** @import { Picture } from "../../../pipeline.js" */

import { WgtorchError } from "../../errors.js";

/** @type {ImageBitmapOptions} */
const AS_STORED = { premultiplyAlpha: "none", colorSpaceConversion: "none" };
const ORIENTATION_TAG = 274;
/** What makes a picture upright, for each of EXIF's orientations from 2 to 8. */
const TURNS = [
  [-1, 0, 0, 1],
  [-1, 0, 0, -1],
  [1, 0, 0, -1],
  [0, 1, 1, 0],
  [0, 1, -1, 0],
  [0, -1, -1, 0],
  [0, -1, 1, 0],
];

/** A new bitmap, which the caller closes. @param {Picture} file */
export async function loadPicture(file) {
  try {
    // An image element that is still loading has no pixels yet.
    if ("decode" in Object(file)) await /** @type {HTMLImageElement} */ (file).decode();
    if (!(file instanceof Blob)) return await createImageBitmap(file, AS_STORED);
    const bytes = new Uint8Array(await file.arrayBuffer());
    const turn = TURNS[takeWebpOrientation(bytes) - 2];
    const bitmap = await createImageBitmap(turn ? new Blob([bytes]) : file, AS_STORED);
    if (!turn) return bitmap;
    const [a, b, c, d] = turn;
    const [width, height] = a ? [bitmap.width, bitmap.height] : [bitmap.height, bitmap.width];
    const canvas = new OffscreenCanvas(width, height);
    const pen = /** @type {OffscreenCanvasRenderingContext2D} */ (canvas.getContext("2d"));
    pen.setTransform(a, b, c, d, a + c < 0 ? width : 0, b + d < 0 ? height : 0);
    pen.drawImage(bitmap, 0, 0);
    bitmap.close();
    return await createImageBitmap(canvas, AS_STORED);
  } catch (error) {
    const what = file instanceof File ? file.name : "the picture";
    const { message } = /** @type {Error} */ (error);
    throw new WgtorchError("usage", `This browser cannot read ${what} as an image: ${message}`);
  }
}

/**
 * Browsers turn other formats upright, and differ on WebP. So its orientation is reset here, and
 * applied by the caller. A file that is damaged is left for the decoder to judge.
 * @param {Uint8Array} bytes
 */
function takeWebpOrientation(bytes) {
  const view = new DataView(bytes.buffer);
  const word = (/** @type {number} */ at) => String.fromCharCode(...bytes.subarray(at, at + 4));
  if (word(0) !== "RIFF" || word(8) !== "WEBP") return 1;
  try {
    let chunk = 12;
    while (word(chunk) !== "EXIF") chunk += 8 + 2 * Math.ceil(view.getUint32(chunk + 4, true) / 2);
    const tiff = chunk + (word(chunk + 8) === "Exif" ? 14 : 8);
    const little = word(tiff).startsWith("II");
    const table = tiff + view.getUint32(tiff + 4, little);
    for (let row = 0; row < view.getUint16(table, little); row++) {
      const entry = table + 2 + 12 * row;
      if (view.getUint16(entry, little) !== ORIENTATION_TAG) continue;
      const orientation = view.getUint16(entry + 8, little);
      view.setUint16(entry + 8, 1, little);
      return orientation;
    }
  } catch (error) {
    if (!(error instanceof RangeError)) throw error;
  }
  return 1;
}
