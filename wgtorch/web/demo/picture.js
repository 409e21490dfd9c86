// The view of a model that makes a picture from a picture, with the two side by side.

/** @import { View } from "./page.js" */

import { loadPicture } from "../pipeline.js";
import { button, byId, element, say } from "./dom.js";
import { act, ask, complain, offerFiles, onPress, session } from "./page.js";
import { pngOf } from "./png.js";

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
  let turn = new AbortController();
  const stop = Object.assign(element("button", {}, "Stop"), { hidden: true });

  async function refresh() {
    if (!picture) return;
    const { width, height } = picture;
    const { inputs, outputs } = session.model;
    const scale = outputs[0].shape[2] / inputs[0].shape[2];
    turn = new AbortController();
    const { signal } = turn;
    Object.assign(after, { width: scale * width, height: scale * height });
    byId("save").hidden = true;
    stop.hidden = false;
    say("picture-note", "");
    try {
      result = await ask(picture, {
        signal,
        onTile: ({ piece, x, y }) => penOf(after).putImageData(piece, x, y),
        onProgress: ({ done, total }) => say("picture-note", `Tile ${done} of ${total}`),
      });
      penOf(after).putImageData(result, 0, 0);
    } catch (error) {
      say("picture-note", "Stopped before the last tile");
      if (signal.aborted) return;
      throw error;
    } finally {
      stop.hidden = true;
    }
    say("picture-note", `${width} × ${height} to ${after.width} × ${after.height}`);
    byId("save").hidden = false;
  }

  /** A new picture ends the work on the last, if it can be read. @param {Blob} file */
  function take(file) {
    const loading = loadPicture(file);
    loading.then(() => turn.abort(), complain);
    act(async () => {
      const bitmap = await loading;
      const { width, height } = bitmap;
      picture?.close();
      picture = bitmap;
      Object.assign(before, { width, height });
      penOf(before).drawImage(bitmap, 0, 0);
      byId("empty").hidden = true;
      byId("picture").hidden = false;
      byId("picture").style.setProperty("--aspect", String(width / height));
      await refresh();
    });
  }

  onPress(button("save"), async () => {
    const href = URL.createObjectURL(await pngOf(result));
    Object.assign(document.createElement("a"), { href, download: "result.png" }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  });
  slider.oninput = () =>
    byId("picture").style.setProperty("--split", `${slider.valueAsNumber * 100}%`);
  slider.valueAsNumber = 0.5;
  stop.onclick = () => turn.abort();
  byId("save").before(stop);
  offerFiles("picture", take);
  say("control-name", "Before | after");
  byId("overlay").append(before, element("i", { className: "split" }));
  byId("camera").hidden = true;
  byId("control").hidden = byId("viewer").hidden = false;
  return { take, refresh };
}
