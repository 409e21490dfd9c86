export { loadGenerator } from "./src/generation/generator.js";
