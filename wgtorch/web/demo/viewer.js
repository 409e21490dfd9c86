// One picture through the model, and its labels, text, features, boxes, mask or depth onto the page.

/** @import { Box, CallOptions, Seen } from "../pipeline.js" */

import { button, byId, element, say } from "./dom.js";
import { ask, session } from "./page.js";
import { Painter } from "./painter.js";
import { showOutcome } from "./panels.js";
import { depthColour, maskColour, paintPlainly } from "./plain.js";
import { colourOf, listResults, openResults } from "./results.js";
import { Stop } from "./running.js";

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

const canvas = /** @type {HTMLCanvasElement} */ (byId("canvas"));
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
  /** Only a text can be stopped: any other answer is one run. */
  stop = new Stop(session.generator && button("camera"));

  /** @param {() => CallOptions} [options] For each picture. */
  constructor(options) {
    this.options = options;
    const { model, pipeline } = session;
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
    if (session.generator) byId("result-note").className = "answer";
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

  /** Run the model on the current picture, and draw the result. False if it was stopped. */
  async update() {
    if (!this.#picture) return true;
    const { generator } = session;
    this.#answer = this.#seen = undefined;
    /** @param {string} text */
    const onText = (text) => {
      this.#answer = text;
      this.draw();
      if (generator) showOutcome(generator);
    };
    try {
      const ended = await this.stop.during(async (signal) => {
        // The boxes above any threshold are the first of those above 0, so the slider needs no run.
        this.#answer = await ask(this.#picture, {
          ...this.options?.(),
          ...(generator && { signal, onText }),
          threshold: 0,
          outputs: this.targets,
          onPicture: (seen) => {
            this.#seen = seen;
          },
        });
      });
      if (!ended) this.#answer = `${this.#answer ?? ""}… (stopped)`;
      return ended;
    } catch (error) {
      this.#answer = undefined;
      throw error;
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
    else if (this.#picture) paintPlainly(canvas, this.#picture, this.#map());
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

  #map() {
    const [values, strength] = [this.#answer, slider.valueAsNumber];
    const { answer } = session.pipeline.task;
    if (!values || !["mask", "depth"].includes(answer)) return;
    const { shape } = session.model.outputs[0];
    const classes = shape.length === 4 && shape[1] > 1;
    const colour = answer === "mask" ? maskColour(classes) : depthColour(values);
    return { values, strength, colour };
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
