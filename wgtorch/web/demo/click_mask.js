// The view of Segment Anything: clicks and a box on a picture, and the mask that they pick out.

/** @import { View } from "./page.js" */

import { loadPicture } from "../pipeline.js";
import { byId, element, say } from "./dom.js";
import { ask, fileTaker, offerFiles, whenFree } from "./page.js";

/** In the screen's pixels. A shorter drag is a click. */
const LEAST_DRAG = 6;
const [MASK, INSIDE, OUTSIDE] = ["#1e90ff", "#22c55e", "#ef4444"];

/** @returns {View} */
export function open() {
  const canvas = /** @type {HTMLCanvasElement} */ (byId("canvas"));
  const pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  /** @type {ImageBitmap | undefined} */
  let picture;
  /** @returns {{points: number[][], negativePoints: number[][], box?: number[]}} */
  const blank = () => ({ points: [], negativePoints: [] });
  let [prompt, answered] = [blank(), blank()];

  async function refresh() {
    if (!picture) return;
    const asked = structuredClone(prompt);
    let mask;
    try {
      if (asked.points.length || asked.box) mask = await ask(picture, asked);
      answered = asked;
    } catch (error) {
      // Or a click too many would spoil every later one.
      prompt = structuredClone(answered);
      throw error;
    } finally {
      draw(pen, picture, asked, mask);
    }
  }
  const update = whenFree(refresh);

  const removing = Object.assign(document.createElement("input"), { type: "checkbox" });
  const clear = Object.assign(element("button", {}, "Clear"), { id: "clear", type: "button" });
  clear.onclick = () => {
    prompt = blank();
    update();
  };
  byId("camera").hidden = true;
  byId("camera").after(clear, element("label", {}, removing, " Clicks remove"));

  const stage = byId("picture");
  Object.assign(stage.style, { cursor: "crosshair", touchAction: "none" });
  /** In the picture's pixels. @param {PointerEvent} event */
  const placeOf = ({ clientX, clientY }) => {
    const { left, top, width, height } = canvas.getBoundingClientRect();
    const shares = [(clientX - left) / width, (clientY - top) / height];
    return shares.map(
      (n, axis) => Math.min(Math.max(n, 0), 1) * [canvas.width, canvas.height][axis],
    );
  };
  stage.onpointerdown = (down) => {
    if (down.button) return;
    stage.setPointerCapture(down.pointerId);
    stage.onpointerup = (up) => {
      stage.onpointerup = null;
      const [[x1, y1], [x2, y2]] = [placeOf(down), placeOf(up)];
      const dragged = Math.hypot(up.clientX - down.clientX, up.clientY - down.clientY) > LEAST_DRAG;
      if (dragged && x1 !== x2 && y1 !== y2) {
        prompt.box = [Math.min(x1, x2), Math.min(y1, y2), Math.max(x1, x2), Math.max(y1, y2)];
      } else {
        const list = up.shiftKey || removing.checked ? prompt.negativePoints : prompt.points;
        const near = (LEAST_DRAG * canvas.width) / canvas.clientWidth;
        // A double click is one point.
        if (list.some(([x, y]) => Math.hypot(x - x1, y - y1) <= near)) return;
        list.push([x1, y1]);
      }
      update();
    };
  };

  const take = fileTaker(
    loadPicture,
    () => {},
    async (next) => {
      picture?.close();
      [picture, prompt] = [next, blank()];
      Object.assign(canvas, { width: next.width, height: next.height });
      stage.style.setProperty("--aspect", String(next.width / next.height));
      byId("empty").hidden = true;
      stage.hidden = false;
      say("picture-note", "Click what to mask, or drag a box round it. Shift-click removes.");
      await refresh();
    },
  );
  offerFiles("picture", take);
  byId("viewer").hidden = false;
  return { take, refresh };
}

/**
 * @param {CanvasRenderingContext2D} pen @param {ImageBitmap} picture
 * @param {{points: number[][], negativePoints: number[][], box?: number[]}} prompt
 * @param {Uint8Array} [mask]
 */
function draw(pen, picture, { points, negativePoints, box }, mask) {
  const { width, height } = picture;
  const cover = new ImageData(width, height);
  for (let at = 0; mask && at < mask.length; at++) cover.data[4 * at + 3] = 128 * mask[at];
  pen.putImageData(cover, 0, 0);
  Object.assign(pen, { globalCompositeOperation: "source-in", fillStyle: MASK });
  pen.fillRect(0, 0, width, height);
  pen.globalCompositeOperation = "destination-over";
  pen.drawImage(picture, 0, 0);
  const unit = Math.max(width, height) / 400;
  Object.assign(pen, {
    globalCompositeOperation: "source-over",
    strokeStyle: "white",
    lineWidth: unit,
  });
  if (box) pen.strokeRect(box[0], box[1], box[2] - box[0], box[3] - box[1]);
  for (const [at, [x, y]] of [...points, ...negativePoints].entries()) {
    pen.fillStyle = at < points.length ? INSIDE : OUTSIDE;
    pen.beginPath();
    pen.arc(x, y, 4 * unit, 0, 2 * Math.PI);
    pen.fill();
    pen.stroke();
  }
}
