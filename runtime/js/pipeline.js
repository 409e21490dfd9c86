export { loadAudio, loadPicture, pipeline } from "./src/tasks/pipeline.js";
export { subtitles } from "./src/tasks/subtitles.js";
