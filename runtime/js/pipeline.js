export { loadAudio, loadPicture, pipeline } from "./src/tasks/pipeline.js";
