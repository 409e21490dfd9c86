// The camera or the microphone, behind one button that starts and stops it.

import { button, onToggle, say } from "./dom.js";
import { complain, dismiss } from "./page.js";

export class Capture {
  /** @type {MediaStream | undefined} */
  stream;
  /** The request that the visitor has yet to answer. @type {object | undefined} */
  #request;

  /**
   * The button takes no turn: a prompt may go unanswered, and Stop has to work at any time.
   * @param {"camera" | "microphone"} device @param {[string, string]} words To start, and to stop.
   * @param {MediaStreamConstraints} wish @param {(stream: MediaStream) => unknown} onStart
   */
  constructor(device, words, wish, onStart) {
    this.device = device;
    this.words = words;
    onToggle(button(device), async () => {
      if (this.stream) return this.stop();
      if (this.#request) return;
      const request = {};
      this.#request = request;
      dismiss();
      say(device, `Allow the ${device}…`);
      try {
        const stream = await navigator.mediaDevices.getUserMedia(wish);
        if (this.#request !== request) return end(stream);
        this.stream = stream;
        stream.getTracks()[0].onended = () => this.stop();
        say(device, words[1]);
        await onStart(stream);
      } catch (error) {
        if (this.#request !== request) return;
        this.stop();
        complain(new Error(`The ${device} did not start: ${/** @type {Error} */ (error).message}`));
      }
    });
    addEventListener("failure", () => this.stop());
  }

  stop() {
    if (this.stream) end(this.stream);
    this.stream = this.#request = undefined;
    say(this.device, this.words[0]);
    this.onStop();
  }

  onStop() {}
}

/** @param {MediaStream} stream */
function end(stream) {
  for (const track of stream.getTracks()) track.stop();
}
