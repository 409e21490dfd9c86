// One picture through the model, and its labels, boxes, mask or depth onto the page.

/** @import { Image } from "../format.js" */
/** @import { Result } from "./boxes.js" */
/** @import { Rectangle } from "./frame.js" */

import { nameOf, rowsOf, topLabels } from "./answers.js";
import { findBoxes } from "./boxes.js";
import { byId, element, say } from "./dom.js";
import { Frame } from "./frame.js";
import { run, session } from "./page.js";
import { Painter } from "./painter.js";
import { colourOf, listResults, openResults } from "./results.js";

/** @type {Record<string, {title?: string, control?: string, start?: number}>} */
const VIEWS = {
  labels: { title: "Top labels" },
  boxes: { title: "Detections", control: "Threshold", start: 0.5 },
  mask: { control: "Mask", start: 0.85 },
  depth: { control: "Depth", start: 1 },
};
const MOST_LISTED = 8;

const slider = /** @type {HTMLInputElement} */ (byId("slider"));

export class Viewer {
  /** The last results, for the views that the CPU draws. @type {Result[]} */
  #outputs = [];

  constructor() {
    const { model, demo } = session;
    const canvas = /** @type {HTMLCanvasElement} */ (byId("canvas"));
    this.frame = new Frame(model.device, /** @type {Image} */ (demo.image), model.inputs[0]);
    this.painter = new Painter(model.device, canvas, demo.view, model.outputs[0].shape);
    const { map } = this.painter;
    const usage = GPUBufferUsage.COPY_DST;
    const unshown = model.outputs.slice(1);
    this.targets = map && [
      map.values,
      ...unshown.map(({ length }) => model.device.createBuffer({ size: length * 4, usage })),
    ];

    const { title, control = "", start = 0 } = VIEWS[demo.view ?? ""] ?? {};
    byId("viewer").hidden = false;
    byId("control").hidden = !control;
    if (title) openResults(title);
    say("control-name", control);
    slider.valueAsNumber = start;
  }

  /** Run the model on the current picture, and draw the result. */
  async update() {
    if (!this.frame.texture) return;
    this.#outputs = await run([this.frame.input], this.targets);
    this.draw();
  }

  draw() {
    const { texture, window } = this.frame;
    if (!texture) return;
    const { view, task } = session.demo;
    byId("empty").hidden = true;
    byId("picture").hidden = false;
    byId("picture").style.setProperty("--aspect", String(texture.width / texture.height));
    this.painter.paint(texture, slider.valueAsNumber);
    // If the result is refused, the last picture's must not pass for it.
    byId("overlay").replaceChildren();
    listResults([], "No result.");
    if (view === "labels") {
      const [logits] = rowsOf(this.#outputs[0], this.#outputs[0].shape[1]);
      listResults(topLabels(logits, task), "", task.scores === "none");
      byId("overlay").append(element("div", { className: "crop", style: place(window, texture) }));
    } else if (view === "boxes") {
      this.#drawBoxes(texture);
    }
  }

  /** @param {GPUTexture} texture */
  #drawBoxes(texture) {
    const { window, size } = this.frame;
    const boxes = findBoxes(this.#outputs, session.demo.task, slider.valueAsNumber, size);
    const outlines = boxes.map(({ label, score, corners: [x1, y1, x2, y2] }) => {
      const x = Math.max(window.x + x1 * window.width, 0);
      const y = Math.max(window.y + y1 * window.height, 0);
      const width = Math.min(window.x + x2 * window.width, texture.width) - x;
      const height = Math.min(window.y + y2 * window.height, texture.height) - y;
      const style = { ...place({ x, y, width, height }, texture), "--colour": colourOf(label) };
      const caption = element("span", {}, `${nameOf(label)} ${Math.round(score * 100)}%`);
      // A caption runs towards the middle, where there is room for it.
      const className = x > texture.width / 2 ? "box leftwards" : "box";
      return width > 0 && height > 0 ? element("div", { className, style }, caption) : "";
    });
    byId("overlay").append(...outlines.reverse());
    const rows = boxes.map(({ label, score }) => {
      return { name: nameOf(label), score, colour: colourOf(label) };
    });
    listResults(rows.slice(0, MOST_LISTED), `${rows.length} with a score above ${slider.value}.`);
  }
}

/** @param {Rectangle} rectangle @param {GPUTexture} picture */
const place = ({ x, y, width, height }, picture) => ({
  left: `${(x / picture.width) * 100}%`,
  top: `${(y / picture.height) * 100}%`,
  width: `${(width / picture.width) * 100}%`,
  height: `${(height / picture.height) * 100}%`,
});
