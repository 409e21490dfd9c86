// The view of a model that looks at a file or through the camera.

/** @import { CallOptions } from "../pipeline.js" */
/** @import { View } from "./page.js" */

import { loadPicture } from "../pipeline.js";
import { Capture } from "./capture.js";
import { byId, figure, say } from "./dom.js";
import { enqueue, fileTaker, offerFiles, session } from "./page.js";
import { Viewer } from "./viewer.js";

/** @param {() => CallOptions} [options] For each picture. @returns {View} */
export function open(options) {
  const viewer = new Viewer(options);

  const facingMode = session.pipeline.task.answer === "mask" ? "user" : "environment";
  const wish = { video: { facingMode } };
  const camera = new Capture("camera", ["Start camera", "Stop camera"], wish, async (stream) => {
    const video = document.createElement("video");
    Object.assign(video, { srcObject: stream, muted: true, playsInline: true });
    await video.play();
    /** When the latest frames were drawn. @type {number[]} */
    let times = [];
    const step = async () => {
      if (camera.stream !== stream) return;
      try {
        if (!(await viewer.show(await createImageBitmap(video)))) camera.stop();
      } catch (error) {
        if (camera.stream !== stream) return;
        camera.stop();
        throw error;
      }
      if (camera.stream !== stream) return;
      times = [...times.slice(-15), performance.now()];
      const seconds = (times[times.length - 1] - times[0]) / 1000;
      if (seconds > 0) say("rate", figure((times.length - 1) / seconds));
      video.requestVideoFrameCallback(() => enqueue(step));
    };
    enqueue(step);
  });
  camera.onStop = () => say("rate", "–");

  const take = fileTaker(
    loadPicture,
    () => {
      camera.stop();
      viewer.stop.press();
    },
    (picture, file) => viewer.show(picture, file instanceof File ? file.name : "The sample"),
  );
  offerFiles("picture", take);
  byId("slider").oninput = () => enqueue(() => viewer.draw());
  byId("rate-figure").hidden = Boolean(session.generator);
  return { take, refresh: () => viewer.update() };
}
