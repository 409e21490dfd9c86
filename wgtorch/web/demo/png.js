// A PNG of exactly these pixels. A canvas would round the colours of those that are nearly clear.

const SIGNATURE = Uint8Array.of(137, 80, 78, 71, 13, 10, 26, 10);
const [RGBA, LESS_THE_PIXEL_BEFORE] = [6, 1];
const CRC = Uint32Array.from({ length: 256 }, (_, value) => {
  for (let bit = 0; bit < 8; bit++) value = (value >>> 1) ^ (value & 1 ? 0xedb88320 : 0);
  return value;
});

/** @param {ImageData} picture */
export async function pngOf({ data, width, height }) {
  const line = 4 * width;
  const rows = new Uint8Array((line + 1) * height);
  for (let y = 0, from = 0, to = 0; y < height; y++) {
    rows[to++] = LESS_THE_PIXEL_BEFORE;
    for (let x = 0; x < line; x++, from++) rows[to++] = data[from] - (x < 4 ? 0 : data[from - 4]);
  }
  const packed = new Blob([rows]).stream().pipeThrough(new CompressionStream("deflate"));
  const chunks = [
    chunk("IHDR", Uint8Array.of(...word(width), ...word(height), 8, RGBA, 0, 0, 0)),
    chunk("IDAT", new Uint8Array(await new Response(packed).arrayBuffer())),
    chunk("IEND", new Uint8Array()),
  ];
  return new Blob([SIGNATURE, ...chunks.flat()], { type: "image/png" });
}

/** @param {number} value */
const word = (value) => Uint8Array.of(value >>> 24, value >>> 16, value >>> 8, value);

/** @param {string} name @param {Uint8Array<ArrayBuffer>} bytes */
function chunk(name, bytes) {
  const type = new TextEncoder().encode(name);
  const add = (/** @type {number} */ sum, /** @type {number} */ byte) =>
    CRC[(sum ^ byte) & 255] ^ (sum >>> 8);
  return [word(bytes.length), type, bytes, word(~bytes.reduce(add, type.reduce(add, -1)))];
}
