// The view of a model that listens to a file or the microphone.

/** @import { Segment } from "../pipeline.js" */
/** @import { View } from "./page.js" */

import { loadAudio, subtitles } from "../pipeline.js";
import { Capture } from "./capture.js";
import { button, byId, element, figure, following, save, say } from "./dom.js";
import { ask, fileTaker, offerFiles, session, whenFree } from "./page.js";
import { showOutcome } from "./panels.js";
import { listResults, openResults } from "./results.js";

const BARS = 96;

/** @returns {View} */
export function open() {
  const { task } = session.pipeline;
  const player = /** @type {HTMLAudioElement} */ (byId("playback"));
  const language = /** @type {HTMLSelectElement} */ (byId("language"));
  const [translate, timed, byWord, prompt] = ["translate", "timed", "by-word", "sound-prompt"].map(
    (id) => /** @type {HTMLInputElement} */ (byId(id)),
  );
  /** @type {Float32Array | undefined} */
  let samples;
  let turn = new AbortController();

  async function refresh() {
    if (!samples) return;
    const heard = `${figure(samples.length / task.rate)} s of sound`;
    say("sound-note", heard);
    const recording = { samples, rate: task.rate };
    if (task.answer === "labels") {
      listResults([], "Nothing yet.");
      return listResults(await ask(recording), "", task.scores === "none");
    }
    turn = new AbortController();
    const { signal } = turn;
    const start = performance.now();
    /** @param {string} text */
    const onText = (text) => {
      following(byId("transcript"), () => say("transcript", text));
      if (session.generator) showOutcome(session.generator);
    };
    /** @type {string[]} */
    const cuts = [];
    /** @type {"word" | "segment"} */
    const unit = byWord.checked ? "word" : "segment";
    const options = session.generator && {
      language: language.value || undefined,
      task: translate.checked ? /** @type {const} */ ("translate") : undefined,
      timestamps: byWord.checked || timed.checked ? unit : undefined,
      prompt: prompt.value,
      onCut: (/** @type {{start: number}} */ window) => cuts.push(minutes(window.start)),
    };
    let ending = "not transcribed";
    offerSubtitles([]);
    say("transcript", "");
    say("sound-note", `${heard}, being transcribed…`);
    byId("halt").hidden = false;
    try {
      const answer = await ask(recording, { ...options, signal, onText });
      if (Array.isArray(answer)) {
        say("transcript", answer.map((each) => `${minutes(each.start)}  ${each.text}`).join("\n"));
        offerSubtitles(answer);
      }
      const time = `in ${figure((performance.now() - start) / 1000)} s`;
      ending = byId("transcript").hidden ? "with no speech found" : `transcribed ${time}`;
      const full = "because the model's context is full";
      if (cuts.length) ending = `with the text from ${cuts.join(", ")} cut off, ${full}`;
    } catch (error) {
      if (!signal.aborted) throw error;
      ending = "stopped early";
    } finally {
      if (document.activeElement === byId("halt")) byId("sound-choose").focus();
      byId("halt").hidden = true;
      say("sound-note", `${heard}, ${ending}.`);
    }
  }

  const hear = fileTaker(
    (file) => loadAudio(file, task.rate),
    () => turn.abort(),
    async (sound, file) => {
      samples = sound;
      URL.revokeObjectURL(player.src);
      player.src = URL.createObjectURL(file);
      drawWave(samples);
      await refresh();
    },
  );

  /** @type {MediaRecorder | undefined} */
  let recorder;
  const microphone = new Capture(
    "microphone",
    ["Record", "Stop recording"],
    { audio: true },
    (stream) => {
      recorder = new MediaRecorder(stream);
      // It gives one piece, when the microphone stops.
      recorder.ondataavailable = ({ data }) => hear(data);
      recorder.start();
      byId("microphone").classList.add("live");
    },
  );
  microphone.onStop = () => byId("microphone").classList.remove("live");

  /** @param {Blob} file */
  function take(file) {
    if (recorder?.state === "recording") recorder.ondataavailable = null;
    microphone.stop();
    hear(file);
  }

  const names = new Intl.DisplayNames("en", { type: "language" });
  const choices = (session.generator?.languages ?? []).map((code) => {
    return new Option(/^[a-z]{2,3}$/.test(code) ? names.of(code) : code, code);
  });
  language.append(...choices.sort((a, b) => a.text.localeCompare(b.text)));
  language.hidden = !choices.length;
  byId("dictation").hidden = !session.generator;
  byId("translating").hidden = !choices.length;
  byId("aligning").hidden = !session.pipeline.model.outputs.some(
    ({ name }) => name === "alignment",
  );
  const again = whenFree(refresh);
  for (const control of [language, translate, timed, byWord, prompt]) {
    control.onchange = () => {
      turn.abort();
      again();
    };
  }
  button("halt").onclick = () => turn.abort();
  offerFiles("sound", take);
  if (task.answer === "labels") openResults("Top labels");
  byId("listener").hidden = false;
  return { take, refresh };
}

/** @param {number} seconds */
const minutes = (seconds) =>
  `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;

/** @param {Segment[]} segments */
function offerSubtitles(segments) {
  for (const suffix of /** @type {const} */ ([".srt", ".vtt"])) {
    const node = button(`save-${suffix.slice(1)}`);
    node.hidden = !segments.length;
    node.onclick = () => save(new Blob([subtitles(segments, suffix)]), `transcript${suffix}`);
  }
}

/** @param {Float32Array} samples */
function drawWave(samples) {
  const peaks = Array.from({ length: BARS }, (_, bar) => {
    const part = samples.subarray(
      (bar * samples.length) / BARS,
      ((bar + 1) * samples.length) / BARS,
    );
    return Math.sqrt(part.reduce((sum, value) => sum + value * value, 0));
  });
  const most = Math.max(...peaks, 1e-6);
  const bars = peaks.map((peak) => element("i", { style: { height: `${(100 * peak) / most}%` } }));
  byId("wave").replaceChildren(...bars);
  byId("silence").hidden = true;
  byId("recording").hidden = false;
}
