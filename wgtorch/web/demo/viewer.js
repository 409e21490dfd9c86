// One picture through the model, and its labels, text, features, boxes, mask or depth onto the page.

/** @import { Box, CallOptions, Seen } from "../pipeline.js" */

import { byId, element, say } from "./dom.js";
import { ask, session } from "./page.js";
import { Painter } from "./painter.js";
import { colourOf, listResults, openResults } from "./results.js";

/** @type {Record<string, {title?: string, control?: string, start?: number}>} */
const VIEWS = {
  labels: { title: "Top labels" },
  zero_shot: { title: "Your labels" },
  caption: { title: "Text" },
  features: { title: "Similarity to earlier pictures" },
  boxes: { title: "Detections", control: "Threshold", start: 0.5 },
  mask: { control: "Mask", start: 0.85 },
  depth: { control: "Depth", start: 1 },
};
const MOST_LISTED = 8;

const slider = /** @type {HTMLInputElement} */ (byId("slider"));

export class Viewer {
  /** @type {ImageBitmap | undefined} */
  #picture;
  /** @type {Seen | undefined} */
  #seen;
  /** For the views that the CPU draws. @type {any} */
  #answer;
  /** Of the file, if the picture is one. */
  #name = "";
  /** The features of each file so far. @type {Map<string, Float32Array>} */
  #earlier = new Map();

  /** @param {() => CallOptions} [options] For each picture. */
  constructor(options) {
    this.options = options;
    const { model, pipeline } = session;
    const canvas = /** @type {HTMLCanvasElement} */ (byId("canvas"));
    this.painter =
      model.device && new Painter(model.device, canvas, pipeline.task.answer, model.outputs[0]);
    const map = this.painter?.map;
    const unshown = model.outputs.slice(1);
    this.targets = map && [
      map.values,
      ...unshown.map(({ length, maxLength = length }) =>
        model.device.createBuffer({ size: maxLength * 4, usage: GPUBufferUsage.COPY_DST }),
      ),
    ];

    const { title, control = "", start = 0 } = VIEWS[pipeline.task.answer] ?? {};
    byId("viewer").hidden = false;
    byId("control").hidden = !control;
    if (title) openResults(title);
    say("control-name", control);
    slider.valueAsNumber = start;
  }

  /** It keeps the picture, and closes the last. @param {ImageBitmap} picture */
  show(picture, name = "") {
    this.#name = name;
    this.#picture?.close();
    this.#picture = picture;
    return this.update();
  }

  /** Run the model on the current picture, and draw the result. */
  async update() {
    if (!this.#picture) return;
    this.#answer = this.#seen = undefined;
    try {
      // The boxes above any threshold are the first of those above 0, so the slider needs no run.
      this.#answer = await ask(this.#picture, {
        ...this.options?.(),
        threshold: 0,
        outputs: this.targets,
        onPicture: (seen) => {
          this.#seen = seen;
        },
      });
    } finally {
      this.draw();
    }
  }

  draw() {
    const seen = this.#seen;
    if (!seen) return;
    const { task } = session.pipeline;
    byId("empty").hidden = true;
    byId("picture").hidden = false;
    byId("picture").style.setProperty("--aspect", String(seen.width / seen.height));
    // If the result is refused, the last picture's must not pass for it.
    if (this.painter) this.painter.paint(seen.texture, this.#answer ? slider.valueAsNumber : 0);
    else if (this.#picture) paintPlainly(this.#picture);
    byId("overlay").replaceChildren();
    listResults([], "No result.");
    if (this.#answer && ["labels", "zero_shot"].includes(task.answer)) {
      listResults(this.#answer, "", task.scores === "none");
      byId("overlay").append(
        element("div", { className: "crop", style: place(seen.window, seen) }),
      );
    } else if (this.#answer && task.answer === "boxes") {
      const above = (/** @type {Box} */ { score }) => score > slider.valueAsNumber;
      drawBoxes(this.#answer.filter(above), seen);
    } else if (typeof this.#answer === "string") {
      listResults([], this.#answer.trim() || "No text.");
    } else if (this.#answer && task.answer === "features") {
      this.#compare(this.#answer);
    }
  }

  /** @param {Float32Array} features */
  #compare(features) {
    this.#earlier.delete(this.#name);
    const rows = [...this.#earlier].map(([label, other]) => {
      const product = other.reduce((sum, each, at) => sum + each * features[at], 0);
      return { label, score: product / (Math.hypot(...other) * Math.hypot(...features) || 1) };
    });
    if (this.#name) this.#earlier.set(this.#name, features);
    const start = Array.from(features.subarray(0, 4), (each) => each.toFixed(4)).join(" ");
    const next = rows.length ? "" : " Choose another picture to compare with this one.";
    const ranked = rows.sort((a, b) => b.score - a.score).slice(0, MOST_LISTED);
    listResults(ranked, `${features.length} numbers: ${start} …${next}`, true);
  }
}

/** With no GPU. @param {ImageBitmap} picture */
function paintPlainly(picture) {
  const canvas = /** @type {HTMLCanvasElement} */ (byId("canvas"));
  Object.assign(canvas, { width: picture.width, height: picture.height });
  canvas.getContext("2d")?.drawImage(picture, 0, 0);
}

/** @param {Box[]} boxes @param {Seen} seen */
function drawBoxes(boxes, seen) {
  const rows = boxes.map((box) => {
    const index = session.model.labels.indexOf(box.label);
    return { ...box, colour: colourOf(index < 0 ? Number(box.label.split(" ")[1]) : index) };
  });
  const outlines = rows.map(({ label, score, colour, left, top, right, bottom }) => {
    const x = Math.max(left, 0);
    const y = Math.max(top, 0);
    const width = Math.min(right, seen.width) - x;
    const height = Math.min(bottom, seen.height) - y;
    const style = { ...place({ x, y, width, height }, seen), "--colour": colour };
    const caption = element("span", {}, `${label} ${Math.round(score * 100)}%`);
    // A caption runs towards the middle, where there is room for it.
    const className = x > seen.width / 2 ? "box leftwards" : "box";
    return width > 0 && height > 0 ? element("div", { className, style }, caption) : "";
  });
  byId("overlay").append(...outlines.reverse());
  listResults(rows.slice(0, MOST_LISTED), `${rows.length} with a score above ${slider.value}.`);
}

/** @param {Seen["window"]} rectangle @param {Seen} picture */
const place = ({ x, y, width, height }, picture) => ({
  left: `${(x / picture.width) * 100}%`,
  top: `${(y / picture.height) * 100}%`,
  width: `${(width / picture.width) * 100}%`,
  height: `${(height / picture.height) * 100}%`,
});
