// One picture through the model and onto the page.

/** @import { Model } from "../wgtorch.js" */
/** @import { Demo } from "../format.js" */
/** @import { Score } from "./decode.js" */
/** @import { Rectangle } from "./frame.js" */

import { findBoxes, topScores } from "./decode.js";
import { byId, element, figure, say } from "./dom.js";
import { Frame } from "./frame.js";
import { Painter } from "./painter.js";

const VIEWS = {
  labels: { title: "Top labels", control: "", start: 0 },
  boxes: { title: "Detections", control: "Threshold", start: 0.35 },
  mask: { title: "", control: "Mask", start: 0.85 },
  depth: { title: "", control: "Depth", start: 1 },
};

const slider = /** @type {HTMLInputElement} */ (byId("slider"));

export class Viewer {
  /** The first item of the last result, for the views that the CPU draws. */
  #output = /** @type {Float32Array | Int32Array} */ (new Float32Array());

  /** @param {Model} model @param {Demo} demo */
  constructor(model, demo) {
    const canvas = /** @type {HTMLCanvasElement} */ (byId("canvas"));
    this.demo = demo;
    this.labels = model.labels;
    this.shape = model.outputs[0].shape;
    this.frame = new Frame(model.device, demo.image, model.inputs[0].length);
    this.painter = new Painter(model.device, canvas, demo.view, this.shape);
    const { map } = this.painter;
    const usage = GPUBufferUsage.COPY_DST;
    const unshown = model.outputs.slice(1);
    this.targets = map && [
      map.values,
      ...unshown.map(({ length }) => model.device.createBuffer({ size: length * 4, usage })),
    ];

    const { title, control, start } = VIEWS[demo.view];
    byId("viewer").hidden = false;
    byId("result").hidden = !title;
    byId("control").hidden = !control;
    say("result-title", title);
    say("control-name", control);
    slider.valueAsNumber = start;
  }

  /** Run the model on the current picture, and draw the result. @param {Model} model */
  async update(model) {
    const { frame, targets } = this;
    if (!frame.texture) return;
    // Resizing is not part of the inference time.
    await model.device.queue.onSubmittedWorkDone();
    const start = performance.now();
    if (targets) await model.run([frame.tensor], { outputs: targets });
    else [this.#output] = await model.run([frame.tensor]);
    say("inference", figure(performance.now() - start));
    if (this.#output.some(Number.isNaN)) throw new Error("The model's output holds NaN.");
    this.draw();
  }

  draw() {
    const { texture, window } = this.frame;
    if (!texture) return;
    byId("empty").hidden = true;
    byId("picture").hidden = false;
    byId("picture").style.setProperty("--aspect", String(texture.width / texture.height));
    this.painter.paint(texture, slider.valueAsNumber);
    if (this.demo.view === "labels") {
      this.#list(topScores(this.#output.subarray(0, this.shape[1])));
      const crop = element("div", { className: "crop", style: place(window, texture) });
      byId("overlay").replaceChildren(crop);
      say("result-note", "");
    } else if (this.demo.view === "boxes") {
      this.#drawBoxes(texture);
    }
  }

  /** @param {GPUTexture} texture */
  #drawBoxes(texture) {
    const { window, image } = this.frame;
    const boxes = findBoxes(this.#output, this.shape, slider.valueAsNumber);
    const scale = window.width / image.width;
    const outlines = boxes.map(({ label, score, corners: [x1, y1, x2, y2] }) => {
      const x = Math.max(window.x + x1 * scale, 0);
      const y = Math.max(window.y + y1 * scale, 0);
      const width = Math.min(window.x + x2 * scale, texture.width) - x;
      const height = Math.min(window.y + y2 * scale, texture.height) - y;
      const style = { ...place({ x, y, width, height }, texture), "--colour": colour(label) };
      const caption = element("span", {}, `${this.#name(label)} ${Math.round(score * 100)}%`);
      return width > 0 && height > 0 ? element("div", { className: "box", style }, caption) : "";
    });
    byId("overlay").replaceChildren(...outlines.reverse());
    this.#list(boxes.slice(0, 5), colour);
    say("result-note", `${boxes.length} with a score of ${slider.value} or more.`);
  }

  /** @param {Score[]} scores @param {(label: number) => string} [tint] */
  #list(scores, tint) {
    const rows = scores.map(({ label, score }) => {
      const share = `${(score * 100).toFixed(1)}%`;
      const style = { "--share": share, "--colour": tint?.(label) ?? "" };
      const cells = [this.#name(label), share].map((text) => element("span", {}, text));
      return element("li", { style }, ...cells);
    });
    byId("scores").replaceChildren(...rows);
  }

  /** @param {number} label */
  #name(label) {
    return this.labels[label] ?? `class ${label}`;
  }
}

/** The golden angle keeps neighbouring classes apart. @param {number} label */
const colour = (label) => `oklch(0.8 0.16 ${(label * 137.5 + 160) % 360})`;

/** @param {Rectangle} rectangle @param {GPUTexture} picture */
const place = ({ x, y, width, height }, picture) => ({
  left: `${(x / picture.width) * 100}%`,
  top: `${(y / picture.height) * 100}%`,
  width: `${(width / picture.width) * 100}%`,
  height: `${(height / picture.height) * 100}%`,
});
