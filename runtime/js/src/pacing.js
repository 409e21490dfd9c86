// Cuts a long run into several submissions, by the measured speed of its own dispatches.
// runtime/gpu/pacing.py says why. This one never waits, so a timing serves the later runs.

const SECONDS = 0.25;
const [FIRST_RATE, FIRST_SOFTWARE_RATE] = [5e10, 2e9];
const MOST_GAIN = 8;

export class Pacer {
  #device;
  /** The work that the device does in a second. */
  #rate;

  /** @param {GPUDevice} device @param {boolean} software */
  constructor(device, software) {
    this.#device = device;
    this.#rate = software ? FIRST_SOFTWARE_RATE : FIRST_RATE;
  }

  /** @param {number} work Of a whole run. */
  isLong(work) {
    return work > SECONDS * this.#rate;
  }

  /**
   * Record some dispatches, and submit all but their last part. It returns that part's encoder.
   * @param {GPUCommandEncoder} encoder @param {number[]} work
   * @param {(encoder: GPUCommandEncoder, start: number, end?: number) => void} record
   */
  record(encoder, work, record) {
    const [{ queue }, rate, began] = [this.#device, this.#rate, performance.now()];
    let [current, start, part, submitted, parts] = [encoder, 0, 0, 0, 0];
    for (const [position, own] of work.entries()) {
      if (position > start && part + own > SECONDS * rate) {
        record(current, start, position);
        queue.submit([current.finish()]);
        current = this.#device.createCommandEncoder();
        [start, submitted, part] = [position, submitted + part, 0];
        parts++;
      }
      part += own;
    }
    record(current, start);
    const note = () => {
      const taken = (performance.now() - began) / 1000;
      // Parts that are cut short by large dispatches may be all overhead.
      if (taken > SECONDS || submitted > (SECONDS * rate) / MOST_GAIN) {
        this.#rate = Math.min(Math.max(submitted, 1) / taken, MOST_GAIN * parts * rate);
      }
    };
    // The run itself reports a lost device.
    if (parts) queue.onSubmittedWorkDone().then(note, () => {});
    return current;
  }
}
