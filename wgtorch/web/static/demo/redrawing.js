// The view of a model that makes a picture from a picture, with the two side by side.

/** @import { View } from "./page.js" */

import { decode } from "./bitmaps.js";
import { button, byId, element, say } from "./dom.js";
import { act, offerFiles, onPress } from "./page.js";
import { redrawn, scaleOf } from "./tiles.js";

/** What a canvas holds in every browser but Safari on a phone. */
const MOST = { side: 16384, pixels: 2 ** 27 };

/** @param {HTMLCanvasElement} canvas */
const penOf = (canvas) => /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));

/** @returns {View} */
export function open() {
  const after = /** @type {HTMLCanvasElement} */ (byId("canvas"));
  const before = /** @type {HTMLCanvasElement} */ (element("canvas", { className: "before" }));
  const slider = /** @type {HTMLInputElement} */ (byId("slider"));
  /** @type {ImageData | undefined} */
  let picture;
  let turn = {};

  async function refresh() {
    if (!picture) return;
    const [own, scale, pen] = [turn, scaleOf(), penOf(after)];
    Object.assign(after, { width: scale * picture.width, height: scale * picture.height });
    byId("save").hidden = true;
    say("picture-note", "");
    for await (const { piece, x, y, done, total } of redrawn(picture)) {
      if (turn !== own) return;
      pen.putImageData(piece, x, y);
      say("picture-note", `Tile ${done} of ${total}`);
    }
    pen.globalCompositeOperation = "destination-in"; // For the picture's own transparency.
    pen.drawImage(before, 0, 0, after.width, after.height);
    say("picture-note", `${picture.width} × ${picture.height} to ${after.width} × ${after.height}`);
    byId("save").hidden = false;
  }

  /** A new picture ends the work on the last. @param {Blob} file */
  function take(file) {
    turn = {};
    act(async () => {
      const bitmap = await decode(file);
      const { width, height } = bitmap;
      const [wide, tall] = [width, height].map((side) => side * scaleOf());
      if (Math.max(wide, tall) > MOST.side || wide * tall > MOST.pixels) {
        throw new Error(`The result would be ${wide} × ${tall}, which is too large for a page.`);
      }
      Object.assign(before, { width, height });
      penOf(before).drawImage(bitmap, 0, 0);
      bitmap.close();
      picture = penOf(before).getImageData(0, 0, width, height);
      byId("empty").hidden = true;
      byId("picture").hidden = false;
      byId("picture").style.setProperty("--aspect", String(width / height));
      await refresh();
    });
  }

  onPress(button("save"), async () => {
    const file = await new Promise((done) => after.toBlob(done));
    if (!file) throw new Error("This browser cannot save a picture so large.");
    const href = URL.createObjectURL(file);
    Object.assign(document.createElement("a"), { href, download: "result.png" }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  });
  slider.oninput = () =>
    byId("picture").style.setProperty("--split", `${slider.valueAsNumber * 100}%`);
  slider.valueAsNumber = 0.5;
  offerFiles("picture", take);
  say("control-name", "Before | after");
  byId("overlay").append(before, element("i", { className: "split" }));
  byId("camera").hidden = true;
  byId("control").hidden = byId("viewer").hidden = false;
  return { take, refresh };
}
