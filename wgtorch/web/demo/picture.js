// The view of a model that makes a picture from a picture, with the two side by side.

/** @import { View } from "./page.js" */

import { loadPicture } from "../pipeline.js";
import { button, byId, element, save, say } from "./dom.js";
import { ask, fileTaker, offerFiles, onPress, session } from "./page.js";
import { pngOf } from "./png.js";
import { Stop } from "./running.js";

/** @param {HTMLCanvasElement} canvas */
const penOf = (canvas) => /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));

/** @returns {View} */
export function open() {
  const after = /** @type {HTMLCanvasElement} */ (byId("canvas"));
  const before = /** @type {HTMLCanvasElement} */ (element("canvas", { className: "before" }));
  const slider = /** @type {HTMLInputElement} */ (byId("slider"));
  /** @type {ImageBitmap | undefined} */
  let picture;
  /** @type {ImageData} */
  let result;
  const stop = new Stop(button("picture-choose"));

  async function refresh() {
    if (!picture) return;
    const { width, height } = picture;
    const { inputs, outputs } = session.model;
    const scale = outputs[0].shape[2] / inputs[0].shape[2];
    Object.assign(after, { width: scale * width, height: scale * height });
    byId("save").hidden = true;
    say("picture-note", "");
    let note = "Stopped before the last tile";
    try {
      await stop.during(async (signal) => {
        result = await ask(picture, {
          signal,
          onTile: ({ piece, x, y }) => penOf(after).putImageData(piece, x, y),
          onProgress: ({ done, total }) => say("picture-note", `Tile ${done} of ${total}`),
        });
        penOf(after).putImageData(result, 0, 0);
        note = `${width} × ${height} to ${after.width} × ${after.height}`;
        byId("save").hidden = false;
      });
    } finally {
      say("picture-note", note);
    }
  }

  const take = fileTaker(
    loadPicture,
    () => stop.press(),
    async (bitmap) => {
      const { width, height } = bitmap;
      picture?.close();
      picture = bitmap;
      Object.assign(before, { width, height });
      penOf(before).drawImage(bitmap, 0, 0);
      byId("empty").hidden = true;
      byId("picture").hidden = false;
      byId("picture").style.setProperty("--aspect", String(width / height));
      await refresh();
    },
  );

  onPress(button("save"), async () => save(await pngOf(result), "result.png"));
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
