export { load, loadGenerator, pipeline, verify } from "./src/worker/page.js";
